"""What the scheduler knows of one sequence: its tokens, its progress, and its pages of the KV cache."""

from dataclasses import dataclass, field
from typing import Self

from pdserve.ipc.request import EngineRequest
from pdserve.state.layout import CacheGroup
from pdserve.state.prefix_cache import extend_page_hashes

INITIAL_FORCED_ACCEPTANCE = 0.95


@dataclass(slots=True)
class PageTable:
    """A sequence's pages in one cache group.

    The other fields are page indexes, counted from the sequence's first token: `pages[i]` holds page `start + i`.

    A sequence gets new tables at each admission. After that, pages are only appended, or dropped from the front. Any
    other change takes a new table. The engine relies on that, to send the ranks only what has changed.
    """

    pages: list[int]
    start: int = 0  # above 0 once a sliding window has left pages behind
    shared_stop: int = 0  # the pages before this one came from the prefix cache
    published_stop: int = 0  # the pages before this one have been offered to the prefix cache, or must never be

    @property
    def stop(self) -> int:
        """The index of the first page that it does not have yet."""
        return self.start + len(self.pages)

    @property
    def num_private_pages(self) -> int:
        """The pages that were allocated for this sequence, as opposed to found in the prefix cache."""
        return self.stop - max(self.start, self.shared_stop)


@dataclass(slots=True)
class DraftState:
    """What a drafter has computed of a sequence, and the pages that hold it."""

    page_tables: dict[CacheGroup, PageTable]  # in the drafter's cache groups
    num_tokens: int  # the positions that are computed from the sequence's own tokens, once the steps in flight end
    unverified: list[int] = field(default_factory=list)  # the drafts that a smaller model has computed after those
    is_lost: bool = False  # a head has found no page, and missed hidden states. It computes nothing more.

    def keep_accepted(self, token_ids: list[int]) -> None:
        """Count the drafts that have become the sequence's tokens as computed, short of its newest token."""
        for draft, token_id in zip(self.unverified, token_ids[self.num_tokens : -1], strict=False):
            if draft != token_id:
                break
            self.num_tokens += 1
        self.unverified = []


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """One choice of a request. Until the first token is sampled, the first choice stands for all of them.

    Prefill and decode are the same work: each step brings `num_computed_tokens` closer to `len(token_ids)`, and the
    step that reaches it samples one more token.
    """

    request: EngineRequest
    seed: int
    arrived_at: float
    token_ids: list[int]  # the prompt, and then the output so far
    choice: int = 0
    hands_over: bool = False  # it leaves this worker at its first token

    # The KV cache.
    page_tables: dict[CacheGroup, PageTable] = field(default_factory=dict)  # empty while it waits
    page_hashes: list[bytes] = field(default_factory=list)  # of its full pages: their keys in the prefix cache
    num_computed_tokens: int = 0  # tokens whose state is in its pages
    num_launched_tokens: int = 0  # the same, once the steps in flight are complete
    max_computed_tokens: int = 0  # the most that it has ever had computed; work below this is recomputation
    branch_point: int = 0  # where it parts from the prefix that full attention has cached
    transient_snapshot_hash: bytes | None = None  # of the snapshot that its next snapshot replaces

    # Statistics.
    num_cached_tokens: int = 0  # found in the prefix cache when it was first admitted
    num_preemptions: int = 0
    admitted_at: float | None = None
    last_token_at: float | None = None  # when it last got a token on this worker

    # Whether a step may take it.
    paused: bool = False  # its state is migrating to another worker
    num_steps_in_flight: int = 0  # its pages cannot be freed while there are any
    is_drafting: bool = False  # such a step is drawing its drafts, and its next step must wait to see them
    finished: bool = False
    awaits_grammar_mask: bool = False  # the mask for its next token is being computed
    grammar_mask: bytes = b""  # the tokens that its grammar allows next; empty without a grammar

    # Speculative decoding.
    draft_token_ids: list[int] = field(default_factory=list)  # guesses at the tokens after `token_ids`
    draft_state: DraftState | None = None
    uses_drafter: bool = True  # not if its state is fake, or goes to a worker that takes no draft state

    # Drafts under a grammar, which `speculation/grammar_drafts.py` describes.
    draft_masks: list[bytes] = field(default_factory=list)  # what its grammar allows after each draft
    num_forced_drafts: int = 0  # the last drafts, which come from its grammar
    has_cut_drafts: bool = False  # the proposer had more than those before them
    forced_acceptance: float = INITIAL_FORCED_ACCEPTANCE  # the share of its latest forced drafts that were right
    grammar_is_too_slow_for_drafts: bool = False

    # Logprobs of the prompt.
    prompt_logprob_rows: range = range(0)  # the positions whose logits no step has been asked for yet
    prompt_logprobs: bytearray = field(default_factory=bytearray)  # packed, as far as they are known

    @classmethod
    def from_request(cls, request: EngineRequest, now: float) -> Self:
        """The sequence of a request's first choice. A resumed request goes on from the tokens sampled elsewhere."""
        token_ids = [*request.prompt, *request.resumed_tokens][: request.num_prefill_tokens]
        sequence = cls(request, request.seed, now, token_ids, request.first_choice)
        if request.resumed_tokens:
            sequence.max_computed_tokens = len(token_ids) - 1
        sequence.uses_drafter = not request.fake_transfer
        if not request.fake_transfer:
            sequence.prompt_logprob_rows = request.params.prompt_logprob_rows(len(request.prompt))
        return sequence

    def fork(self, choice: int) -> "Sequence":
        """A further choice with the same tokens. It has no pages until it is admitted."""
        return Sequence(
            self.request,
            self.seed,
            self.arrived_at,
            list(self.token_ids),
            choice,
            page_hashes=list(self.page_hashes),
            max_computed_tokens=len(self.token_ids),
            uses_drafter=self.uses_drafter,
        )

    def extend_page_hashes(self, page_size: int, num_pages: int) -> None:
        """Make sure that `page_hashes` covers its first `num_pages` pages."""
        if len(self.page_hashes) < num_pages:
            extend_page_hashes(self.page_hashes, self.token_ids, page_size, num_pages, self.request.cache_salt)

    @property
    def num_output_tokens(self) -> int:
        """The tokens after the prompt, whichever worker sampled them."""
        return len(self.token_ids) - len(self.request.prompt)

    @property
    def awaits_first_token(self) -> bool:
        """Whether it has yet to get a token on this worker."""
        return self.num_output_tokens <= len(self.request.resumed_tokens)

    @property
    def num_remaining_tokens(self) -> int:
        """The most tokens that this worker may still append to it."""
        return 0 if self.hands_over else self.request.params.max_new_tokens - self.num_output_tokens

    @property
    def num_uncomputed_tokens(self) -> int:
        """The tokens whose state is not in its pages yet, those in flight included."""
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def is_decoding(self) -> bool:
        """Whether only its newest token is left to compute."""
        return len(self.token_ids) - self.num_computed_tokens == 1
