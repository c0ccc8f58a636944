"""Which worker gets a request. Pure."""

import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal, NamedTuple

Role = Literal["prefill", "decode"]

LEAD_BYTES = 32 << 10  # of a prompt, which are all that a policy sees
BLOCK_BYTES = 128
MOST_BLOCKS = 1 << 16


class Candidate(NamedTuple):
    in_flight: int
    last_turn: int
    id: str


Policy = Callable[[Sequence[Candidate], bytes, Random], Candidate]
"""Chooses from the workers of one role, given the start of the prompt as the body spells it."""


def least_loaded(candidates: Sequence[Candidate], lead: bytes, chance: Random) -> Candidate:
    """Equals take turns."""
    return min(candidates, key=lambda candidate: (candidate.in_flight, candidate.last_turn))


def round_robin(candidates: Sequence[Candidate], lead: bytes, chance: Random) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.last_turn)


def at_random(candidates: Sequence[Candidate], lead: bytes, chance: Random) -> Candidate:
    return chance.choice(candidates)


def power_of_two(candidates: Sequence[Candidate], lead: bytes, chance: Random) -> Candidate:
    return least_loaded(chance.sample(candidates, min(2, len(candidates))), lead, chance)


@dataclass
class CacheAware:
    """The worker that last had the longest start of this prompt, unless it is far busier than another."""

    cache_threshold: float = 0.3  # the share of the lead that must match
    balance_abs_threshold: float = 8  # far busier is more than this many requests more...
    balance_rel_threshold: float = 1.5  # ...and more than this many times as many
    holders: OrderedDict[int, str] = field(default_factory=OrderedDict)  # by the hash of a prefix, oldest first

    def __call__(self, candidates: Sequence[Candidate], lead: bytes, chance: Random) -> Candidate:
        running, starts = 0, range(0, len(lead), BLOCK_BYTES)
        prefixes = [running := zlib.crc32(lead[start : start + BLOCK_BYTES], running) for start in starts]
        known = {candidate.id: candidate for candidate in candidates}
        matches = [known[holder] for prefix in prefixes if (holder := self.holders.get(prefix)) in known]
        chosen = idlest = least_loaded(candidates, lead, chance)
        most = max(idlest.in_flight + self.balance_abs_threshold, idlest.in_flight * self.balance_rel_threshold)
        if matches and len(matches) >= self.cache_threshold * len(prefixes) and matches[-1].in_flight <= most:
            chosen = matches[-1]
        for prefix in reversed(prefixes):  # so that a prompt is forgotten from its end
            self.holders[prefix] = chosen.id
            self.holders.move_to_end(prefix)
        while len(self.holders) > MOST_BLOCKS:
            self.holders.popitem(last=False)
        return chosen


STATELESS: dict[str, Policy] = {
    "least_loaded": least_loaded,
    "round_robin": round_robin,
    "random": at_random,
    "power_of_two": power_of_two,
}
