"""Reasoning and tool-call parsers: they split a model's output as it streams, and build the grammar that enforces it.

Start at `output_format.py`, which picks a model's formats and makes an `OutputPlan` for each request.

- `options.py` is what a request asks for, and `deltas.py` what a parser returns.
- `model_formats.py` has each family's markers as tables, in the terms of `call_format.py`. A new family is one entry.
- `detection.py` finds the format of a chat template's calls. `template_calls.py` renders samples, `call_writer.py`
  writes what a format would, and `derivation.py` makes a format where no entry fits.
- `prompt_end.py` tells whether the output begins inside reasoning.
- `tagged.py` parses the formats of those tables, and `output_grammar.py` enforces them. `harmony.py` does both for
  gpt-oss. Both parsers build on `stream_parser.py`, `cursor.py` and `fixed_text.py`.
- `key_values.py` turns arguments that are not JSON into JSON, with `argument_types.py`, `argument_values.py` and
  `literals.py`.

No library reads the calls for us. The response parser of transformers needs a `response_template` beside the chat
template, and gives a call's typed arguments only when the call has closed, so they could not stream. The built-in
formats of xgrammar are grammars, which parse nothing, and llguidance has none.
"""
