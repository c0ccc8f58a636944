"""The kernels for NVIDIA GPUs: our own in Triton, and those of FlashInfer and sgl-kernel."""
