"""Model families, one file each, and what loads them.

To add a family, write a file like `llama.py` whose `build` assembles a `Decoder`, and list it in `registry.py`.
docs/internals/adding-a-model.md walks through one.

- `builders/` makes the sublayers of `pdserve/layers/` from a config and a checkpoint. Families are written with these.
- `loader.py` loads a rank's shard, by calling the family. `loading/` finds and reads the model's files for it.
- `quantization/` reads quantized checkpoints.
- `drafters/` loads the heads that draft tokens for speculative decoding.
"""
