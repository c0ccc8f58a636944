"""Parses the constraints that clients send into the expressions of `grammars/ir.py`, the same for both backends.

`formats.py` wraps each request field as a structural tag, and `structural_tags.py` parses that. It leaves JSON schemas
to `json_schema.py` (with the `schema_` files), regexes to `regexes.py` (with `regex_syntax.py` and `automata.py`), and
EBNF to `ebnf.py`. `key_values.py` (with `string_literals.py`) spells a schema for calls that are not JSON.
"""
