"""Builds one rank's heads of a Mamba-2 mixer or of a gated delta net."""

import math
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch

from pdserve.errors import StartupError
from pdserve.kernels.ssm import ConvWeight, DecayParams, GatedNorm
from pdserve.kernels.weights import PackedWeight
from pdserve.layers.conv import ProjectedConv
from pdserve.layers.gated_delta import GatedDeltaNet
from pdserve.layers.mamba import Mamba2
from pdserve.models.builders.weights import OutputShard, WeightLoader, head_range, shifted
from pdserve.state.layout import StateSpec


class SSMShape(NamedTuple):
    """The sizes of a recurrent mixer in the whole model. The heads of a group share their keys and queries."""

    num_heads: int
    num_groups: int
    key_dim: int
    value_dim: int
    conv_kernel: int

    def state_specs(self, name: str, value_conv: str, key_conv: str) -> tuple[StateSpec, StateSpec, StateSpec]:
        """Under these names: the heads' matrices, the conv state of the values, and that of the keys and queries."""
        kept_tokens = self.conv_kernel - 1
        return (
            StateSpec(name, self.num_heads, 1, self.key_dim * self.value_dim, recurrent=True),
            StateSpec(value_conv, self.num_heads, 1, kept_tokens * self.value_dim, recurrent=True),
            StateSpec(key_conv, self.num_groups, 2, kept_tokens * self.key_dim, recurrent=True),
        )


class DeltaRows(NamedTuple):
    """Where a checkpoint has the rows that project to one rank's inputs of a gated delta net."""

    queries: list[OutputShard]
    keys: list[OutputShard]
    values: list[OutputShard]
    gates: list[OutputShard]  # z, in checkpoints
    betas: list[OutputShard]  # b
    dts: list[OutputShard]  # a


# The config fields that give an `SSMShape`, in its order.
MAMBA_SHAPE_FIELDS = ("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv")
DELTA_SHAPE_FIELDS = (
    "linear_num_value_heads",
    "linear_num_key_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
)


