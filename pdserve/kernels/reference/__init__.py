"""The plain torch twin of every kernel: the definition that the tuned ones are checked against."""

import torch
from torch import Tensor
from torch.nn import functional

from pdserve.kernels.interface import Activation, ForwardBatch, Kernels, Norm, PackedWeight, apply_token_bitmask
from pdserve.kernels.overflow import guarded_queries, keys_or_poison, rows_fit
from pdserve.kernels.reference.mla import ReferenceMLA
from pdserve.kernels.reference.moe import ReferenceMoE
from pdserve.kernels.reference.ssm import ReferenceSSM

WIDEN_ELEMENTS = 1 << 21  # weights are widened a piece at a time, so that they are never held twice
QUERY_ROWS = 128  # whose scores are held at once


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(
        self, rounds_inputs: bool = False, device: torch.device = Kernels.device, rounds_attention: bool = False
    ) -> None:
        self.rounds_inputs, self.device, self.rounds_attention = rounds_inputs, device, rounds_attention
        self.moe = ReferenceMoE(self)
        self.mla = ReferenceMLA(self)
        self.ssm = ReferenceSSM()

    def pack(
        self, weight: Tensor, dtype: torch.dtype, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> PackedWeight:
        rows, depth = weight.shape
        width = rows // 2 if activation.gated else rows
        stored = weight.to(self.device, dtype, memory_format=torch.contiguous_format, copy=True)
        offsets = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        return PackedWeight(stored, offsets, depth, width, activation)

    def linear(self, x: Tensor, packed: PackedWeight, residual: Tensor | None = None) -> Tensor:
        if self.rounds_inputs and packed.weight.dtype is torch.bfloat16:
            x = x.bfloat16().float()
        pieces = packed.weight.split(max(1, WIDEN_ELEMENTS // packed.in_features))
        out = torch.cat([x @ piece.float().T for piece in pieces], dim=1)
        if packed.scale is not None:
            out *= packed.scale
        if packed.bias is not None:
            out += packed.bias
        out = activate(out, packed)
        return out if residual is None else out + residual

    def embed(
        self, ids: Tensor, packed: PackedWeight, residual: Tensor | None = None, first: int = 0, scale: float = 1.0
    ) -> Tensor:
        rows = (ids - first).clamp(0, packed.out_features - 1)
        out = torch.where((rows == ids - first)[:, None], packed.weight[rows].float() * scale, 0)
        return out if residual is None else out + residual

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        if norm.center:
            x = x - x.mean(-1, keepdim=True)
        out = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        if norm.bias is not None:
            out += norm.bias
        return out if residual is None else out + residual

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def rope_cos_sin(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        angles = positions.float()[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * scale

    def write_kv(
        self, qkv: Tensor, pool: Tensor, batch: ForwardBatch, rotation: Tensor | None, norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        _, kv_heads, _, page_size, dim = pool.shape
        heads = qkv.unflatten(1, (-1, dim))
        q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if norms is not None:
            q, k = self.norm(q, norms[0]), self.norm(k, norms[1])
        if rotation is not None:
            q, k = _rotate(q, rotation), _rotate(k, rotation)
        value_fits = rows_fit(v, pool.dtype)
        k = keys_or_poison(k, rows_fit(k, pool.dtype) & value_fits)
        state = torch.stack([k, v.where(value_fits, 0)], dim=2).to(pool.dtype)
        pool[batch.slot_mapping // page_size, :, :, batch.slot_mapping % page_size] = state
        return guarded_queries(q, pool.dtype).flatten(1)

    def attention(
        self,
        q: Tensor,
        pool: Tensor,
        batch: ForwardBatch,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        _, kv_heads, _, page_size, dim = pool.shape
        out = torch.empty_like(q)
        starts = batch.query_start_loc.tolist()
        factor = torch.bfloat16 if self.rounds_attention and pool.itemsize == 2 else torch.float32
        q = q.to(factor).float()
        for index, (length, page) in enumerate(
            zip(batch.seq_lens.tolist(), batch.page_table_starts.tolist(), strict=True)
        ):
            start, stop = starts[index : index + 2]
            seen = torch.arange(max(0, length - (stop - start) - window + 1) if window else 0, length, device=q.device)
            state = pool[batch.page_table[page + seen // page_size], :, :, seen % page_size].to(factor).float()
            keys, values = state.permute(2, 1, 0, 3)
            for row in range(start, stop, QUERY_ROWS):
                rows = slice(row, min(stop, row + QUERY_ROWS))
                scores = torch.einsum("qhgd,hkd->hgqk", q[rows].unflatten(1, (kv_heads, -1, dim)) * scale, keys)
                if softcap:
                    scores = softcap * torch.tanh(scores / softcap)
                distance = batch.positions[rows, None] - seen
                scores.masked_fill_((distance < 0) | (distance >= (window or length)), -torch.inf)
                shares = scores.softmax(-1)
                if sinks is not None:
                    shares *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks.view(kv_heads, -1, 1, 1))
                out[rows] = torch.einsum("hgqk,hkd->qhgd", shares, values).flatten(1)
        return out if gate is None else out * gate.sigmoid()

    def sample(self, logits: Tensor, draws: Tensor, masks: Tensor | None = None) -> Tensor:
        tokens = [
            _draw(row, *draw)
            for row, draw in zip(apply_token_bitmask(logits, masks).cpu(), draws.tolist(), strict=True)
        ]
        return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def activate(x: Tensor, packed: PackedWeight) -> Tensor:
    gate, up = x[:, : packed.out_features], x[:, packed.out_features :]
    match packed.activation:
        case Activation.NONE:
            return x
        case Activation.GELU_TANH:
            return functional.gelu(x, approximate="tanh")
        case Activation.RELU2:
            return x.relu().square()
        case Activation.SOFTCAP:
            return packed.limit * torch.tanh(x / packed.limit)
        case Activation.SWIGLU:
            return functional.silu(gate) * up
        case Activation.GEGLU_TANH:
            return functional.gelu(gate, approximate="tanh") * up
        case Activation.CLAMPED_SWIGLU:
            gate = gate.clamp(max=packed.limit)
            return gate * torch.sigmoid(packed.alpha * gate) * (up.clamp(-packed.limit, packed.limit) + 1)


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=2)
    pairs = cos.shape[2]
    a, b, rest = heads.split([pairs, pairs, heads.shape[2] - 2 * pairs], dim=2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2)


def _draw(logits: Tensor, temperature: float, top_k: float, top_p: float, min_p: float, uniform: float) -> int:
    if not logits.max().isfinite():
        return -1
    if temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()).double() / temperature).exp()
    if 0 < top_k < len(weights):
        weights[weights < weights.topk(int(top_k)).values[-1]] = 0
    if top_p < 1:
        falling = weights.sort(descending=True).values
        totals = falling.cumsum(0)
        weights[weights < falling[torch.searchsorted(totals, top_p * totals[-1])]] = 0
    weights[weights < min_p] = 0
    totals = weights.cumsum(0)
    return int(torch.searchsorted(totals, uniform * totals[-1], right=True))
