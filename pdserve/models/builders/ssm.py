"""Builds a rank's heads of a Mamba-2 mixer or a gated delta net."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import torch

from pdserve.errors import StartupError
from pdserve.kernels.interface import PackedWeight
from pdserve.kernels.ssm import ConvWeight, Decay, GatedNorm
from pdserve.layers.conv import ProjectedConv
from pdserve.layers.gated_delta import GatedDeltaNet
from pdserve.layers.mamba import Mamba2
from pdserve.models.builders.weights import OutputShard, WeightLoader, head_range
from pdserve.state.layout import StateSpec


class SSMShape(NamedTuple):
    heads: int
    groups: int
    key_dim: int
    value_dim: int
    conv_kernel: int

    def state_specs(self, matrix: str, tail: str, key_tail: str) -> tuple[StateSpec, StateSpec, StateSpec]:
        return (
            StateSpec(matrix, self.heads, 1, self.key_dim * self.value_dim, recurrent=True),
            StateSpec(tail, self.heads, 1, (self.conv_kernel - 1) * self.value_dim, recurrent=True),
            StateSpec(key_tail, self.groups, 2, (self.conv_kernel - 1) * self.key_dim, recurrent=True),
        )


MAMBA_FIELDS = ("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv")
DELTA_FIELDS = (
    "linear_num_value_heads",
    "linear_num_key_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
)


def build_mamba(
    config: SimpleNamespace,
    weights: WeightLoader,
    at: str,
    *,
    eps: float | None,
    bias: bool,
    conv_bias: bool,
    out_bias: bool,
    fields: Sequence[str] = MAMBA_FIELDS,
    norm_before_gate: bool = False,
    input_scale: float = 1.0,
    scales: Sequence[float] = (1.0,) * 5,
    out_scale: float = 1.0,
) -> Mamba2:
    """`fields` name a `Shape`. Without `eps` there is no norm. `scales` are of in_proj's gate, x, B, C and dt."""
    heads, groups, key_dim, dim, taps = shape = _shape(config, fields)
    own, own_groups = (
        weights.parallel.local_heads(heads, "Mamba heads"),
        weights.parallel.local_heads(groups, "Mamba groups", copies=True),
    )
    inner, side = heads * dim, groups * key_dim
    channels, limits = inner + 2 * side, tuple(config.time_step_limit or (0.0, math.inf))
    if len(limits) != 2 or not limits[0] <= limits[1] >= 0:
        raise StartupError(f"time_step_limit must be a least and a most step, not {list(limits)}")

    def project(cuts: list[range], *factors: float) -> PackedWeight:
        rows = [OutputShard(f"{at}.in_proj", inner + channels + heads, cut) for cut in cuts]
        scale = torch.tensor(factors, dtype=torch.float32).repeat_interleave(len(cuts[0]))
        return weights.column_parallel(rows, config.hidden_size, bias=bias, scale=scale, input_scale=input_scale)

    def convolution(tail: StateSpec, cuts: list[range], *factors: float) -> ProjectedConv:
        projection = project([head_range(cut, 1, inner) for cut in cuts], *factors)
        return ProjectedConv(tail, projection, _filter(weights, at, channels, taps, cuts, conv_bias))

    state, tail, group_tail = shape.state_specs("mamba", "mamba tail", "mamba group tail")
    columns, norm = head_range(own, dim), None
    if eps is not None:
        norm = GatedNorm(
            weights.read_float32(f"{at}.norm.weight", (inner,), columns), eps, inner // groups, norm_before_gate
        )
    return Mamba2(
        state,
        convolution(tail, [columns], scales[1]),
        convolution(
            group_tail, [head_range(own_groups, key_dim, first) for first in (inner, inner + side)], *scales[2:4]
        ),
        project([head_range(own, 1, inner + channels)], scales[4]),
        _decay(weights, at, heads, own, (limits[0], limits[1])),
        weights.read_float32(f"{at}.D", (heads,), own),
        project([columns], scales[0]),
        norm,
        weights.row_parallel(f"{at}.out_proj", config.hidden_size, inner, columns, bias=out_bias, scale=out_scale),
    )


def build_gated_delta_net(config: SimpleNamespace, weights: WeightLoader, at: str) -> GatedDeltaNet:
    heads, groups, key_dim, dim, taps = shape = _shape(config, DELTA_FIELDS)
    own = weights.parallel.local_heads(heads, "linear-attention value heads")
    own_groups = weights.parallel.local_heads(groups, "linear-attention key heads", copies=True)
    share, side, hidden = heads // groups, groups * key_dim, config.hidden_size
    members = range(own.start % share, (own.stop - 1) % share + 1)  # this rank's value heads, in each of its groups

    def project(module: str, stride: int, *cuts: range) -> PackedWeight:
        """These projections have `stride` rows for each key head."""
        rows = [head_range(cut, 1, group * stride) for cut in cuts for group in own_groups]
        return weights.column_parallel([OutputShard(f"{at}.{module}", groups * stride, cut) for cut in rows], hidden)

    def qkvz(*cuts: range) -> PackedWeight:
        return project("in_proj_qkvz", 2 * (key_dim + share * dim), *cuts)

    def filters(*cuts: range) -> ConvWeight:
        return _filter(weights, at, 2 * side + heads * dim, taps, cuts, bias=False)

    state, tail, key_tail = shape.state_specs("delta", "delta tail", "delta key tail")
    key_filters = filters(head_range(own_groups, key_dim, side), head_range(own_groups, key_dim))
    return GatedDeltaNet(
        state,
        ProjectedConv(tail, qkvz(head_range(members, dim, 2 * key_dim)), filters(head_range(own, dim, 2 * side))),
        ProjectedConv(key_tail, qkvz(range(key_dim, 2 * key_dim), range(key_dim)), key_filters),
        project("in_proj_ba", 2 * share, head_range(members, 1, share), members),
        _decay(weights, at, heads, own, (0.0, math.inf)),
        qkvz(head_range(members, dim, 2 * key_dim + share * dim)),
        GatedNorm(weights.read_float32(f"{at}.norm.weight", (dim,)).repeat(len(own)), config.rms_norm_eps, dim, True),
        weights.row_parallel(f"{at}.out_proj", hidden, heads * dim, head_range(own, dim)),
    )


def _shape(config: SimpleNamespace, fields: Sequence[str]) -> SSMShape:
    shape = SSMShape(*(vars(config)[field] for field in fields))
    for field, size, least in zip(fields, shape, SSMShape(1, 1, 1, 1, conv_kernel=2), strict=True):
        if not isinstance(size, int) or size < least:
            raise StartupError(f"{field} must be at least {least}, not {size}")
    if shape.heads % shape.groups:
        raise StartupError(f"{fields[0]} ({shape.heads}) must be a multiple of {fields[1]} ({shape.groups})")
    return shape


def _filter(weights: WeightLoader, at: str, channels: int, taps: int, cuts: Sequence[range], bias: bool) -> ConvWeight:
    weight = torch.cat([weights.read_float32(f"{at}.conv1d.weight", (channels, 1, taps), cut) for cut in cuts])
    offsets = torch.cat([weights.read_float32(f"{at}.conv1d.bias", (channels,), cut) for cut in cuts]) if bias else None
    return ConvWeight(weight[:, 0].T.contiguous(), offsets)


def _decay(weights: WeightLoader, at: str, heads: int, own: range, limits: tuple[float, float]) -> Decay:
    log_rate, bias = (weights.read_float32(f"{at}.{name}", (heads,), own) for name in ("A_log", "dt_bias"))
    return Decay(log_rate.exp(), bias, limits)
