"""bfloat16 weights in 12 bits give the bits of the same weights in 16."""

import pytest
import torch

from pdserve.kernels.cpu.kernels import CpuKernels
from pdserve.kernels.cpu.library import KernelLibrary
from pdserve.kernels.moe import TopKConfig
from pdserve.kernels.weights import Activation


@pytest.fixture
def uncompressed(variant, monkeypatch):
    if not KernelLibrary(variant, 1).compresses_panels:
        pytest.skip("this instruction set keeps bfloat16 weights as they are")
    kernels = CpuKernels(variant, threads=1)
    monkeypatch.setattr(kernels._library, "compresses_panels", False)
    return kernels


def weight_of(kind, rows, columns):
    weight = torch.randn(rows, columns)
    if kind == "every size":
        weight *= torch.randint(-60, 20, weight.shape).exp2()
    if kind == "pruned":
        weight *= torch.rand_like(weight) < 0.5
    if kind == "the rarest code in a run":  # whose bytes are the mark of an escape
        weight = weight.sign() * torch.randint(8, weight.shape).mul(2).exp2()
        weight[weight == 1] = 4
        weight[:32, :2] = 1
    return weight.bfloat16()


@pytest.mark.parametrize("kind", ["normal", "every size", "pruned", "the rarest code in a run"])
def test_products_and_embeddings_keep_every_bit(kernels, uncompressed, kind):
    torch.manual_seed(0)
    weight, ids = weight_of(kind, 170, 331), torch.arange(170, dtype=torch.int32)
    for activation in (Activation.NONE, Activation.SWIGLU):
        small, whole = (each.pack(weight, torch.bfloat16, None, activation) for each in (kernels, uncompressed))
        assert small.escapes is not None and whole.escapes is None
        for rows in (1, 2, 5, 8, 9, 16, 130):
            x = torch.randn(rows, 331)
            assert torch.equal(kernels.linear(x, small), uncompressed.linear(x, whole))
    assert torch.equal(kernels.embed(ids, kernels.pack(weight, torch.bfloat16)), weight.float())


def test_experts_with_unequal_numbers_of_escapes_keep_every_bit(kernels, uncompressed):
    torch.manual_seed(0)
    experts = [weight_of(kind, 64, 64) for kind in ("normal", "every size", "pruned")]
    x, routes = torch.randn(20, 64), kernels.moe.select_experts(torch.randn(20, 3), TopKConfig(2))
    results = []
    for each in (kernels, uncompressed):
        stack = each.moe.stack_weights((each.pack(expert, torch.bfloat16) for expert in experts), 3)
        results.append(each.moe.fused_moe(x, routes, stack, stack, 0))
    assert torch.equal(*results)


def test_a_normal_weight_takes_three_quarters_of_the_memory(kernels, uncompressed):
    torch.manual_seed(0)
    weight = weight_of("normal", 512, 512)
    assert 0.75 < kernels.pack(weight, torch.bfloat16).nbytes / uncompressed.pack(weight, torch.bfloat16).nbytes < 0.77
