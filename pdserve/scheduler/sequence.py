"""The scheduler's records."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pdserve.ipc.request import EngineRequest
from pdserve.sampling.params import MAX_PROMPT_LOGPROB_ROWS
from pdserve.state.layout import CacheGroup, Extent
from pdserve.state.prefix_cache import extend_page_hashes


@dataclass(slots=True)
class PageTable:
    """A sequence's pages in one arena. The other fields count pages from the sequence's first token."""

    pages: list[int]
    start: int = 0
    shared_stop: int = 0  # up to here they came from the cache
    published_stop: int = 0  # up to here the cache has been told of them, or must not be

    @property
    def stop(self) -> int:
        return self.start + len(self.pages)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """One choice of a request. Until the first token, the first stands for all of them."""

    request: EngineRequest
    seed: int
    arrived_at: float
    token_ids: list[int]
    choice: int = 0
    hands_over: bool = False  # leaves this worker at its first token
    page_tables: dict[CacheGroup, PageTable] = field(default_factory=dict)  # none while it waits
    page_hashes: list[bytes] = field(default_factory=list)  # of its full pages, for the prefix cache
    num_computed_tokens: int = 0  # tokens whose state is in its pages
    num_launched_tokens: int = 0  # the same, once the steps in flight are complete
    max_computed_tokens: int = 0  # the most that `computed` has ever been; work below it is work redone
    branch_point: int = 0  # where it parts from cached tokens whose recurrent state had no snapshot
    transient_snapshot_hash: bytes | None = None  # the key of one that its next makes needless
    num_cached_tokens: int = 0
    num_preemptions: int = 0
    admitted_at: float | None = None
    last_token_at: float | None = None  # when it last got a token here
    paused: bool = False  # no step takes it, since its state is crossing to another worker
    num_steps_in_flight: int = 0  # in flight, and so using its pages
    finished: bool = False
    prompt_logprob_rows: range = range(0)  # positions whose logits no step has yet been asked for, to score the prompt
    prompt_logprobs: bytearray = field(default_factory=bytearray)
    grammar_mask: bytes | None = b""  # what its grammar allows next. While that is None, no step takes it.

    @classmethod
    def from_request(cls, request: EngineRequest, now: float) -> "Sequence":
        tokens = [*request.prompt, *request.resumed_tokens][: request.num_prefill_tokens]
        known = len(tokens) - 1 if request.resumed_tokens else 0
        unscored = range(0) if request.fake_transfer else request.params.prompt_logprob_rows(len(request.prompt))
        return cls(
            request,
            request.seed,
            now,
            tokens,
            request.first_choice,
            max_computed_tokens=known,
            prompt_logprob_rows=unscored,
        )

    def extend_page_hashes(self, page_size: int, pages: int) -> None:
        extend_page_hashes(self.page_hashes, self.token_ids, page_size, pages, self.request.cache_salt)

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - len(self.request.prompt)

    @property
    def awaits_first_token(self) -> bool:
        """It has got no token on this worker."""
        return self.num_output_tokens <= len(self.request.resumed_tokens)

    @property
    def num_remaining_tokens(self) -> int:
        return 0 if self.hands_over else self.request.params.max_new_tokens - self.num_output_tokens

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens


class RecurrentSnapshot(NamedTuple):
    """Keep a copy of the recurrent state after this many tokens."""

    num_tokens: int
    page: int


class ScheduledSequence(NamedTuple):
    """Compute a sequence's tokens from `start` to `stop`."""

    sequence: Sequence
    start: int
    stop: int
    choices: range  # those that draw a token afterwards
    snapshot: RecurrentSnapshot | None


@dataclass(slots=True)
class SchedulerOutput:
    scheduled: list[ScheduledSequence] = field(default_factory=list)
    pages_to_zero: list[tuple[CacheGroup, int]] = field(default_factory=list)  # pages to be cleared first
    pages_to_copy: list[tuple[CacheGroup, int, int]] = field(
        default_factory=list
    )  # and pages to be copied, from and to
    future_tokens: dict[Sequence, int] = field(
        default_factory=dict
    )  # those whose token is this draw of the step before
    prompt_logprob_rows: dict[Sequence, range] = field(
        default_factory=dict
    )  # the positions whose logits score its prompt

    @property
    def num_tokens(self) -> int:
        return sum(entry.stop - entry.start for entry in self.scheduled)

    @property
    def num_spare_logprob_rows(self) -> int:
        return MAX_PROMPT_LOGPROB_ROWS - sum(map(len, self.prompt_logprob_rows.values()))

    @property
    def copy_sources(self) -> list[Extent]:
        return [Extent(arena, 0, 1, [source]) for arena, source, _ in self.pages_to_copy]
