"""A mixture of experts in Triton. `ops.py` routes tokens and sums results, around the matmuls of `grouped_gemm.py`."""
