"""Quantized checkpoints, which are dequantized as they load.

`config.py` reads which format a model declares. Each format has a file with a reader that dequantizes any shard of a
weight from its `stored_tensor.py`s, and `loading/checkpoint.py` picks the reader for each.
"""
