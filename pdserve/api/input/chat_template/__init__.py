"""Fits a chat to the model's chat template, so that all that the client sent reaches the prompt."""
