"""The plain torch twin of every kernel: the definition that the tuned ones are checked against."""

import torch
from torch import Tensor
from torch.nn import functional

from pdserve.kernels.interface import Activation, Batch, Kernels, Norm, Packed

WIDEN_ELEMENTS = 1 << 21  # weights are widened a piece at a time, so that they are never held twice


class ReferenceKernels(Kernels):
    name = "reference"

    def pack(
        self, weight: Tensor, dtype: torch.dtype, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> Packed:
        rows, depth = weight.shape
        width = rows // 2 if activation is Activation.SWIGLU else rows
        stored = weight.to(dtype, memory_format=torch.contiguous_format, copy=True)
        return Packed(stored, None if bias is None else bias.to(torch.float32, copy=True), depth, width, activation)

    def linear(self, x: Tensor, packed: Packed, residual: Tensor | None = None) -> Tensor:
        pieces = packed.weight.split(max(1, WIDEN_ELEMENTS // packed.depth))
        out = torch.cat([x @ piece.float().T for piece in pieces], dim=1)
        if packed.bias is not None:
            out += packed.bias
        if packed.activation is Activation.SWIGLU:
            out = functional.silu(out[:, : packed.width]) * out[:, packed.width :]
        elif packed.activation is Activation.GELU_TANH:
            out = functional.gelu(out, approximate="tanh")
        return out if residual is None else out + residual

    def embed(self, ids: Tensor, packed: Packed, residual: Tensor | None = None) -> Tensor:
        out = packed.weight[ids].float()
        return out if residual is None else out + residual

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.center:
            x = x - x.mean(-1, keepdim=True)
        out = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        return out if norm.bias is None else out + norm.bias

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        angles = positions.float()[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * scale

    def write_kv(
        self, qkv: Tensor, pool: Tensor, batch: Batch, rotation: Tensor | None, norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        _, kv_heads, _, page_size, dim = pool.shape
        heads = qkv.unflatten(1, (-1, dim))
        q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if norms is not None:
            q, k = self.norm(q, norms[0]), self.norm(k, norms[1])
        if rotation is not None:
            q, k = _rotate(q, rotation), _rotate(k, rotation)
        largest = torch.finfo(pool.dtype).max
        state = torch.stack([k, v], dim=2).clamp(-largest, largest).to(pool.dtype)
        pool[batch.slots // page_size, :, :, batch.slots % page_size] = state
        return torch.flatten(q, 1)

    def attention(self, q: Tensor, pool: Tensor, batch: Batch, scale: float, window: int | None) -> Tensor:
        *_, page_size, dim = pool.shape
        out = torch.empty_like(q)
        starts = batch.starts.tolist()
        for index, (length, page) in enumerate(zip(batch.lengths.tolist(), batch.page_starts.tolist(), strict=True)):
            rows = slice(starts[index], starts[index + 1])
            pages = batch.pages[page : page - (-length // page_size)]
            keys, values = pool[pages].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, None, :, :length].float()
            distance = batch.positions[rows, None] - torch.arange(length, device=q.device)
            visible = (distance >= 0) & (distance < (window or length))
            queries = q[rows].unflatten(1, (-1, dim)).transpose(0, 1)[None]
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, attn_mask=visible, scale=scale, enable_gqa=True
            )
            out[rows] = mixed[0].transpose(0, 1).flatten(1)
        return out

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        tokens = [_draw(row, *draw) for row, draw in zip(logits, draws.tolist(), strict=True)]
        return torch.tensor(tokens, dtype=torch.int32)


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
