"""Moves a request's state from one worker to another. docs/architecture.md walks through the protocol."""
