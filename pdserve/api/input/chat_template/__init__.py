"""Applies the model's chat template, so that all that the client sent reaches the prompt.

`render.py` is the entry point. `conversation.py` normalizes the messages, `probes.py` finds which of the formats in
`formats.py` the template wants, and `tags.py` shows what it leaves out, which `rewrites.py` moves to where it is shown.
`budget.py` bounds the work.
"""
