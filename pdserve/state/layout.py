"""The layout of the KV cache: what a model's layers keep, and where each byte of it lies in each rank's pool.

Each layer declares a `StateSpec`. The layers with the same spec make a `Component`, and components that a sequence
keeps for the same tokens make a `CacheGroup`. Pools, the prefix cache, the transfer plan and checksums all follow from
the list of components, and none of them knows a model family.

The fields of `StateSpec`, `Component` and `StateLayout` are stored in the planner's profiles, so their names are fixed.
"""

from bisect import bisect_left
from collections.abc import Iterable
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import msgspec

from pdserve.system.topology import MAX_RANKS

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1}
SCALE_BYTES = 2  # after each row that is sent as int8
SHARD_ALIGNMENT_BYTES = 64

MAX_DRAFT_COMPONENTS = 32  # a peer's drafter need not be ours, so nothing else bounds the work of checking its layout

NUM_HIDDEN_STATES = 16
"""The target's latest hidden states that a sequence keeps for a draft head. Position `p` has the row `p % 16`."""

# State is packed in staging buffers before it is sent in another type. They follow the pages in a rank's pool.
NUM_STAGING_BUFFERS = 32
STAGING_BUFFER_BYTES = 1 << 20


class CacheGroup(IntEnum):
    """Components that a sequence keeps for the same tokens. They share page numbers, and so one page table."""

    FULL = 0  # full attention: every token
    WINDOW = 1  # sliding-window attention: the latest tokens
    RECURRENT = 2  # one page with a single slot, which stands for all the tokens so far

    # The state of speculative decoding's drafter. A sequence can do without it.
    DRAFT = 3  # its KV cache: every token
    HIDDEN = 4  # one page with a single slot: the hidden states that a draft head reads

    @property
    def is_draft(self) -> bool:
        return self >= CacheGroup.DRAFT

    @property
    def is_single_page(self) -> bool:
        """Whether a sequence has one page, however long it is."""
        return self in (CacheGroup.RECURRENT, CacheGroup.HIDDEN)

    @property
    def label(self) -> str:
        """Its name in metrics and HTTP responses."""
        return ("full", "window", "slot", "draft", "hidden")[self]


TARGET_CACHE_GROUPS = (CacheGroup.FULL, CacheGroup.WINDOW, CacheGroup.RECURRENT)


class StateSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one layer keeps in the KV cache. A page of it has the shape (head, side, token, dimension).

    Tensor-parallel ranks split it by head, and hold copies where they outnumber the heads.
    """

    name: str
    heads: int  # of the whole model
    sides: int  # 2 for keys and values
    dim: int
    # A profile of format 1 always has these two. msgspec omits plain defaults, but not those from a factory.
    window: int | None = msgspec.field(default_factory=lambda: None)  # in tokens, for sliding-window attention
    recurrent: bool = msgspec.field(default_factory=bool)
    precise: bool = False  # never rounded to 8 bits, in a pool or on the wire
    draft: bool = False  # it is the drafter's, whose layers are numbered on from the target's

    @property
    def cache_group(self) -> CacheGroup:
        if self.draft:
            return CacheGroup.HIDDEN if self.recurrent else CacheGroup.DRAFT
        if self.recurrent:
            return CacheGroup.RECURRENT
        return CacheGroup.WINDOW if self.window else CacheGroup.FULL

    def as_draft(self) -> "StateSpec":
        """The same state, kept by a drafter. It is precise, so a drafter needs no FP8 scales."""
        return msgspec.structs.replace(self, draft=True, precise=True)

    def dtype_in(self, pool_dtype: str) -> str:
        """Its type in a pool of this type. Recurrent state is always float32, since its rounding would add up."""
        if self.recurrent:
            return "float32"
        return precise_dtype(pool_dtype) if self.precise else pool_dtype


class Component(msgspec.Struct, frozen=True):
    """One kind of state, and the layers of the model that keep it."""

    state: StateSpec
    layers: tuple[int, ...]


class Extent(msgspec.Struct, frozen=True, array_like=True):
    """A sequence's tokens from `start` to `stop` in one cache group, and the pages that they lie in."""

    cache_group: CacheGroup
    start: int
    stop: int
    pages: list[int]

    def cut(self, start: int, stop: int, page_size: int) -> "Extent":
        """The part of it for the tokens from `start` to `stop`."""
        first_page = self.start // page_size
        pages = self.pages[start // page_size - first_page : pages_for(stop, page_size) - first_page]
        return Extent(self.cache_group, start, stop, pages)


class ComponentShard(NamedTuple):
    """One rank's part of a component: an array of shape (layer, page, head, side, token, dimension) in its pool.

    A *row* is the last axis: the numbers of one token, for one side of one head.
    """

    offset: int  # in bytes, from the start of the pool
    layers: range  # indexes into the component's `layers`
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
        """The size of one page in one layer."""
        return self.rows_per_page * self.row_bytes

    @property
    def layer_bytes(self) -> int:
        return self.num_pages * self.page_bytes

    @property
    def nbytes(self) -> int:
        return len(self.layers) * self.layer_bytes

    def wire_row_bytes(self, wire_dtype: str) -> int:
        """The size of a row that is packed in this type for a transfer."""
        return self.dim + SCALE_BYTES if wire_dtype == "int8" else self.dim * ITEM_BYTES[wire_dtype]


class DraftLayout(msgspec.Struct, frozen=True):
    """The drafter's part of a layout, beside its components."""

    digest: str  # of its kind and weights. Its state is of use only to a worker with the same.
    pages: tuple[int, int]  # how many each of its cache groups has


class StateLayout(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    """The layout of the pools of one replica. Its ranks are numbered through each pipeline stage in turn."""

    components: tuple[Component, ...]
    dtype: str  # see `StateSpec.dtype_in` for the exceptions
    page_size: int
    pages: tuple[int, int, int]  # how many each of the target's cache groups has
    # As in `StateSpec`, a profile always has the fields whose defaults come from a factory.
    tp_size: int = msgspec.field(default_factory=lambda: 1)
    stages: tuple[int, ...] = msgspec.field(default_factory=lambda: (0,))  # the first layer of each pipeline stage
    drafter: DraftLayout | None = None

    @property
    def num_ranks(self) -> int:
        return self.tp_size * len(self.stages)

    @cached_property
    def cache_groups(self) -> list[CacheGroup]:
        """Those that the target model uses, in order."""
        return sorted({component.state.cache_group for component in self.components if not component.state.draft})

    @cached_property
    def draft_cache_groups(self) -> list[CacheGroup]:
        """Those that the drafter uses, in order."""
        return sorted({component.state.cache_group for component in self.components if component.state.draft})

    @cached_property
    def target_components(self) -> tuple[Component, ...]:
        """Those of the target model. They come first."""
        return tuple(component for component in self.components if not component.state.draft)

    @property
    def has_draft_head(self) -> bool:
        return CacheGroup.HIDDEN in self.draft_cache_groups

    def has_drafter_of(self, other: "StateLayout") -> bool:
        """Whether both have the same drafter, so that its state can cross between them."""
        if self.drafter is None or other.drafter is None:
            return False
        return self.drafter.digest == other.drafter.digest and self.components == other.components

    def components_shared_with(self, other: "StateLayout") -> tuple[Component, ...]:
        """Those that cross between two replicas of one model. They have the same indexes in both."""
        return self.components if self.has_drafter_of(other) else self.target_components

    def num_pages(self, cache_group: CacheGroup) -> int:
        draft_pages = (0, 0) if self.drafter is None else self.drafter.pages
        return (*self.pages, *draft_pages)[cache_group]

    @cached_property
    def window(self) -> int:
        """The target's widest sliding window in tokens, or 0 if there is none."""
        specs = (component.state for component in self.components if not component.state.draft)
        return max((spec.window or 0 for spec in specs), default=0)

    @cached_property
    def shards(self) -> list[list[ComponentShard]]:
        """What each rank holds of each component: `shards[rank][component]`."""
        return [self._shards_of(rank) for rank in range(self.num_ranks)]

    @property
    def is_valid(self) -> bool:
        """Whether a pool can have this layout. One that comes from a peer or a file must be checked before use."""
        specs = [component.state for component in self.components]
        return (
            self.page_size > 0
            and len(self.components) <= len(self.target_components) + MAX_DRAFT_COMPONENTS
            and min(self.pages[cache_group] for cache_group in self.cache_groups) > 0
            and all(self.num_pages(cache_group) > 0 for cache_group in self.draft_cache_groups)
            and self.components[: len(self.target_components)] == self.target_components
            and self.stages[:1] == (0,)
            and list(self.stages) == sorted(set(self.stages))
            and 0 < self.num_ranks <= MAX_RANKS
            and all(min(spec.heads, spec.sides, spec.dim, spec.window or 1) > 0 for spec in specs)
            and all(can_shard_heads(spec.heads, self.tp_size) for spec in specs)
            and all(component.layers for component in self.components)
            and max(self.nbytes(rank) for rank in range(self.num_ranks)) < 2**62
        )

    @property
    def bytes_per_token(self) -> int:
        """The KV cache of one token in the whole model, without recurrent state or copies of heads."""
        nbytes = 0
        for component in self.components:
            spec = component.state
            if not spec.recurrent:
                num_items = len(component.layers) * spec.heads * spec.sides * spec.dim
                nbytes += num_items * ITEM_BYTES[spec.dtype_in(self.dtype)]
        return nbytes

    def tokens_per_page(self, cache_group: CacheGroup) -> int:
        return 1 if cache_group.is_single_page else self.page_size

    def first_needed_token(self, cache_group: CacheGroup, num_tokens: int) -> int:
        """The position of the oldest token whose state a sequence of this length still needs."""
        return max(0, num_tokens - self.window) if cache_group is CacheGroup.WINDOW else 0

    def nbytes(self, rank: int) -> int:
        """The size of a rank's pages, without its staging buffers."""
        return max((shard.offset + shard.nbytes for shard in self.shards[rank]), default=0)

    def staging_buffer_offset(self, rank: int, buffer: int) -> int:
        """Where a staging buffer starts in a rank's pool, in bytes."""
        return round_up(self.nbytes(rank), STAGING_BUFFER_BYTES) + buffer * STAGING_BUFFER_BYTES

    def _shards_of(self, rank: int) -> list[ComponentShard]:
        """A rank's shards, one after the other in its pool: its stage's layers and its own heads of each component."""
        stage, tp_rank = divmod(rank, self.tp_size)
        shards = []
        offset = 0
        for component in self.components:
            spec = component.state
            stage_edges = [bisect_left(component.layers, first_layer) for first_layer in self.stages]
            stage_edges.append(len(component.layers))
            shard = ComponentShard(
                offset=offset,
                layers=range(stage_edges[stage], stage_edges[stage + 1]),
                num_pages=self.num_pages(spec.cache_group),
                heads=heads_of_rank(spec.heads, tp_rank, self.tp_size),
                sides=spec.sides,
                page_size=self.tokens_per_page(spec.cache_group),
                dim=spec.dim,
                dtype=spec.dtype_in(self.dtype),
            )
            shards.append(shard)
            offset += round_up(shard.nbytes, SHARD_ALIGNMENT_BYTES)
        return shards


def components_of(specs: Iterable[tuple[StateSpec, int]]) -> tuple[Component, ...]:
    """Group pairs of a spec and a layer that keeps it, which come in the order of the layers, into components."""
    layers_of: dict[StateSpec, dict[int, None]] = {}
    for spec, layer in specs:
        layers_of.setdefault(spec, {})[layer] = None
    return tuple(Component(spec, tuple(layers)) for spec, layers in layers_of.items())


def precise_dtype(pool_dtype: str) -> str:
    """The type of `precise` state in a pool of this type."""
    return "bfloat16" if ITEM_BYTES[pool_dtype] == 1 else pool_dtype


def can_shard_heads(num_heads: int, tp_size: int) -> bool:
    """Whether every rank can get equally many heads, or every head equally many ranks."""
    return num_heads % tp_size == 0 or tp_size % num_heads == 0


def heads_of_rank(num_heads: int, tp_rank: int, tp_size: int) -> range:
    """The heads that a tensor-parallel rank holds: at least one."""
    first = tp_rank * num_heads // tp_size
    return range(first, first + max(1, num_heads // tp_size))


def pages_for(num_tokens: int, page_size: int) -> int:
    """The pages that hold this many tokens: a division that rounds up."""
    return -(-num_tokens // page_size)


def round_up(value: int, multiple: int) -> int:
    """The smallest multiple of `multiple` that is at least `value`."""
    return value + -value % multiple
