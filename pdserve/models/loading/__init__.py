"""Finds and reads a model's files.

The HTTP process runs the first five, which load no torch:

- `hub.py` finds the model's folder, on disk or on the Hugging Face hub.
- `folder.py` reads the small files in it.
- `tiktoken_formats.py` makes a tokenizer of a tiktoken.model or a tekken.json.
- `overrides.py` applies --json-model-override-args to config.json.
- `config.py` has transformers complete config.json, and refuses the settings that would not be applied.

Each rank then reads a `checkpoint.py`, or makes up a `dummy.py`. On the way, `size_estimate.py` and `progress.py` say
whether the weights will fit, `range_checks.py` whether their type has the range, and `digest.py` hashes them.

With no checkpoint at hand, `declared_schemes.py` says which modules would be quantized, and a model that is built with
`meta_kernels.py` has the sizes of the real one.
"""
