"""A number that does not fit the pool makes a NaN of each result that depends on it, and changes no other."""

import pytest
import torch

from pdserve.kernels.cuda.kernels import TritonKernels
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.mla import RopeSlice
from pdserve.kernels.reference.kernels import ReferenceKernels
from pdserve.kernels.weights import Norm
from tests.pdserve.kernels.test_dense import batch_of
from tests.support.gpu import DEVICE
from tests.support.needs import cases
from tests.support.to_device import copy_to_device

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter computes with numpy

TOKENS, BAD_TOKEN, DIM = 12, 7, 16
BATCH = batch_of([(0, TOKENS)], [[0]], 16)
COLUMNS = {"query": 3, "key": DIM + 3, "value": 2 * DIM + 3}


def attend(kernels, pool_type, place, part=None, number=None):
    qkv = torch.randn(TOKENS, 3 * DIM, generator=torch.Generator().manual_seed(0))
    if part:
        qkv[BAD_TOKEN, COLUMNS[part]] = number
    pool, batch = place(torch.zeros(1, 1, 2, 16, DIM, dtype=pool_type)), place(BATCH)
    q = kernels.write_kv(place(qkv), pool, batch, None, None)
    return kernels.attention(q, pool, batch, 0.25, None).cpu()


def attend_to_latents(kernels, pool_type, place, part=None, number=None):
    generator = torch.Generator().manual_seed(0)
    latents, q = (torch.randn(TOKENS, DIM + 4, generator=generator) for _ in range(2))
    if part:
        (q if part == "query" else latents)[BAD_TOKEN, -2] = number
    pool, batch = place(torch.zeros(1, 1, 1, 16, DIM + 4, dtype=pool_type)), place(BATCH)
    rope = RopeSlice(place(torch.tensor([1.0, 1, 0, 0]).repeat(TOKENS, 1)), DIM, False)
    stack = kernels.moe.stack_weights([kernels.pack(torch.eye(DIM), torch.float32)], 1)
    kernels.mla.write(place(latents), pool, batch, Norm(place(torch.ones(DIM)), 1e-5), rope)
    return kernels.mla.attention(place(q), pool, batch, rope, stack, stack, 0.25).cpu()


def assert_overflow_is_noticed(kernels, pool_type, place=lambda value: value):
    number = 500 if pool_type is torch.float8_e4m3fn else 70_000
    for layer, parts in ((attend, ("query", "key", "value")), (attend_to_latents, ("query", "key"))):
        sound = layer(kernels, pool_type, place)
        for part in parts:
            out = layer(kernels, pool_type, place, part, -70_000 if part == "query" else number)
            affected = torch.arange(TOKENS) == BAD_TOKEN if part == "query" else torch.arange(TOKENS) >= BAD_TOKEN
            assert out[affected].isnan().all(), (layer.__name__, part)
            assert torch.equal(out[~affected], sound[~affected]), (layer.__name__, part)


@pytest.mark.parametrize("pool_type", [torch.float16, torch.float8_e4m3fn], ids=str)
def test_the_cpp_kernels_spread_an_overflow_to_later_tokens_only(kernels, pool_type):
    assert_overflow_is_noticed(kernels, pool_type)


@pytest.mark.parametrize("pool_type", [torch.float16, torch.float8_e4m3fn], ids=str)
def test_the_reference_kernels_spread_an_overflow_to_later_tokens_only(pool_type):
    assert_overflow_is_noticed(ReferenceKernels(), pool_type)


@pytest.mark.parametrize("pool_type", cases(torch.float16, rest=[torch.float8_e4m3fn]), ids=str)
def test_the_triton_kernels_spread_an_overflow_to_later_tokens_only(pool_type):
    assert_overflow_is_noticed(
        TritonKernels(GpuTarget.from_device(torch.device(DEVICE)), torch.float32), pool_type, copy_to_device
    )


def test_float16_activations_become_nan_where_they_overflow():
    kernels = TritonKernels(GpuTarget.from_device(torch.device(DEVICE)), torch.float16)
    out = kernels.norm(
        copy_to_device(torch.ones(1, 2)), Norm(copy_to_device(torch.tensor([60_000.0, 70_000.0])), 0.0)
    ).cpu()
    assert out[0, 0] == 60_000
    assert out[0, 1].isnan()


@pytest.mark.parametrize("pool_type", [torch.float16, torch.float8_e4m3fn], ids=str)
def test_a_poisoned_index_key_is_selected(kernels, pool_type):
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(1, 1, 1, 16, DIM, generator=generator).to(pool_type)
    pool[0, 0, 0, BAD_TOKEN, -1] = torch.nan
    q, rope = torch.randn(TOKENS, DIM, generator=generator), RopeSlice(torch.ones(TOKENS, 2), 0, False)
    selection = kernels.mla.select_tokens(q, torch.ones(TOKENS, 1), pool, BATCH, rope, 2)
    assert (selection[BAD_TOKEN:] == BAD_TOKEN).any(1).all()
