"""A model of transformers with our stand-ins in it, as the `Model` that a rank runs."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import Kernels, LayerDone
from pdserve.layers.model import LayerOutput, ModelWeights
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.generic.attention import PagedAttention
from pdserve.models.generic.forward_pass import AttentionCall, JoinedHeads, Pass, PassHolder
from pdserve.models.generic.skeleton import Skeleton
from pdserve.models.generic.stages import layer_output
from pdserve.parallel.parallel_state import ParallelState
from pdserve.state.layout import StateSpec
from pdserve.state.pool import StatePool


@dataclass(frozen=True)
class TransformersModel:
    """One rank's shard of a model that runs through transformers' layers."""

    skeleton: Skeleton
    holder: PassHolder
    kernels: Kernels
    parallel: ParallelState
    local_layers: range
    weights: ModelWeights
    attention: dict[int, PagedAttention]  # by layer. It is empty until the model has been probed.

    uses_only_kernels = False

    @property
    def hidden_size(self) -> int:
        return int(self.skeleton.config.hidden_size)

    @property
    def vocab_size(self) -> int:
        return int(self.skeleton.module.get_output_embeddings().out_features)

    @property
    def max_positions(self) -> int:
        return self.skeleton.max_positions

    @property
    def computes_logits(self) -> bool:
        return self.local_layers.stop == len(self.skeleton.layers)

    def state_specs(self) -> list[tuple[StateSpec, int]]:
        return [(attention.state_spec, layer) for layer, attention in self.attention.items()]

    def ropes(self) -> Iterator[RotaryEmbedding]:
        """None, since transformers' code rotates the queries and keys."""
        return iter(())

    def with_kernels(self, kernels: Kernels) -> "TransformersModel":
        return replace(self, kernels=kernels)

    def forward(
        self,
        pool: StatePool,
        batch: ForwardBatch,
        layer_done: LayerDone | None,
        on_layer_output: LayerOutput | None = None,
    ) -> Tensor:
        """See `Model.forward`."""
        kernels = self.kernels
        pp_group = self.parallel.pp_group

        def attend(layer: int, call: AttentionCall | JoinedHeads) -> Tensor:
            attention = self.attention[layer]
            attended = attention(kernels, pool.layer(attention.state_spec, layer), batch, call)
            if layer_done is not None:
                layer_done(layer)
            return attended

        def receive(like: Tensor) -> Tensor:
            return pp_group.recv_prev(kernels, batch.input_ids, like[0].numel()).view(like.shape)

        def send(hidden_states: Tensor) -> None:
            pp_group.send_next(kernels, hidden_states.flatten(1).float().contiguous())

        with ExitStack() as hooks:
            if on_layer_output is not None:
                for layer in self.local_layers:
                    hook = partial(_show_output, on_layer_output, layer)
                    hooks.enter_context(self.skeleton.layers[layer].register_forward_hook(hook))
            step = Pass(kernels, attend, batch.logits_indices, receive, send)
            logits = self.run_tokens(step, batch.input_ids, batch.positions)
        return logits.clone() if logits.is_inference() else logits

    def run_tokens(self, forward_pass: Pass, input_ids: Tensor, positions: Tensor, **arguments: Any) -> Tensor:
        """Runs each token as a sequence of its own, and gives the rows of logits."""
        columns: dict[str, Any] = {"input_ids": input_ids.long()[:, None], "position_ids": positions.long()[:, None]}
        return self.run(forward_pass, **columns, **arguments)

    def run(self, forward_pass: Pass, use_cache: bool = False, **arguments: Any) -> Tensor:
        """Calls transformers' model, and gives the rows of logits."""
        self.holder.current = forward_pass
        with torch.inference_mode():
            logits: Tensor = self.skeleton.module(use_cache=use_cache, **arguments).logits
        return logits.flatten(0, -2).float().contiguous()


def _show_output(on_layer_output: LayerOutput, layer: int, _module: object, _arguments: object, result: Any) -> None:
    on_layer_output(layer, layer_output(result).flatten(1))
