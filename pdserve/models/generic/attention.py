"""The attention function that is registered with transformers, and the paged attention that it leads to."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import Kernels
from pdserve.models.generic.forward_pass import AttentionCall, JoinedHeads, PassHolder
from pdserve.parallel.group import ParallelGroup
from pdserve.state.layout import StateSpec

IMPLEMENTATION = "pdserve"
"""Its name in transformers. No mask function has that name, so transformers makes no masks for it."""


def connect_attention(layers: nn.ModuleList, holder: PassHolder) -> None:
    """Tells each module which layer it is in, and where to find the running pass."""
    for index, layer in enumerate(layers):
        for module in layer.modules():
            vars(module)["pdserve_layer"] = (index, holder)


def attention_function(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    """Hands a call from one of transformers' attention modules to the running pass."""
    layer, holder = module.pdserve_layer
    return holder.current.attend(layer, AttentionCall(module, query, key, value, attention_mask, options)), None


AttentionInterface.register(IMPLEMENTATION, attention_function)


@dataclass(frozen=True)
class PagedAttention:
    """One layer's attention, for the heads of one rank. Keys and values of unequal sizes are padded to the larger."""

    state_spec: StateSpec
    scale: float
    softcap: float | None
    sinks: Tensor | None  # of this rank's heads
    heads: range
    kv_heads: range
    tp_group: ParallelGroup

    def __call__(
        self, kernels: Kernels, kv_cache: Tensor, batch: ForwardBatch, call: AttentionCall | JoinedHeads
    ) -> Tensor:
        """The result for all heads: as (token, 1, head, dimension), or for joined heads as a row for each token."""
        if isinstance(call, JoinedHeads):
            return self._attend(kernels, kv_cache, batch, call)
        dim = self.state_spec.dim
        num_tokens, num_heads, _, key_dim = call.query.shape
        value_dim = call.value.shape[-1]
        parts = [call.query, call.key, call.value]
        if self.tp_group.size > 1:
            shards = (self.heads, self.kv_heads, self.kv_heads)
            parts = [part[:, heads.start : heads.stop] for part, heads in zip(parts, shards, strict=True)]
        if key_dim != value_dim:
            parts = [functional.pad(part, (0, dim - part.shape[-1])) for part in parts]

        qkv = torch.cat(parts, dim=1).flatten(1).float().contiguous()
        attended = self._attend(kernels, kv_cache, batch, JoinedHeads(qkv, None)).float()
        if self.tp_group.size > 1:  # each rank gives zeros for the heads of the others
            padding = (self.heads.start * dim, (num_heads - self.heads.stop) * dim)
            attended = self.tp_group.all_reduce(kernels, functional.pad(attended, padding))
        attended = attended.view(num_tokens, 1, num_heads, dim)
        return attended if value_dim == dim else attended[..., :value_dim].contiguous()

    def _attend(self, kernels: Kernels, kv_cache: Tensor, batch: ForwardBatch, heads: JoinedHeads) -> Tensor:
        window = self.state_spec.window
        if window:
            batch = batch.windowed
        q = kernels.write_kv(heads.qkv, kv_cache, batch, heads.cos_sin, None)
        return kernels.attention(q, kv_cache, batch, self.scale, window, self.sinks, self.softcap)
