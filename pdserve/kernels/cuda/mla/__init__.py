"""Multi-head latent attention in Triton. `ops.py` implements the interface with the other files."""
