"""The kernels that layers compute with. A *kernel set* implements all of them for one kind of device.

- `interface.py` declares a kernel set, with `moe.py`, `mla.py`, `ssm.py`, `compressed.py` and `hyper.py` for the layers
  that only some models have. Kernels take a `forward_batch.py` and `weights.py`.
- `transfer.py` declares the kernels of a hand-over.
- `reference/` is the set in plain torch, which defines the right results. `cpu/` is in C++, and `cuda/` in Triton.
- `choice.py` picks a set from --device and --attention-backend.
"""
