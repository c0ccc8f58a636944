"""Which worker gets a request. Pure."""

from collections.abc import Sequence
from typing import NamedTuple


class Candidate(NamedTuple):
    failures: int  # attempts of this request that it was part of
    in_flight: int
    last_turn: int


def least_loaded(candidates: Sequence[Candidate]) -> int:
    """The index of the least busy worker that has failed this request least. Equals take turns."""
    return min(range(len(candidates)), key=candidates.__getitem__)
