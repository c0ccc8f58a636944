"""Quantized weights: those of a checkpoint, and those that `--quantization` makes as a model loads (`online.py`).

`config.py` reads which schemes a model's configs declare. `readers.py` finds each weight's tensors and picks their
reader, `row_major.py` or `awq_gptq.py`. Both are a `QuantizedTensor`, which reads any shard into the kernels'
`QuantizedWeight`.
"""
