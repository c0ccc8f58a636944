"""Chooses the workers for a request.

- `placement`: finds the workers that may take a request, asks a policy to pick among them, and counts their load.
- `policies`: the values of --policy. Add one there.
- `prompt_hash`, `prefix_index`: for the cache-aware policy, a prompt's blocks and which worker is thought to have them.
"""
