"""A wider pool applies the checkpoint's KV scales to what crosses as FP8."""

import pytest
import torch

from pdserve.handover.data import wire
from pdserve.state.layout import Component, StateLayout, StateSpec
from pdserve.state.pool import StatePool

SPEC = StateSpec("attention", heads=2, sides=2, dim=8)
SCALES = {(SPEC, 3): (4.0, 2.0**-6), (SPEC, 7): (2.0**-3, 16.0)}  # layer 5 has none
FACTORS = torch.tensor([SCALES[SPEC, 3], (1, 1), SCALES[SPEC, 7]])[:, None, None, :, None, None]


def second_stage(dtype):
    layout = StateLayout((Component(SPEC, (1, 3, 5, 7)),), dtype, 3, (4, 0, 0), stages=(0, 2))
    return StatePool(layout, rank=1, fp8_scales=SCALES)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_each_layer_and_side_is_divided_by_its_scale_when_packed_and_multiplied_when_unpacked(monkeypatch, dtype):
    monkeypatch.setattr(wire, "SCALED_BYTES", 1)
    pool = second_stage(dtype)
    state = pool.component(0)
    stored = (20 * torch.randn(state.shape, generator=torch.Generator().manual_seed(0))).to(torch.float8_e4m3fn)
    state.copy_(stored.float() * FACTORS)
    expected = state.clone()

    row_indexes = torch.arange(state.numel() // SPEC.dim).flip(0)
    packed = torch.empty(state.numel(), dtype=torch.uint8)
    wire.pack(pool, 0, row_indexes, "float8_e4m3fn", packed)
    assert torch.equal(packed.view(-1, SPEC.dim), stored.view(torch.uint8).view(-1, SPEC.dim)[row_indexes])

    pages = [3, 1]
    packed_pages = stored.view(torch.uint8).flatten(2)[:, pages]
    state.flatten(2).view(torch.uint8)[:, pages, : packed_pages.shape[2]] = packed_pages
    wire.unpack(pool, 0, pages, "float8_e4m3fn")
    assert torch.equal(state, expected)


def test_a_wire_type_other_than_fp8_is_not_scaled():
    pool = second_stage("float32")
    pool.component(0).fill_(3)
    packed = torch.empty(2 * SPEC.dim, dtype=torch.uint8)
    wire.pack(pool, 0, torch.tensor([0]), "bfloat16", packed)
    assert (packed.view(torch.bfloat16) == 3).all()