def build_mamba(
    config: SimpleNamespace,
    weights: WeightLoader,
    prefix: str,
    *,
    eps: float | None,
    bias: bool,
    conv_bias: bool,
    out_bias: bool,
    shape_fields: Sequence[str] = MAMBA_SHAPE_FIELDS,
    norm_before_gate: bool = False,
    input_scale: float = 1.0,
    in_proj_scales: Sequence[float] = (1.0,) * 5,
    out_scale: float = 1.0,
) -> Mamba2:
    """This rank's heads of a Mamba-2 mixer. Without `eps` it has no norm.

    The rows of the checkpoint's in_proj are the gate, x, B, C and dt, and `in_proj_scales` has a factor for each.
    The channels of its conv1d are x, B and C.
    """
    shape = _read_shape(config, shape_fields)
    heads = weights.parallel.local_heads(shape.num_heads, "Mamba heads")
    groups = weights.parallel.local_heads(shape.num_groups, "Mamba groups", replicate=True)
    limits = tuple(config.time_step_limit or (0.0, math.inf))
    if len(limits) != 2 or not max(limits[0], 0) <= limits[1]:
        raise StartupError(f"time_step_limit must be a least and a most step, not {list(limits)}")

    x_size = shape.num_heads * shape.value_dim  # and the gate's
    b_size = shape.num_groups * shape.key_dim  # and C's
    num_channels = x_size + 2 * b_size
    x_channels = head_range(heads, shape.value_dim)
    bc_channels = [head_range(groups, shape.key_dim, offset) for offset in (x_size, x_size + b_size)]
    gate_scale, x_scale, b_scale, c_scale, dt_scale = in_proj_scales

    def in_proj(runs: list[range], *factors: float) -> PackedWeight:
        """A projection to these runs of in_proj's rows, which are of one length, each with its factor."""
        shards = [OutputShard(f"{prefix}.in_proj", x_size + num_channels + shape.num_heads, run) for run in runs]
        scale = torch.tensor(factors, dtype=torch.float32).repeat_interleave(len(runs[0]))
        return weights.column_parallel(shards, config.hidden_size, bias=bias, scale=scale, input_scale=input_scale)

    def projected_conv(spec: StateSpec, channels: list[range], *factors: float) -> ProjectedConv:
        projection = in_proj([shifted(run, x_size) for run in channels], *factors)
        conv = _read_conv(weights, prefix, num_channels, shape.conv_kernel, channels, conv_bias)
        return ProjectedConv(spec, projection, conv)

    norm = None
    if eps is not None:
        norm_weight = weights.read_float32(f"{prefix}.norm.weight", (x_size,), x_channels)
        norm = GatedNorm(norm_weight, eps, x_size // shape.num_groups, norm_before_gate)
    state_spec, x_conv_spec, bc_conv_spec = shape.state_specs("mamba", "mamba tail", "mamba group tail")
    return Mamba2(
        state_spec=state_spec,
        x_conv=projected_conv(x_conv_spec, [x_channels], x_scale),
        bc_conv=projected_conv(bc_conv_spec, bc_channels, b_scale, c_scale),
        dt_proj=in_proj([shifted(heads, x_size + num_channels)], dt_scale),
        decay=_read_decay(weights, prefix, shape.num_heads, heads, (limits[0], limits[1])),
        skip=weights.read_float32(f"{prefix}.D", (shape.num_heads,), heads),
        gate_proj=in_proj([x_channels], gate_scale),
        norm=norm,
        out_proj=weights.row_parallel(
            f"{prefix}.out_proj", config.hidden_size, x_size, x_channels, bias=out_bias, scale=out_scale
        ),
    )


def build_gated_delta_net(
    config: SimpleNamespace, weights: WeightLoader, prefix: str, *, by_group: bool
) -> GatedDeltaNet:
    """This rank's heads of a gated delta net. `by_group` says that its projections are stored as Qwen3-Next's are.

    The channels of the checkpoint's conv1d are all the queries, all the keys and all the values.
    """
    shape = _read_shape(config, DELTA_SHAPE_FIELDS)
    num_heads, num_groups, key_dim, value_dim, conv_kernel = shape
    heads = weights.parallel.local_heads(num_heads, "linear-attention value heads")
    groups = weights.parallel.local_heads(num_groups, "linear-attention key heads", replicate=True)
    keys_size = num_groups * key_dim
    values_size = num_heads * value_dim
    rows = (_rows_by_group if by_group else _rows_by_kind)(prefix, shape, heads, groups)

    def project(shards: list[OutputShard]) -> PackedWeight:
        return weights.column_parallel(shards, config.hidden_size)

    def conv(*channels: range) -> ConvWeight:
        return _read_conv(weights, prefix, 2 * keys_size + values_size, conv_kernel, channels, bias=False)

    q_channels = head_range(groups, key_dim)
    k_channels = shifted(q_channels, keys_size)
    v_channels = head_range(heads, value_dim, 2 * keys_size)

    norm_weight = weights.read_float32(f"{prefix}.norm.weight", (value_dim,)).repeat(len(heads))
    state_spec, v_conv_spec, kq_conv_spec = shape.state_specs("delta", "delta tail", "delta key tail")
    return GatedDeltaNet(
        state_spec=state_spec,
        v_conv=ProjectedConv(v_conv_spec, project(rows.values), conv(v_channels)),
        kq_conv=ProjectedConv(kq_conv_spec, project(rows.keys + rows.queries), conv(k_channels, q_channels)),
        dt_beta_proj=project(rows.dts + rows.betas),
        decay=_read_decay(weights, prefix, num_heads, heads, (0.0, math.inf)),
        gate_proj=project(rows.gates),
        norm=GatedNorm(norm_weight, config.rms_norm_eps, value_dim, before_gate=True),
        out_proj=weights.row_parallel(
            f"{prefix}.out_proj", config.hidden_size, values_size, head_range(heads, value_dim)
        ),
    )


def _rows_by_group(prefix: str, shape: SSMShape, heads: range, groups: range) -> DeltaRows:
    """Qwen3-Next's layout, by group, which it calls a key head.

    For each, in_proj_qkvz has a query, a key, the values of the group's heads and their gates, and in_proj_ba has
    their betas and then their dts.
    """
    group_size = shape.num_heads // shape.num_groups
    heads_in_group = range(heads.start % group_size, (heads.stop - 1) % group_size + 1)  # this rank's, in each

    def in_each_group(module: str, rows_per_group: int, rows: range) -> list[OutputShard]:
        size = shape.num_groups * rows_per_group
        return [OutputShard(f"{prefix}.{module}", size, shifted(rows, group * rows_per_group)) for group in groups]

    qkvz = partial(in_each_group, "in_proj_qkvz", 2 * (shape.key_dim + group_size * shape.value_dim))
    ba = partial(in_each_group, "in_proj_ba", 2 * group_size)
    value_rows = head_range(heads_in_group, shape.value_dim, 2 * shape.key_dim)
    return DeltaRows(
        queries=qkvz(range(shape.key_dim)),
        keys=qkvz(range(shape.key_dim, 2 * shape.key_dim)),
        values=qkvz(value_rows),
        gates=qkvz(shifted(value_rows, group_size * shape.value_dim)),
        betas=ba(heads_in_group),
        dts=ba(shifted(heads_in_group, group_size)),
    )


def _rows_by_kind(prefix: str, shape: SSMShape, heads: range, groups: range) -> DeltaRows:
    """Qwen3.5's layout: in_proj_qkv has its rows in the order of conv1d's channels, and the rest a module each."""
    keys_size = shape.num_groups * shape.key_dim
    values_size = shape.num_heads * shape.value_dim
    qkv = partial(OutputShard, f"{prefix}.in_proj_qkv", 2 * keys_size + values_size)
    return DeltaRows(
        queries=[qkv(head_range(groups, shape.key_dim))],
        keys=[qkv(head_range(groups, shape.key_dim, keys_size))],
        values=[qkv(head_range(heads, shape.value_dim, 2 * keys_size))],
        gates=[OutputShard(f"{prefix}.in_proj_z", values_size, head_range(heads, shape.value_dim))],
        betas=[OutputShard(f"{prefix}.in_proj_b", shape.num_heads, heads)],
        dts=[OutputShard(f"{prefix}.in_proj_a", shape.num_heads, heads)],
    )


def _read_shape(config: SimpleNamespace, fields: Sequence[str]) -> SSMShape:
    shape = SSMShape(*(vars(config)[field] for field in fields))
    for field, size, minimum in zip(fields, shape, SSMShape(1, 1, 1, 1, conv_kernel=2), strict=True):
        if not isinstance(size, int) or size < minimum:
            raise StartupError(f"{field} must be at least {minimum}, not {size}")
    if shape.num_heads % shape.num_groups:
        raise StartupError(f"{fields[0]} ({shape.num_heads}) must be a multiple of {fields[1]} ({shape.num_groups})")
    return shape


def _read_conv(
    weights: WeightLoader, prefix: str, num_channels: int, kernel_size: int, channels: Sequence[range], bias: bool
) -> ConvWeight:
    """These runs of conv1d's channels, side by side."""
    shape = (num_channels, 1, kernel_size)
    weight = torch.cat([weights.read_float32(f"{prefix}.conv1d.weight", shape, run) for run in channels])
    biases = None
    if bias:
        biases = torch.cat([weights.read_float32(f"{prefix}.conv1d.bias", (num_channels,), run) for run in channels])
    return ConvWeight(weight[:, 0].T.contiguous(), biases)


def _read_decay(
    weights: WeightLoader, prefix: str, num_heads: int, heads: range, limits: tuple[float, float]
) -> DecayParams:
    a_log = weights.read_float32(f"{prefix}.A_log", (num_heads,), heads)
    dt_bias = weights.read_float32(f"{prefix}.dt_bias", (num_heads,), heads)
    return DecayParams(a_log.exp(), dt_bias, limits)
