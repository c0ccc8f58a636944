"""Which rank sends which heads and layers of each component to which rank, between any two parallel layouts."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from pdserve.state.layout import StateLayout

PathKey = tuple[int, int, int]
"""A sending rank, a receiving rank and a component."""


class RankPath(NamedTuple):
    """The part of one component that one of the sender's ranks writes to one of the receiver's."""

    sender: int
    receiver: int
    component: int
    heads: range
    layers: range  # indexes into the component's `layers`

    @property
    def key(self) -> PathKey:
        return self.sender, self.receiver, self.component


class _Holding(NamedTuple):
    """Some heads and layers of a component, and the ranks that each hold a copy of them."""

    heads: range
    layers: range
    ranks: list[int]


@lru_cache(maxsize=64)
def rank_paths(source: StateLayout, destination: StateLayout) -> dict[PathKey, RankPath]:
    """All the paths between two replicas. Each receiving rank gets each part of its shard exactly once."""
    paths = []
    for component in range(len(source.components_shared_with(destination))):
        for held, wanted in product(_holdings(source, component), _holdings(destination, component)):
            paths += _paths_between(held, wanted, component)
    return {path.key: path for path in paths if path.layers}


def linked_ranks(source: StateLayout, destination: StateLayout) -> list[tuple[int, int]]:
    """The pairs of a sending and a receiving rank that have a path, and so need a link."""
    return sorted({(sender, receiver) for sender, receiver, _ in rank_paths(source, destination)})


def _holdings(layout: StateLayout, component: int) -> list[_Holding]:
    holders: dict[tuple[range, range], list[int]] = {}
    for rank, shards in enumerate(layout.shards):
        shard = shards[component]
        holders.setdefault((shard.heads, shard.layers), []).append(rank)
    return [_Holding(heads, layers, ranks) for (heads, layers), ranks in holders.items()]


def _paths_between(held: _Holding, wanted: _Holding, component: int) -> list[RankPath]:
    """The paths for the heads and layers that two holdings have in common."""
    heads = _overlap(held.heads, wanted.heads)
    layers = _overlap(held.layers, wanted.layers)
    if not heads:
        return []
    paths = []
    for index, receiver in enumerate(wanted.ranks):
        # The ranks that hold copies are dealt out evenly to the receivers, at least one to each.
        first = index * len(held.ranks) // len(wanted.ranks)
        stop = (index + 1) * len(held.ranks) // len(wanted.ranks)
        senders = held.ranks[first : max(stop, first + 1)]
        # A receiver's senders take alternate layers, so that all of them are busy while the prompt is computed.
        for turn, sender in enumerate(senders, start=component):
            own_layers = layers[turn % len(senders) :: len(senders)]
            paths.append(RankPath(sender, receiver, component, heads, own_layers))
    return paths


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
