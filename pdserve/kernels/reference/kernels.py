"""The dense reference kernels."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import Kernels, QueryScale, apply_token_bitmask
from pdserve.kernels.overflow import guarded_queries, keys_or_poison, rows_fit
from pdserve.kernels.quantized import QuantizedWeight, Weight
from pdserve.kernels.reference.compressed import ReferenceCompressed
from pdserve.kernels.reference.hyper import ReferenceHyper
from pdserve.kernels.reference.mla import ReferenceMLA
from pdserve.kernels.reference.moe import ReferenceMoE
from pdserve.kernels.reference.quantized import dequantized_pieces, pack_quantized, round_inputs, unpack_quantized
from pdserve.kernels.reference.ssm import ReferenceSSM
from pdserve.kernels.weights import Activation, Norm, PackedWeight

UPCAST_ELEMENTS = 1 << 21  # weights are upcast a piece at a time, so that they are never held twice
QUERY_ROWS = 128  # whose scores are held at once


class ReferenceKernels(Kernels):
    """The kernel set in plain torch. It computes in float32, and can round where a tuned set does."""

    name = "reference"

    def __init__(
        self, rounds_inputs: bool = False, device: torch.device = Kernels.device, rounds_attention: bool = False
    ) -> None:
        self.rounds_inputs = rounds_inputs
        self.device = device
        self.rounds_attention = rounds_attention
        self.moe = ReferenceMoE(self)
        self.mla = ReferenceMLA(self)
        self.ssm = ReferenceSSM()
        self.compressed = ReferenceCompressed(self)
        self.hyper = ReferenceHyper()

    def pack(
        self, weight: Weight, dtype: torch.dtype, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> PackedWeight:
        rows, in_features = weight.shape
        out_features = rows // 2 if activation.gated else rows
        stored_bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        if isinstance(weight, QuantizedWeight):
            return pack_quantized(weight, stored_bias, activation, self.device)
        stored = weight.to(self.device, dtype, memory_format=torch.contiguous_format, copy=True)
        return PackedWeight(stored, stored_bias, in_features, out_features, activation)

    def linear(self, x: Tensor, packed: PackedWeight, residual: Tensor | None = None) -> Tensor:
        if self.rounds_inputs and packed.weight.dtype is torch.bfloat16:
            x = x.bfloat16().float()
        rows_at_once = max(1, UPCAST_ELEMENTS // packed.in_features)
        pieces: Iterator[Tensor]
        if packed.scheme is None:
            pieces = (piece.float() for piece in packed.weight.split(rows_at_once))
        else:
            x = round_inputs(x, packed.input_rounding)
            pieces = dequantized_pieces(packed, rows_at_once)
        out = torch.cat([x @ piece.T for piece in pieces], dim=1)
        if packed.scale is not None:
            out *= packed.scale
        if packed.bias is not None:
            out += packed.bias
        out = activate(out, packed)
        return out if residual is None else out + residual

    def embed(
        self, ids: Tensor, packed: PackedWeight, residual: Tensor | None = None, first_id: int = 0, scale: float = 1.0
    ) -> Tensor:
        rows = (ids - first_id).clamp(0, packed.out_features - 1)
        found = packed.weight[rows].float() if packed.scheme is None else unpack_quantized(packed)[rows].dequantize()
        out = torch.where((rows == ids - first_id)[:, None], found * scale, 0)
        return out if residual is None else out + residual

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        if norm.center:
            x = x - x.mean(-1, keepdim=True)
        out = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        if norm.bias is not None:
            out += norm.bias
        return (out if residual is None else out + residual) * scale

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def rope_cos_sin(self, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
        angles = positions.float()[:, None] * inv_freq
        return torch.cat([angles.cos(), angles.sin()], dim=1) * scale

    def qk_mean_squares(self, qkv: Tensor, q_width: int, k_width: int, scale: float) -> Tensor:
        parts = qkv[:, : q_width + k_width].split([q_width, k_width], dim=1)
        return torch.stack([part.square().mean(1) for part in parts], dim=1) * scale

    def write_kv(
        self,
        qkv: Tensor,
        kv_cache: Tensor,
        batch: ForwardBatch,
        cos_sin: Tensor | None,
        qk_norms: tuple[Norm, Norm] | None,
        value_norm: Norm | None = None,
        query_scale: QueryScale | None = None,
        mean_squares: Tensor | None = None,
    ) -> Tensor:
        _, kv_heads, _, page_size, dim = kv_cache.shape
        heads = qkv.unflatten(1, (-1, dim))
        q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if qk_norms is not None and mean_squares is not None:
            q = _norm_over_heads(q, qk_norms[0], mean_squares[:, 0])
            k = _norm_over_heads(k, qk_norms[1], mean_squares[:, 1])
        elif qk_norms is not None:
            q = self.norm(q, qk_norms[0])
            k = self.norm(k, qk_norms[1])
        if cos_sin is not None:
            q = _rotate(q, cos_sin)
            k = _rotate(k, cos_sin)
        if value_norm is not None:
            v = self.norm(v, value_norm)
        if query_scale is not None:
            periods = (batch.positions + query_scale.offset) // query_scale.period
            q = q * (1 + query_scale.beta * periods.float().log1p())[:, None, None]
        value_fits = rows_fit(v, kv_cache.dtype)
        k = keys_or_poison(k, rows_fit(k, kv_cache.dtype) & value_fits)
        state = torch.stack([k, v.where(value_fits, 0)], dim=2).to(kv_cache.dtype)
        kv_cache[batch.slot_mapping // page_size, :, :, batch.slot_mapping % page_size] = state
        return guarded_queries(q, kv_cache.dtype).flatten(1)

    def attention(
        self,
        q: Tensor,
        kv_cache: Tensor,
        batch: ForwardBatch,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        gate: Tensor | None = None,
        chunked: bool = False,
    ) -> Tensor:
        _, kv_heads, _, page_size, dim = kv_cache.shape
        out = torch.empty_like(q)
        operand_dtype = torch.bfloat16 if self.rounds_attention and kv_cache.itemsize <= 2 else torch.float32
        q = q.to(operand_dtype).float()
        bounds = pairwise(batch.query_start_loc.tolist())
        sequences = zip(bounds, batch.seq_lens.tolist(), batch.page_table_starts.tolist(), strict=False)
        for (start, stop), length, table_start in sequences:
            # Gather the keys and values that any of the sequence's new tokens can see.
            first_query = length - (stop - start)
            first_key = max(0, first_query - window + 1) if window else 0
            if window and chunked:
                first_key = first_query // window * window
            seen = torch.arange(first_key, length, device=q.device)
            pages = batch.page_table[table_start + seen // page_size]
            cached = kv_cache[pages, :, :, seen % page_size].to(operand_dtype).float()
            keys, values = cached.permute(2, 1, 0, 3)
            for row in range(start, stop, QUERY_ROWS):
                rows = slice(row, min(stop, row + QUERY_ROWS))
                scores = torch.einsum("qhgd,hkd->hgqk", q[rows].unflatten(1, (kv_heads, -1, dim)) * scale, keys)
                if softcap:
                    scores = softcap * torch.tanh(scores / softcap)
                positions = batch.positions[rows, None]
                distance = positions - seen
                reach = positions % window + 1 if window and chunked else window or length
                scores.masked_fill_((distance < 0) | (distance >= reach), -torch.inf)
                probs = scores.softmax(-1)
                if sinks is not None:
                    probs *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks.view(kv_heads, -1, 1, 1))
                out[rows] = torch.einsum("hgqk,hkd->qhgd", probs, values).flatten(1)
        return out if gate is None else out * gate.sigmoid()

    def sample(self, logits: Tensor, params: Tensor, bitmasks: Tensor | None = None) -> Tensor:
        rows = apply_token_bitmask(logits, bitmasks).cpu()
        tokens = [_sample_row(row, *row_params) for row, row_params in zip(rows, params.tolist(), strict=True)]
        return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def activate(x: Tensor, packed: PackedWeight) -> Tensor:
    """Applies a linear layer's activation to its sums, which have the gate's columns first if it is gated."""
    gate = x[:, : packed.out_features]
    up = x[:, packed.out_features :]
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
        case Activation.LIMITED_SWIGLU:
            return functional.silu(gate.clamp(max=packed.limit)) * up.clamp(-packed.limit, packed.limit)


def _norm_over_heads(heads: Tensor, norm: Norm, mean_squares: Tensor) -> Tensor:
    return heads * torch.rsqrt(mean_squares + norm.eps)[:, None, None] * norm.weight.view(heads.shape[1:])


def _rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    """RoPE for the first columns of each head. The two of a pair are half of those columns apart."""
    cos, sin = cos_sin[:, None].chunk(2, dim=2)
    pairs = cos.shape[2]
    a, b, rest = heads.split([pairs, pairs, heads.shape[2] - 2 * pairs], dim=2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2)


def _sample_row(logits: Tensor, temperature: float, top_k: float, top_p: float, min_p: float, uniform: float) -> int:
    """`Kernels.sample` for one row. `weights` are the probabilities, relative to the highest."""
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
