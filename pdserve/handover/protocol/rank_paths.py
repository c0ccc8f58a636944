"""Which rank sends which heads and layers of each component to which rank, between any two layouts."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from pdserve.state.layout import StateLayout


class RankPath(NamedTuple):
    sender: int
    receiver: int
    component: int
    heads: range
    layers: range  # positions in the component's list


@lru_cache(maxsize=64)
def rank_paths(source: StateLayout, destination: StateLayout) -> dict[tuple[int, int, int], RankPath]:
    """By sender, receiver and component. Each receiver gets its share once, and senders with copies take turns."""
    found = []
    for component in range(len(source.components)):
        for (held, senders), (wanted, receivers) in product(
            _shares(source, component), _shares(destination, component)
        ):
            heads, layers = (
                range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(held, wanted, strict=True)
            )
            for index, receiver in enumerate(receivers if heads else ()):
                first, stop = (place * len(senders) // len(receivers) for place in (index, index + 1))
                team = senders[first : max(stop, first + 1)]
                # By alternate layers, so that all of them are busy while the prompt is computed.
                for turn, sender in enumerate(team, component):
                    found.append(RankPath(sender, receiver, component, heads, layers[turn % len(team) :: len(team)]))
    return {route[:3]: route for route in found if route.layers}


def linked_ranks(source: StateLayout, destination: StateLayout) -> list[tuple[int, int]]:
    """The senders and receivers that have a route between them."""
    return sorted({(sender, receiver) for sender, receiver, _ in rank_paths(source, destination)})


def _shares(layout: StateLayout, component: int) -> list[tuple[tuple[range, range], list[int]]]:
    """Each set of heads and layers, with the ranks that hold it."""
    holders: dict[tuple[range, range], list[int]] = {}
    for rank, blocks in enumerate(layout.shards):
        holders.setdefault((blocks[component].heads, blocks[component].layers), []).append(rank)
    return list(holders.items())
