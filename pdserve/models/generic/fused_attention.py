"""Fuses RoPE into the write to the KV cache, for attention modules that do nothing else to their heads.

That spares some twenty small torch operations in each layer, which are much of a small model's decode step.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pdserve.kernels.reference.kernels import ReferenceKernels
from pdserve.kernels.weights import PackedWeight
from pdserve.models.generic.forward_pass import AttentionCall, JoinedHeads, PassHolder
from pdserve.models.generic.model import TransformersModel
from pdserve.models.generic.modules import JoinedLinears, LinearStandIn, as_rows
from pdserve.models.generic.probe import Trace
from pdserve.models.generic.recognize import MISMATCH_ERRORS, agrees, patched, random_rows
from pdserve.models.generic.samples import one_sequence, solitary_pass

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


class CosSinCache:
    """Turns transformers' cosines and sines into the rows that kernels take, once for the layers that share them."""

    def __init__(self) -> None:
        self._source: tuple[Tensor, Tensor] | None = None
        self._rows = torch.empty(0)

    def __call__(self, position_embeddings: tuple[Tensor, Tensor]) -> Tensor:
        if position_embeddings is not self._source:
            self._source = position_embeddings
            first_halves = [each.chunk(2, dim=-1)[0] for each in position_embeddings]  # the second repeat them
            self._rows = as_rows(torch.cat(first_halves, dim=-1))
        return self._rows


@dataclass(frozen=True)
class AttentionStandIn:
    """A whole attention module: its projections, any RoPE, and paged attention."""

    holder: PassHolder
    layer: int
    qkv: PackedWeight
    out: PackedWeight
    cos_sin: CosSinCache | None  # None in a layer without RoPE

    def __call__(self, hidden_states: Tensor, position_embeddings: Any, **_: Any) -> tuple[Tensor, None]:
        return self.on_rows(as_rows(hidden_states), position_embeddings)[:, None], None

    def on_rows(self, x: Tensor, position_embeddings: Any, residual: Tensor | None = None) -> Tensor:
        current = self.holder.current
        qkv = current.kernels.linear(x, self.qkv)
        cos_sin = None if self.cos_sin is None else self.cos_sin(position_embeddings)
        attended = current.attend(self.layer, JoinedHeads(qkv, cos_sin))
        return current.kernels.linear(attended, self.out, residual)


def fuse_attention(model: TransformersModel, trace: Trace) -> None:
    """Replaces each attention module that proves to be plain."""
    if model.parallel.tp_group.size > 1:  # its weights are then cut by columns, and not by heads
        return
    shared_cos_sin = CosSinCache()
    for layer, call in trace.calls.items():
        module: Any = call.module
        weights = _packed_projections(module)
        args, keywords = trace.arguments.get(module, ((), {}))
        if weights is None or args or not {"hidden_states", "position_embeddings"} <= keywords.keys():
            continue
        if call.key.shape[-1] != call.value.shape[-1]:
            continue
        for cos_sin in (shared_cos_sin, None):
            if _is_plain(model, call, keywords, cos_sin):
                module.forward = AttentionStandIn(model.holder, layer, *weights, cos_sin)
                break


def _packed_projections(module: Any) -> tuple[PackedWeight, PackedWeight] | None:
    """The joined projections and the output's, if those are all the module's weights."""
    if {key.partition(".")[0] for key in module.state_dict()} != set(PROJECTIONS):
        return None
    first = module.q_proj.forward
    last = module.o_proj.forward
    if isinstance(first, partial) and isinstance(first.func, JoinedLinears) and isinstance(last, LinearStandIn):
        return first.func.linear.weight, last.weight
    return None


def _is_plain(
    model: TransformersModel, call: AttentionCall, keywords: dict[str, Any], cos_sin: CosSinCache | None
) -> bool:
    """Whether the module only projects, rotates as our kernels do, attends, and projects again.

    As in `recognize.py`, its projections and its attention note their inputs, and give random numbers of many sizes.
    The positions are the probe's, which reach the end of the context.
    """
    device = call.query.device
    num_tokens, num_heads, _, dim = call.query.shape
    hidden_size = keywords["hidden_states"].shape[-1]
    widths = [each.shape[1] * dim for each in (call.query, call.key, call.value)] + [hidden_size]
    names = (*PROJECTIONS, "attention", "input")
    given = {
        name: random_rows(width, seed).to(device)[:, None]
        for seed, (name, width) in enumerate(zip(names, [*widths, widths[0], hidden_size], strict=True))
    }
    seen: dict[str, Tensor] = {}

    def project(name: str, x: Tensor) -> Tensor:
        seen[name] = x
        return given[name].clone()

    def attend(_: int, inner: Any) -> Tensor:
        seen["heads"] = torch.cat([inner.query, inner.key, inner.value], dim=1).flatten(1)
        return given["attention"].view(num_tokens, 1, num_heads, dim).clone()

    model.holder.current = solitary_pass(model, attend)
    try:
        with ExitStack() as stack:
            for name in PROJECTIONS:
                stack.enter_context(patched(call.module.get_submodule(name), forward=partial(project, name)))
            result, _ = call.module(**keywords | {"hidden_states": given["input"].clone()})
        qkv = torch.cat([given[name][:, 0] for name in PROJECTIONS[:3]], dim=1)
        rotation = None if cos_sin is None else cos_sin(keywords["position_embeddings"])
        expected_heads = _rotated(qkv, rotation, call.key.shape[1], dim)
    except MISMATCH_ERRORS:
        return False
    expected = dict.fromkeys(PROJECTIONS[:3], given["input"]) | {"o_proj": given["attention"], "heads": expected_heads}
    return agrees(result, given["o_proj"]) and all(agrees(seen.get(name), each) for name, each in expected.items())


def _rotated(qkv: Tensor, cos_sin: Tensor | None, num_kv_heads: int, dim: int) -> Tensor:
    """The queries, keys and values that the reference kernel makes of these."""
    kv_cache = torch.zeros(1, num_kv_heads, 2, len(qkv), dim, device=qkv.device)
    batch = one_sequence(len(qkv), qkv.device)
    queries = ReferenceKernels(device=qkv.device).write_kv(qkv, kv_cache, batch, cos_sin, None)
    return torch.cat([queries, kv_cache[0].permute(2, 1, 0, 3).flatten(1)], dim=1)
