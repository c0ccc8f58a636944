"""The optional grammar backend. `backend.py` drives xgrammar, and `ebnf_writer.py` writes its source."""
