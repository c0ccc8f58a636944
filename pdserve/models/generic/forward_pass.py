"""What the stand-ins inside transformers' model need to know of the forward pass that is running."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from pdserve.kernels.interface import Kernels


class AttentionCall(NamedTuple):
    """What a layer passes to transformers' attention function. The tensors are (token, head, 1, dimension)."""

    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: object
    options: dict[str, Any]


class JoinedHeads(NamedTuple):
    """What a fused attention module passes in its place: a row of query, key and value heads for each token."""

    qkv: Tensor
    cos_sin: Tensor | None  # by which they are yet to be rotated


Attend = Callable[[int, Any], Tensor]
"""A function of a layer's index and of its `AttentionCall` or `JoinedHeads`, as `PagedAttention` is."""


@dataclass(frozen=True)
class Pass:
    """One forward pass: a step, or one of the start-up checks."""

    kernels: Kernels
    attend: Attend
    logits_indices: Tensor | None  # None is every row
    receive: Callable[[Tensor], Tensor]  # gives the previous stage's hidden states, in the shape of its argument
    send: Callable[[Tensor], None]  # gives them to the next stage


class PassHolder:
    """Shared by all the stand-ins of a model, since transformers' code passes them nothing but their input."""

    current: Pass
