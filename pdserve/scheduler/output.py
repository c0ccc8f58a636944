"""The scheduler's output: what one step computes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pdserve.sampling.params import MAX_PROMPT_LOGPROB_ROWS
from pdserve.scheduler.sequence import Sequence
from pdserve.state.layout import NUM_HIDDEN_STATES, CacheGroup, Extent


class RecurrentSnapshot(NamedTuple):
    """Asks a step to save the recurrent state after `num_tokens` tokens in `page`, for the prefix cache."""

    num_tokens: int
    page: int


class ScheduledSequence(NamedTuple):
    """One sequence's part of a step: compute its tokens from position `start` up to `stop`."""

    sequence: Sequence
    start: int
    stop: int
    choices: range  # the choices that sample a token afterwards; none in the middle of a prompt
    snapshot: RecurrentSnapshot | None
    draft_token_ids: tuple[int, ...] = ()  # its last tokens, if it verifies drafts. A token is sampled after each.
    draft_state_pages: tuple[int, ...] = ()  # in a recurrent model, a page for the state after each of those

    @property
    def num_samples(self) -> int:
        return len(self.choices) + len(self.draft_token_ids)

    @property
    def is_decode(self) -> bool:
        """Whether it computes one token and any drafts, and samples for one choice."""
        return len(self.choices) == 1 and self.stop - self.start == self.num_samples


class DraftingSequence(NamedTuple):
    """The drafter's part of a step for one sequence: compute positions `start` to `stop`, and then draw drafts."""

    sequence: Sequence
    start: int
    stop: int
    num_drafts: int = 0
    min_confidence: float = 0.0  # it may stop early, once the product of its drafts' probabilities is less

    @property
    def is_catching_up(self) -> bool:
        """Whether it computes more than the tokens of one verification."""
        return self.stop - self.start > NUM_HIDDEN_STATES


@dataclass(slots=True)
class SchedulerOutput:
    """The batch of one step, and what must be done to pages before its forward pass."""

    scheduled: list[ScheduledSequence] = field(default_factory=list)
    pages_to_zero: list[tuple[CacheGroup, int]] = field(default_factory=list)
    pages_to_copy: list[tuple[CacheGroup, int, int]] = field(default_factory=list)  # from one page to another

    future_tokens: dict[Sequence, int] = field(default_factory=dict)
    """The sequences whose input token the step before is still sampling, and its index among that step's samples."""

    future_drafts: dict[Sequence, int] = field(default_factory=dict)
    """The sequences whose drafts the step before is still drawing, and their index in that step's `drafting`."""

    prompt_logprob_rows: dict[Sequence, range] = field(default_factory=dict)
    """The positions of each sequence whose logits give logprobs of its prompt."""

    drafting: list[DraftingSequence] = field(default_factory=list)
    """What the drafter does after the forward pass. It draws drafts only in a step that has nothing `scheduled`."""

    scheduled_at: float = 0.0

    @property
    def num_tokens(self) -> int:
        """The tokens in the forward pass."""
        return sum(entry.stop - entry.start for entry in self.scheduled)

    @property
    def num_drafts(self) -> int:
        """Those of them that are drafts."""
        return sum(len(entry.draft_token_ids) for entry in self.scheduled)

    @property
    def num_spare_logprob_rows(self) -> int:
        """How many more prompt tokens this step may compute logprobs for."""
        return MAX_PROMPT_LOGPROB_ROWS - sum(map(len, self.prompt_logprob_rows.values()))

    @property
    def copy_sources(self) -> list[Extent]:
        """The pages that it copies from. They are held until the step is complete."""
        return [Extent(cache_group, 0, 1, [source]) for cache_group, source, _ in self.pages_to_copy]
