"""Reasoning and tool-call parsers: they split a model's output as it streams, and build the grammar that enforces it.

Start at `output_format.py`, which picks a model's formats and makes an `OutputPlan` for each request.

- `options.py` is what a request asks for, and `deltas.py` what a parser returns.
- `model_formats.py` has each family's markers as tables. A new family is usually one more entry there.
- `prompt_end.py` tells whether the output begins inside reasoning.
- `tagged.py` parses the formats of those tables, and `output_grammar.py` enforces them. `harmony.py` does both for
  gpt-oss. Both parsers build on `stream_parser.py` and `cursor.py`.
"""
