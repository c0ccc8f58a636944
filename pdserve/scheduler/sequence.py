"""The scheduler's records."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pdserve.request import Request
from pdserve.sampling.params import SCORED_ROWS
from pdserve.state.layout import Arena, Extent
from pdserve.state.prefix import extend_keys


@dataclass(slots=True)
class Span:
    """A sequence's pages in one arena. The other fields count pages from the sequence's first token."""

    pages: list[int]
    first: int = 0
    borrowed: int = 0  # up to here they came from the cache
    published: int = 0  # up to here the cache has been told of them, or must not be

    @property
    def stop(self) -> int:
        return self.first + len(self.pages)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """One choice of a request. Until the first token, the first stands for all of them."""

    request: Request
    seed: int
    arrived: float
    tokens: list[int]
    choice: int = 0
    hands_over: bool = False  # leaves this worker at its first token
    spans: dict[Arena, Span] = field(default_factory=dict)  # none while it waits
    keys: list[bytes] = field(default_factory=list)  # of its full pages, for the prefix cache
    computed: int = 0  # tokens whose state is in its pages
    launched: int = 0  # the same, once the steps in flight are complete
    known: int = 0  # the most that `computed` has ever been; work below it is work redone
    branch: int = 0  # where it parts from cached tokens whose recurrent state had no snapshot
    spare_snapshot: bytes | None = None  # the key of one that its next makes needless
    cached: int = 0
    preemptions: int = 0
    admitted: float | None = None
    drawn: float | None = None  # when it last got a token here
    held: bool = False  # no step takes it, since its state is crossing to another worker
    steps: int = 0  # in flight, and so using its pages
    ended: bool = False
    unscored: range = range(0)  # positions whose logits no step has yet been asked for, to score the prompt
    scores: bytearray = field(default_factory=bytearray)
    mask: bytes | None = b""  # what its grammar allows next. While that is None, no step takes it.

    @classmethod
    def of(cls, request: Request, now: float) -> "Sequence":
        tokens = [*request.prompt, *request.resumed][: request.length]
        known = len(tokens) - 1 if request.resumed else 0
        unscored = range(0) if request.blank else request.params.scored_rows(len(request.prompt))
        return cls(request, request.seed, now, tokens, request.choice, known=known, unscored=unscored)

    def extend_keys(self, page_size: int, pages: int) -> None:
        extend_keys(self.keys, self.tokens, page_size, pages, self.request.salt)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def is_fresh(self) -> bool:
        """It has got no token on this worker."""
        return self.generated <= len(self.request.resumed)

    @property
    def remaining(self) -> int:
        return 0 if self.hands_over else self.request.params.max_new_tokens - self.generated

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


class Snapshot(NamedTuple):
    """Keep a copy of the recurrent state after this many tokens."""

    tokens: int
    page: int


class Entry(NamedTuple):
    """Compute a sequence's tokens from `start` to `stop`."""

    sequence: Sequence
    start: int
    stop: int
    choices: range  # those that draw a token afterwards
    snapshot: Snapshot | None


@dataclass(slots=True)
class Step:
    entries: list[Entry] = field(default_factory=list)
    zeros: list[tuple[Arena, int]] = field(default_factory=list)  # pages to be cleared first
    copies: list[tuple[Arena, int, int]] = field(default_factory=list)  # and pages to be copied, from and to
    carried: dict[Sequence, int] = field(default_factory=dict)  # those whose token is this draw of the step before
    scored: dict[Sequence, range] = field(default_factory=dict)  # the positions whose logits score its prompt

    @property
    def tokens(self) -> int:
        return sum(entry.stop - entry.start for entry in self.entries)

    @property
    def spare_rows(self) -> int:
        return SCORED_ROWS - sum(map(len, self.scored.values()))

    @property
    def sources(self) -> list[Extent]:
        return [Extent(arena, 0, 1, [source]) for arena, source, _ in self.copies]
