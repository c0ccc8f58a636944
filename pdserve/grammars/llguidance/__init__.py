"""The default grammar backend. `backend.py` drives llguidance, and `lark_writer.py` writes its source."""
