"""Quantized weights in Triton. They keep a `QuantizedWeight`'s own layout, and are never dequantized in memory.

A matmul works in one of two ways, which `rounding.py` chooses between. Either it dequantizes each tile of the weight
in registers, or it quantizes its inputs to the weight's 8-bit type, for the tensor cores of that type.
Long prefills of FP8 go to a library instead: see `scaled_mm.py` and `block_fp8.py`.
"""
