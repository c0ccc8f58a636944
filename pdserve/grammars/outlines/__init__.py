"""The grammar backend for regular languages, on outlines-core.

`regex_writer.py` writes a grammar as one regex, with `json_values.py` and `json_numbers.py` for schemas.
`backend.py` has the library compile that to an automaton, and computes masks from it.
"""
