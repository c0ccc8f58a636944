"""The engine's steps: their overhead, their parallelism and the KV cache's type."""
