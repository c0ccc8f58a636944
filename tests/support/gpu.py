"""Where the Triton kernels run: on the GPU under `make gpu-check`, and otherwise under the interpreter."""

import os

ON_GPU = os.environ.get("PDSERVE_TEST_DEVICE") == "cuda"
DEVICE = "cuda:0" if ON_GPU else "cpu"
TRITON = {"device": "cuda" if ON_GPU else "cpu", "attention_backend": "triton"}  # a worker's flags


def choose_device():
    """Before torch or Triton is imported. Workers inherit it."""
    if not ON_GPU:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
