"""Reasoning and tool-call parsers: they split a model's output as it streams, and build the grammar that enforces it.

Start at `output_format.py`, which picks a model's formats and makes an `OutputPlan` for each request.

- `options.py` is what a request asks for, `deltas.py` what a parser returns, and `call_ids.py` makes the calls' ids.
- `model_formats.py` has each family's markers as tables, in the terms of `call_format.py`. A new family is one entry.
  `fixed_text.py` cuts a format's text into words.

At start-up, `detection.py` finds the format of a chat template's calls. `template_calls.py` renders samples,
`call_writer.py` writes what a format would, and `derivation.py` makes a format where no entry fits.

For each request, `prompt_end.py` tells whether the output begins inside reasoning, and `output_grammar.py` builds the
grammar. The output then goes through these, from the outside in. All read it with `cursor.py`.

1. `tagged.py` splits it into reasoning, content and lists of calls, on the base of `stream_parser.py`.
2. `call_reader.py` reads one call.
3. `json_values.py` passes on arguments that are JSON. `key_values.py` turns all others into JSON, with the types of
   `argument_types.py`, and the conversions of `argument_values.py` and `literals.py`.

gpt-oss's channels fit no table, so `harmony.py` has their own parser and grammar.

No library reads the calls for us. The response parser of transformers needs a `response_template` beside the chat
template, and gives a call's typed arguments only when the call has closed, so they could not stream. The built-in
formats of xgrammar are grammars, which parse nothing, and llguidance has none.
"""
