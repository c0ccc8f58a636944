"""A model's state as a list of components, and where each byte of it lies in each rank's pool."""

from bisect import bisect_left
from collections.abc import Iterable
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import msgspec

from pdserve.parallel.topology import MAX_RANKS

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1}
SCALE_BYTES = 2  # after each int8 row

NUM_STAGING_BUFFERS, STAGING_BUFFER_BYTES = 32, 1 << 20
"""Staging buffers, in which state is packed before it crosses. They follow the pages in a rank's region."""


class CacheGroup(IntEnum):
    """Components that a sequence keeps for the same tokens share their page numbers."""

    FULL = 0
    WINDOW = 1
    RECURRENT = 2  # a page of one token, which stands for all the tokens so far


class StateSpec(msgspec.Struct, frozen=True):
    """What one layer keeps. A page of it is (head, side, token, dimension).

    Tensor-parallel ranks split it by head, and hold copies where they outnumber the heads.
    """

    name: str
    heads: int  # of the whole model
    sides: int  # 2 for keys and values
    dim: int
    window: int | None = None
    recurrent: bool = False

    @property
    def cache_group(self) -> CacheGroup:
        return CacheGroup.RECURRENT if self.recurrent else CacheGroup.WINDOW if self.window else CacheGroup.FULL


class Component(msgspec.Struct, frozen=True):
    state: StateSpec
    layers: tuple[int, ...]


class Extent(msgspec.Struct, frozen=True, array_like=True):
    """Tokens from `start` to `stop` in an arena, and the pages that they lie in."""

    cache_group: CacheGroup
    start: int
    stop: int
    pages: list[int]

    def cut(self, start: int, stop: int, page_size: int) -> "Extent":
        first = self.start // page_size
        return Extent(
            self.cache_group, start, stop, self.pages[start // page_size - first : pages_for(stop, page_size) - first]
        )


class ComponentShard(NamedTuple):
    """One rank's share of a component: (layer, page, head, side, token, dimension), from `offset` on."""

    offset: int
    layers: range  # positions in the component's list
    num_pages: int
    heads: range
    sides: int
    page_size: int
    dim: int
    dtype: str

    @property
    def row_bytes(self) -> int:
        return self.dim * ITEM_BYTES[self.dtype]

    @property
    def rows_per_page(self) -> int:
        return len(self.heads) * self.sides * self.page_size

    @property
    def page_bytes(self) -> int:
        """One page in one layer."""
        return self.rows_per_page * self.row_bytes

    @property
    def layer_bytes(self) -> int:
        return self.num_pages * self.page_bytes

    @property
    def nbytes(self) -> int:
        return len(self.layers) * self.layer_bytes

    def wire_row_bytes(self, wire: str) -> int:
        return self.dim + SCALE_BYTES if wire == "int8" else self.dim * ITEM_BYTES[wire]


class StateLayout(msgspec.Struct, frozen=True, dict=True):
    """The pools of one replica. Its ranks count through each pipeline stage in turn."""

    components: tuple[Component, ...]
    dtype: str  # recurrent state is float32 whatever this is, since its rounding would add up
    page_size: int
    pages: tuple[int, int, int]  # in each arena
    tp_size: int = 1
    stages: tuple[int, ...] = (0,)  # the first layer of each

    @property
    def num_ranks(self) -> int:
        return self.tp_size * len(self.stages)

    @cached_property
    def cache_groups(self) -> list[CacheGroup]:
        return sorted({component.state.cache_group for component in self.components})

    @cached_property
    def window(self) -> int:
        return max((component.state.window or 0 for component in self.components), default=0)

    @cached_property
    def shards(self) -> list[list[ComponentShard]]:
        """By rank, and then by component."""
        return [list(self._blocks(rank)) for rank in range(self.num_ranks)]

    @property
    def is_valid(self) -> bool:
        """For one that comes from a peer or a file."""
        states = [component.state for component in self.components]
        return (
            self.page_size > 0
            and min(self.pages[arena] for arena in self.cache_groups) > 0
            and self.stages[:1] == (0,)
            and list(self.stages) == sorted(set(self.stages))
            and 0 < self.num_ranks <= MAX_RANKS
            and all(min(state.heads, state.sides, state.dim, state.window or 1) > 0 for state in states)
            and all(can_shard_heads(state.heads, self.tp_size) for state in states)
            and all(component.layers for component in self.components)
            and max(map(self.nbytes, range(self.num_ranks))) < 2**62
        )

    @property
    def bytes_per_token(self) -> int:
        """Of paged state, with no copies."""
        paged = ((c.state, len(c.layers)) for c in self.components if not c.state.recurrent)
        return sum(layers * state.heads * state.sides * state.dim for state, layers in paged) * ITEM_BYTES[self.dtype]

    def tokens_per_page(self, arena: CacheGroup) -> int:
        return 1 if arena is CacheGroup.RECURRENT else self.page_size

    def first_needed_token(self, arena: CacheGroup, tokens: int) -> int:
        """The oldest token whose state a sequence of this length still needs."""
        return max(0, tokens - self.window) if arena is CacheGroup.WINDOW else 0

    def nbytes(self, rank: int) -> int:
        return max((block.offset + block.nbytes for block in self.shards[rank]), default=0)

    def staging_buffer_offset(self, rank: int, buffer: int) -> int:
        return (pages_for(self.nbytes(rank), STAGING_BUFFER_BYTES) + buffer) * STAGING_BUFFER_BYTES

    def _blocks(self, rank: int) -> Iterable[ComponentShard]:
        (stage, share), offset = divmod(rank, self.tp_size), 0
        for component in self.components:
            state, edges = component.state, [bisect_left(component.layers, first) for first in self.stages]
            layers = range(edges[stage], [*edges, len(component.layers)][stage + 1])
            heads, dtype = heads_of_rank(state.heads, share, self.tp_size), "float32" if state.recurrent else self.dtype
            pages, size = self.pages[state.cache_group], self.tokens_per_page(state.cache_group)
            yield (block := ComponentShard(offset, layers, pages, heads, state.sides, size, state.dim, dtype))
            offset += pages_for(block.nbytes, 64) * 64


def components_of(kept: Iterable[tuple[StateSpec, int]]) -> tuple[Component, ...]:
    """From each state and a layer that keeps it, in the order of the layers."""
    layers: dict[StateSpec, dict[int, None]] = {}
    for state, layer in kept:
        layers.setdefault(state, {})[layer] = None
    return tuple(Component(state, tuple(keepers)) for state, keepers in layers.items())


def can_shard_heads(heads: int, ranks: int) -> bool:
    return heads % ranks == 0 or ranks % heads == 0


def heads_of_rank(heads: int, rank: int, ranks: int) -> range:
    first = rank * heads // ranks
    return range(first, first + max(1, heads // ranks))


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)
