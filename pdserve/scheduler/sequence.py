"""The scheduler's records."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pdserve.request import Request


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice of a request. Until the first token, choice 0 stands for all of them."""

    request: Request
    seed: int
    arrived: float
    tokens: list[int]
    choice: int = 0
    hands_over: bool = False  # leaves this worker at its first token
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its full pages, for the prefix cache
    published: int = 0  # pages that the cache has been told of
    computed: int = 0  # tokens whose state is in `pages`
    known: int = 0  # the most that `computed` has ever been; work below it is work redone
    cached: int = 0
    admitted: float | None = None
    stepping: bool = False  # a launched step is using its pages
    ended: bool = False

    @classmethod
    def of(cls, request: Request, now: float) -> "Sequence":
        return cls(request, request.seed, now, list(request.prompt))

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        return 0 if self.hands_over else self.request.params.max_new_tokens - self.generated

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


class Entry(NamedTuple):
    """Compute a sequence's tokens from `start` to `stop`."""

    sequence: Sequence
    start: int
    stop: int
    choices: range  # those that draw a token afterwards


@dataclass(slots=True)
class Step:
    entries: list[Entry] = field(default_factory=list)
    blank_pages: list[int] = field(default_factory=list)  # to be zeroed first
