"""The pre-norm transformer stack. A model family only says which weights go where."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import Batch, Kernels, LayerDone, Norm, Packed
from pdserve.layers.rope import Rope
from pdserve.state.layout import Component, PagedKV
from pdserve.state.pool import Pool


@dataclass(frozen=True)
class Attention:
    norm: Norm
    qkv: Packed
    out: Packed
    scale: float
    window: int | None = None
    head_norms: tuple[Norm, Norm] | None = None

    def attend(self, kernels: Kernels, x: Tensor, state: Tensor, batch: Batch, rotation: Tensor | None) -> Tensor:
        qkv = kernels.linear(kernels.norm(x, self.norm), self.qkv)
        q = kernels.write_kv(qkv, state, batch, rotation, self.head_norms)
        return kernels.attention(q, state, batch, self.scale, self.window)


@dataclass(frozen=True)
class Mlp:
    norm: Norm
    up: Packed
    down: Packed

    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor:
        return kernels.linear(kernels.linear(kernels.norm(x, self.norm), self.up), self.down, residual=x)


@dataclass(frozen=True)
class Decoder:
    kernels: Kernels
    embedding: Packed
    positions: Rope | Packed  # rotary, or a learned table
    blocks: list[tuple[Attention, Mlp]]
    norm: Norm
    head: Packed
    kv_heads: int
    head_dim: int

    @property
    def max_positions(self) -> int:
        return self.positions.max_positions if isinstance(self.positions, Rope) else self.positions.width

    def state(self) -> list[Component]:
        return [PagedKV(layers=tuple(range(len(self.blocks))), heads=self.kv_heads, dim=self.head_dim)]

    def forward(self, pool: Pool, batch: Batch, layer_done: LayerDone | None) -> Tensor:
        kernels, rotation = self.kernels, None
        x = kernels.embed(batch.tokens, self.embedding)
        if isinstance(self.positions, Rope):
            rotation = self.positions(batch)
        else:
            x = kernels.embed(batch.positions, self.positions, residual=x)
        for layer, (attention, mlp) in enumerate(self.blocks):
            mixed = attention.attend(kernels, x, pool.layer(0, layer), batch, rotation)
            if layer_done is not None:
                layer_done(layer)
            if layer == len(self.blocks) - 1:  # no state depends on what follows
                x, mixed = kernels.select(x, batch.outputs), kernels.select(mixed, batch.outputs)
            x = mlp(kernels, kernels.linear(mixed, attention.out, residual=x))
        return kernels.linear(kernels.norm(x, self.norm), self.head)
