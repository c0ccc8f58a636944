"""Compressed attention in Triton. `ops.py` implements the interface, and the other files hold its kernels."""
