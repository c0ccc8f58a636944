"""The kernel sets for NVIDIA GPUs. Importing any module here needs Triton.

`kernels.py` is the Triton set, which is made of `linear.py`, `elementwise.py`, `hyper.py`, `sampling.py` and the
folders `attention/`, `moe/`, `mla/`, `compressed/`, `ssm/` and `quantized/`. `flashinfer/` is that set with
FlashInfer's kernels wherever it has one. `transfer.py` has the kernels of a hand-over.
"""
