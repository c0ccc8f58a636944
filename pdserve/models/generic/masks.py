"""Reads a layer's sliding window from the rule of its attention mask, and refuses any other rule."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pdserve.models.generic.refusal import UnsupportedModelError


@dataclass(frozen=True)
class MaskRule:
    """Stands in for a mask while a model is probed. It is no tensor, so a layer that changes its mask fails."""

    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # whether (sequence, head, query) sees a key
    max_positions: int

    @cached_property
    def window(self) -> int | None:
        """How many keys a query sees, its own included, or None if it sees all earlier ones.

        The rule is asked about the whole context, so no window or chunk is too large to be found.
        """
        last = self.max_positions - 1
        keys = torch.arange(self.max_positions)
        window = int(self._row(last, keys).sum())
        for query in {0, 1, window - 1, window, window + 1, last // 3, last // 2, last - 1, last}:
            if not 0 <= query <= last:
                continue
            seen = self._row(query, keys)
            if seen[query + 1 :].any():
                raise UnsupportedModelError("its attention is not causal")
            if not window or not torch.equal(seen, (keys <= query) & (keys > query - window)):
                raise UnsupportedModelError("its attention is chunked, or has another mask than a sliding window")
        return window if window < self.max_positions else None

    def _row(self, query: int, keys: Tensor) -> Tensor:
        zero = torch.tensor(0)
        return self.sees(zero, zero, torch.tensor(query), keys).expand(len(keys))


def mask_function_for(max_positions: int) -> Callable[..., MaskRule]:
    """A mask function to register with transformers, which keeps the rule that it is given."""

    def keep_rule(*, mask_function: Callable[..., Tensor], **_: Any) -> MaskRule:
        return MaskRule(mask_function, max_positions)

    return keep_rule
