"""The Triton kernel set, which needs nothing but torch.

Activations have the weights' type, so that tensor cores can take them. The residual stream and the logits are float32.
"""

import torch
from torch import Tensor

from pdserve.kernels.copies import upload
from pdserve.kernels.cuda import linear, rowwise
from pdserve.kernels.cuda.attention import attend
from pdserve.kernels.cuda.experts import TritonExperts
from pdserve.kernels.cuda.latent import TritonLatent
from pdserve.kernels.cuda.recurrent import TritonRecurrent
from pdserve.kernels.cuda.sample import draw
from pdserve.kernels.cuda.target import Target, operand_type
from pdserve.kernels.interface import Activation, Batch, Kernels, Norm, Packed, masked
from pdserve.kernels.reference import ReferenceKernels


class TritonKernels(Kernels):
    name = "triton"
    pads = True
    latent: TritonLatent

    def __init__(self, target: Target, dtype: torch.dtype) -> None:
        self.target, self.dtype, self.device = target, dtype, target.device
        self.rounds_inputs = dtype is torch.bfloat16
        self.experts = TritonExperts(target, dtype)
        self.latent = TritonLatent(target, dtype)
        self.recurrent = TritonRecurrent(target, dtype)

    def plan(self, batch: Batch, longest: int, graph: bool) -> None:
        self.latent.longest = longest

    def pack(
        self, weight: Tensor, dtype: torch.dtype, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> Packed:
        return ReferenceKernels(device=self.device).pack(weight, dtype, bias, activation)

    def linear(self, x: Tensor, packed: Packed, residual: Tensor | None = None) -> Tensor:
        weight = packed.weight
        dtype = torch.float32 if packed.wide or residual is not None else weight.dtype
        if len(x) == 1:
            return linear.times_vector(self.target, x, packed, residual, dtype)
        x, plain = x.to(weight.dtype), packed.scale is None and packed.bias is None and not packed.activation
        if plain:
            return linear.product(x, weight, dtype, None if residual is None else residual.float())
        sums = linear.product(x, weight, dtype if packed.scale is None else torch.float32)  # unscaled, they may be huge
        return self._finish(sums, packed, residual, dtype)

    def embed(
        self, ids: Tensor, packed: Packed, residual: Tensor | None = None, first: int = 0, scale: float = 1.0
    ) -> Tensor:
        return rowwise.look_up(self.target, ids, packed.weight, residual, first, scale)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return rowwise.normalize(self.target, x, norm, residual, self.dtype if residual is None else torch.float32)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return rowwise.look_up(self.target, rows, x, None, 0, 1.0)

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        return rowwise.rotation_at(self.target, positions, frequencies, scale)

    def write_kv(
        self, qkv: Tensor, pool: Tensor, batch: Batch, rotation: Tensor | None, norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        return rowwise.write_heads(self.target, qkv, pool, batch.slots, rotation, norms)

    def attention(
        self,
        q: Tensor,
        pool: Tensor,
        batch: Batch,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        q = q.to(operand_type(pool))
        return attend(self.target, q, pool, batch, scale, window, sinks, softcap, gate, self.dtype)

    def sample(self, logits: Tensor, draws: Tensor, masks: Tensor | None = None) -> Tensor:
        return draw(masked(logits, masks), upload(draws, self.device))

    def _finish(self, product: Tensor, packed: Packed, residual: Tensor | None, out_dtype: torch.dtype) -> Tensor:
        return linear.finish(self.target, product, packed, residual, out_dtype)
