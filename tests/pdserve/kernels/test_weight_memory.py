from itertools import pairwise

import torch

from pdserve.kernels.cpu.weight_memory import ALIGNMENT, CHUNK_BYTES, LARGE_BYTES, WeightMemory


def test_live_weights_never_overlap_even_across_chunks():
    memory = WeightMemory()
    sizes = [1, 77, LARGE_BYTES, *[LARGE_BYTES - 3] * (CHUNK_BYTES // LARGE_BYTES + 1), 5]
    weights = sorted((memory.zeros((size,), torch.uint8) for size in sizes), key=torch.Tensor.data_ptr)
    for weight, following in pairwise(weights):
        assert weight.data_ptr() % ALIGNMENT == 0
        assert weight.data_ptr() + weight.nbytes <= following.data_ptr()


def test_memory_is_reused_and_zeroed_once_the_last_view_of_it_is_gone():
    memory = WeightMemory()
    row = memory.zeros((4, 8), torch.float32).fill_(1)[2]
    address = row.untyped_storage().data_ptr()
    other = memory.zeros((4, 8), torch.float32)
    assert other.data_ptr() != address
    del row
    reused = memory.zeros((64,), torch.bfloat16)
    assert reused.data_ptr() == address
    assert not reused.any()
