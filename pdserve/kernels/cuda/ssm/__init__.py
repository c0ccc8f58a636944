"""Mamba-2 and the gated delta net in Triton. `ops.py` implements the interface with the other files."""
