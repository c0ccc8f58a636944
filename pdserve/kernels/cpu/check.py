"""The start-up check: every kernel against its torch twin, on shapes with ragged edges."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pdserve.kernels.interface import Activation, ForwardBatch, Kernels, Norm
from pdserve.kernels.mla import RopeSlice
from pdserve.kernels.moe import TopKConfig
from pdserve.kernels.reference import ReferenceKernels
from pdserve.kernels.ssm import ConvWeight, Decay, GatedNorm


def first_disagreement(kernels: Kernels, dtype: torch.dtype, pool_dtype: torch.dtype) -> str | None:
    """The name of a kernel whose result is not its twin's."""
    twins = ReferenceKernels(kernels.rounds_inputs, rounds_attention=kernels.rounds_attention)
    # These multiply what they computed themselves, which a twin may round to a neighbouring bfloat16.
    loose = ["mix", "latent_attention"] if kernels.rounds_inputs and dtype is torch.bfloat16 else []
    loose += ["attention"] * kernels.rounds_attention
    pairs = zip(_results(kernels, dtype, pool_dtype), _results(twins, dtype, pool_dtype), strict=True)
    for (name, ours), (_, twin) in pairs:
        tolerance = 1e-2 if name in loose or ours.dtype is torch.bfloat16 else 2e-3
        if not torch.allclose(ours.float(), twin.float(), rtol=tolerance, atol=tolerance):
            return name
    return None


def _results(kernels: Kernels, dtype: torch.dtype, pool_dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def ints(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32)

    for rows in (1, 2, 23):
        for activation in Activation:
            packed = kernels.pack(random(330, 41), dtype, random(330), activation)
            packed = replace(packed, scale=random(330) if rows > 1 else None, limit=7.0, alpha=1.7)
            yield "linear", kernels.linear(random(rows, 41), packed, random(rows, packed.out_features))
    yield "embed", kernels.embed(ints(4, 5, 22, 74, 75), kernels.pack(random(70, 41), dtype), random(5, 41), 5, 1.5)
    for center in (False, True):
        yield (
            "norm",
            kernels.norm(random(3, 41), Norm(random(41), 1e-5, random(41), center), random(3, 41) if center else None),
        )
    yield "select", kernels.select_rows(random(5, 41), ints(4, 0))

    routes = kernels.moe.select_experts(random(9, 12), TopKConfig(3, True, 2.5, True, random(12) / 4, 4, 2))
    yield "route", torch.cat([routes, kernels.moe.select_experts(random(9, 12), TopKConfig(3, renormalize=False))])
    up, down = (
        kernels.moe.stack_weights(
            (kernels.pack(random(*shape) / 4, dtype, random(shape[0]), kind) for _ in range(7)), 7
        )
        for shape, kind in (((38, 41), Activation.SWIGLU), ((41, 19), Activation.NONE))
    )
    yield "mix", kernels.moe.fused_moe(random(9, 41), routes, up, down, 2, random(9, 41))
    yield "add_rows", kernels.moe.gated_add(random(3, 41), random(3, 41), random(3, 1))

    # A chunk of 20 tokens that follows 130 others, and one decoding token that follows 40.
    positions, pages = ints(*range(130, 150), 40), ints(*range(13, 0, -1))
    slots = pages[positions // 16 + ints(*[0] * 20, 10)] * 16 + positions % 16
    batch = ForwardBatch(
        positions, positions, slots, ints(0, 20, 21), ints(150, 41), ints(0, 10), pages, ints(20), *[ints()] * 6
    )
    yield "rotation", kernels.rope_cos_sin(positions, random(20).abs(), 1.5)
    for dim in (40, 64):
        pool = random(14, 2, 2, 16, dim).to(pool_dtype)
        yield "attention", kernels.attention(random(21, 6 * dim), pool, batch, 0.2, None)
        yield (
            "attention",
            kernels.attention(random(21, 6 * dim), pool, batch, 0.2, 9, random(6), 2.0, random(21, 6 * dim)),
        )
        norms = (Norm(random(dim), 1e-5), Norm(random(dim), 1e-5))
        yield "write_kv", kernels.write_kv(random(21, 10 * dim), pool, batch, random(21, dim), norms)
        yield "write_kv", pool

    pool, rotation = random(14, 1, 1, 16, 27).to(pool_dtype), random(21, 6)
    selection = kernels.mla.select_tokens(
        random(21, 20 * 27), random(21, 20), pool, batch, RopeSlice(rotation, 0, False), 50
    )
    yield "select_tokens", selection
    absorb, expand = (
        kernels.moe.stack_weights((kernels.pack(random(*shape) / 3, dtype) for _ in range(3)), 3)
        for shape in ((21, 10), (13, 21))
    )
    for chosen in (None, selection):
        q, turn = random(21, 3 * 16), RopeSlice(rotation, 10, True)
        yield "latent_attention", kernels.mla.attention(q, pool, batch, turn, absorb, expand, 0.2, chosen)
    kernels.mla.write(random(21, 27), pool, batch, Norm(random(21), 1e-5), RopeSlice(rotation, 21, True))
    yield "write_latent", pool

    # A chunk and a bit with a snapshot, and one decoding token.
    batch = batch._replace(
        query_start_loc=ints(0, 40, 41), state_pages=ints(2, 0), snapshot_pages=ints(1, -1), snapshot_rows=ints(35, 1)
    )
    recurrent, tails, values = kernels.ssm, random(3, 2, 2, 1, 3 * 21), random(41, 4 * 21)
    yield "convolve", recurrent.causal_conv1d(values, ConvWeight(random(4, 84), random(84)), tails, batch)
    yield "convolve", tails
    pool, keys, decay = random(3, 4, 1, 1, 11 * 21), random(41, 44), Decay(random(4).abs() / 9, random(4), (0.1, 2.0))
    yield "mamba", recurrent.mamba(values, keys, random(41, 4), decay, random(4), pool, batch)
    yield "mamba", pool
    yield "delta", recurrent.gated_delta(values, keys, random(41, 8), decay, pool, batch)
    yield "delta", pool
    yield "squares", recurrent.sum_squares(values, random(41, 84), GatedNorm(random(84), 1e-5, 168, False), 1, 2)
    yield "gate", recurrent.gated_norm(values, random(41, 84), GatedNorm(random(84), 1e-5, 21, True))

    draws = [(0, 0, 1, 0, 0), (1, 0, 1, 0, 0.6), (0.7, 9, 0.8, 0.05, 0.4)]
    for masks in (None, random(3, 10).view(torch.int32)):
        yield "sample", kernels.sample(random(3, 301), torch.tensor(draws, dtype=torch.float64), masks)
