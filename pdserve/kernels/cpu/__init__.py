"""The C++ kernel set for x86-64 and Arm, built once for each instruction set from `csrc/`.

- `kernels.py`, `moe.py`, `mla.py` and `ssm.py` implement the interface, and `packing.py` lays out weights for it.
- `launcher.py` runs each call at once, or adds it to a `recording.py`: the CPU's counterpart of a CUDA graph.
- `library.py` loads the shared library, and `check.py` compares it with the reference kernels at start-up.
"""
