"""Applies the model's chat template, so that all that the client sent reaches the prompt.

`render.py` is the entry point. `conversation.py` normalizes the messages, and `pairing.py` puts tool results after
their calls. `probes.py` finds which of the formats in `formats.py` the template wants. `rules.py` and
`tool_schemas.py` reshape what it would refuse, and `quoted_markers.py` hides what it would cut. `tags.py`
shows what it leaves out, which `rewrites.py` moves to where it is shown. `tools_in_prompt.py` writes out tools and
calls for templates that have no place for them. `budget.py` bounds the work.
"""
