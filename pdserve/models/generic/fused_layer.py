"""Fuses the residual additions into the matmuls, for layers that are two pre-norm blocks of stand-ins and no more.

A matmul leaves the processor's caches cold, so each torch operation after one costs several times its usual time.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from pdserve.kernels.weights import Norm
from pdserve.models.generic.fused_attention import AttentionStandIn
from pdserve.models.generic.modules import MLPStandIn, NormStandIn, as_rows
from pdserve.models.generic.recognize import MISMATCH_ERRORS, agrees, patched, random_rows

PLAIN_ORDER = (NormStandIn, AttentionStandIn, NormStandIn, MLPStandIn)


@dataclass(frozen=True)
class LayerStandIn:
    """A whole layer: x + attention(norm(x)), and then x + mlp(norm(x))."""

    attention_norm: Norm
    attention: AttentionStandIn
    mlp_norm: Norm
    mlp: MLPStandIn

    def __call__(self, hidden_states: Tensor, *_: Any, position_embeddings: Any, **_options: Any) -> Tensor:
        kernels = self.attention.holder.current.kernels
        x = as_rows(hidden_states).clone()  # kernels may overwrite a residual, and the model may use its input again
        x = self.attention.on_rows(kernels.norm(x, self.attention_norm), position_embeddings, residual=x)
        activated = kernels.linear(kernels.norm(x, self.mlp_norm), self.mlp.up)
        return kernels.linear(activated, self.mlp.down, residual=x)[:, None]


def fuse_layer(layer: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Replaces a layer that proves to be plain. The arguments are those that the probe saw it called with.

    As in `recognize.py`, its four modules note their inputs, and give random numbers of many sizes.
    """
    children = {name: child for name, child in layer.named_children() if isinstance(child.forward, PLAIN_ORDER)}
    has_other_weights = any(key.partition(".")[0] not in children for key in layer.state_dict())
    if len(children) != len(PLAIN_ORDER) or has_other_weights or not args or "position_embeddings" not in keywords:
        return
    stand_ins: dict[str, Any] = {name: child.forward for name, child in children.items()}
    x, *outputs = (random_rows(args[0].shape[-1], seed).to(args[0].device)[:, None] for seed in range(5))
    order: list[Any] = []
    inputs: list[Tensor] = []

    def note(name: str, hidden_states: Tensor, **options: Any) -> Any:
        order.append(stand_ins[name])
        inputs.append(hidden_states.clone())
        output = outputs[len(order) - 1].clone()
        if not isinstance(stand_ins[name], AttentionStandIn):
            return output
        if options.get("position_embeddings") is not keywords["position_embeddings"]:
            raise ValueError("the layer changes its RoPE")
        return output, None

    try:
        with ExitStack() as stack:
            for name, child in children.items():
                stack.enter_context(patched(child, forward=partial(note, name)))
            result = layer.forward(x.clone(), *args[1:], **keywords)
    except MISMATCH_ERRORS:
        return
    if tuple(map(type, order)) != PLAIN_ORDER or not isinstance(result, Tensor):
        return
    normed, attended, normed_again, transformed = outputs
    expected = [x, normed, x + attended, normed_again, x + attended + transformed]
    if all(map(agrees, [*inputs, result], expected)):
        layer.forward = LayerStandIn(order[0].norm, order[1], order[2].norm, order[3])
