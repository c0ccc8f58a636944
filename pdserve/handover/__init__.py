"""Moves a request's state from one worker to another. docs/internals/architecture.md walks through the protocol."""
