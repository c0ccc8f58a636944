"""The masks of one sequence for one step: that of its next token, and that of the token after each draft.

A sequence's matcher passes only the tokens that it has really got. Drafts are walked on a copy, which takes about as
long as a mask. A rollback would not do: an error ends a matcher of llguidance for good, and the lexer states that a
wrong draft builds count towards its limits. A copy also lets the sequence go on while a draft's mask is still late.
"""

import math
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from pdserve.errors import Failure
from pdserve.grammars.errors import GrammarError
from pdserve.grammars.forced_tokens import ForcedTokenFinder
from pdserve.grammars.interface import GrammarMatcher
from pdserve.scheduler.speculation.grammar_drafts import GrammarMasks, MaskRequest

SLOW_DRAFT_PAUSE = 10  # after a draft whose mask was slow, a sequence gets none for so many times as long

MaskResult = GrammarMasks | Failure
LoadResult = tuple[GrammarMatcher, bytes] | Failure  # a matcher at the grammar's start, and the first token's mask


@dataclass(slots=True)
class GrammarState:
    """How far one sequence has come through its grammar."""

    loaded: Future[LoadResult]  # shared by all the sequences of that grammar
    forced_tokens: ForcedTokenFinder
    matcher: GrammarMatcher | None = None  # its own copy, from its first output token on
    matcher_lock: threading.Lock = field(default_factory=threading.Lock)  # the job before may still be copying it
    num_accepted_tokens: int = 0  # output tokens that the matcher has passed
    last_mask_seconds: float = 0.0  # of CPU time
    no_drafts_until: float = 0.0  # on the monotonic clock


class MaskJob:
    """Answers a `MaskRequest`, on one thread: first `compute`, and then `add_draft` for as long as there is time.

    `result` is replaced whole, so another thread may take it at any time after `compute`.
    """

    def __init__(self, request: MaskRequest, state: GrammarState, slow_seconds: float) -> None:
        """A mask that takes `slow_seconds` of CPU time counts as slow."""
        self.sequence = request.sequence
        self.state = state
        self.result: MaskResult = GrammarMasks(request.known_mask)
        self._request = request
        self._slow_seconds = slow_seconds
        self._num_output_tokens = request.sequence.num_output_tokens
        self._draft_matcher: GrammarMatcher | None = None

    @property
    def needs_computing(self) -> bool:
        """Whether the sequence cannot take a step before `compute` has run."""
        return not self._request.known_mask or self._request.waits_for_drafts

    def compute(self) -> None:
        """Computes the mask for the next token, and those of any drafts that the sequence waits for."""
        state = self.state
        started_at = time.thread_time()
        mask = self._request.known_mask or self._next_token_mask()
        if isinstance(mask, Failure):
            self.result = mask
            return
        self.result = GrammarMasks(mask)
        if self._request.waits_for_drafts:
            while self._walk_one_draft():
                pass
        state.last_mask_seconds = time.thread_time() - started_at

        is_slow = state.last_mask_seconds >= self._slow_seconds or time.monotonic() < state.no_drafts_until
        if is_slow and not self._request.waits_for_drafts:
            self.result = GrammarMasks(mask, is_too_slow_for_drafts=True)

    def add_draft(self) -> bool:
        """Adds one more draft with its mask to `result`, unless there is none or that has lately been slow."""
        state = self.state
        if self._request.waits_for_drafts or time.monotonic() < state.no_drafts_until:
            return False
        state.no_drafts_until = math.inf  # the sequence may go on meanwhile, and must not take up another thread
        started_at = time.thread_time()
        is_added = self._walk_one_draft()
        seconds = time.thread_time() - started_at
        state.no_drafts_until = time.monotonic() + SLOW_DRAFT_PAUSE * seconds if seconds >= self._slow_seconds else 0.0
        return is_added

    def _next_token_mask(self) -> bytes | Failure:
        """Advances the sequence's matcher past its new tokens, and returns the mask for its next one.

        A sequence that was handed over or resumed catches up here, since its position follows from its tokens alone.
        """
        sequence = self.sequence
        state = self.state
        loaded = state.loaded.result()
        if isinstance(loaded, Failure):
            return loaded
        start_matcher, mask = loaded
        if self._num_output_tokens and not sequence.finished:
            new_token_ids = sequence.token_ids[len(sequence.request.prompt) + state.num_accepted_tokens :]
            state.forced_tokens.observe(new_token_ids, state.num_accepted_tokens)
            try:
                with state.matcher_lock:
                    if state.matcher is None:
                        state.matcher = start_matcher.copy()
                    for token in new_token_ids:
                        state.matcher.accept_token(token)
                    state.num_accepted_tokens = self._num_output_tokens
                    mask = state.matcher.next_token_mask()
            except GrammarError as error:
                return Failure(400, f"the grammar failed at token {self._num_output_tokens}: {error}")
        return self._with_min_length(mask, self._num_output_tokens)

    def _walk_one_draft(self) -> bool:
        """Adds the proposer's next draft if the grammar allows it, or else a forced one. Returns whether it did."""
        request = self._request
        masks = self.result
        if isinstance(masks, Failure) or masks.is_too_slow_for_drafts or self.sequence.finished:
            return False
        num_drafts = len(masks.draft_token_ids)
        if num_drafts >= request.max_drafts:
            return False

        position = self._num_output_tokens + num_drafts
        last_mask = masks.draft_masks[-1] if num_drafts else masks.mask
        is_proposed = not masks.num_forced_drafts and num_drafts < len(request.draft_token_ids)
        token = request.draft_token_ids[num_drafts] if is_proposed else None
        is_forced = token is None or not _allows(last_mask, token)
        if is_forced:
            may_force = masks.num_forced_drafts < request.max_forced_drafts
            token = self.state.forced_tokens.guess(last_mask, position) if may_force else None
        # No token follows a stop token, so that needs no row of its own.
        if token is None or token in self.sequence.request.params.stop_token_ids:
            return False

        try:
            mask = self._mask_after_draft(token)
        except GrammarError:  # if the model does draw this token, the sequence's own matcher meets the error
            return False
        mask = self._with_min_length(mask, position + 1)
        self.result = masks._replace(
            draft_token_ids=(*masks.draft_token_ids, token),
            draft_masks=(*masks.draft_masks, mask),
            num_forced_drafts=masks.num_forced_drafts + is_forced,
        )
        return True

    def _mask_after_draft(self, token: int) -> bytes:
        if self._draft_matcher is None:
            assert self.state.matcher is not None
            with self.state.matcher_lock:
                self._draft_matcher = self.state.matcher.copy()
        self._draft_matcher.accept_token(token)
        return self._draft_matcher.next_token_mask()

    def _with_min_length(self, mask: bytes, num_output_tokens: int) -> bytes:
        """The mask for the token after so many, without the stop tokens if `min_new_tokens` bars them there."""
        params = self.sequence.request.params
        if num_output_tokens < params.min_new_tokens:
            return _without_tokens(mask, params.stop_token_ids)
        return mask


def _allows(mask: bytes, token: int) -> bool:
    return 0 <= token < 8 * len(mask) and bool(mask[token // 8] & (1 << token % 8))


def _without_tokens(mask: bytes, token_ids: tuple[int, ...]) -> bytes:
    """The mask with these tokens forbidden, unless it allows nothing else."""
    if not any(_allows(mask, token) for token in token_ids):
        return mask
    narrowed = bytearray(mask)
    for token in token_ids:
        narrowed[token // 8] &= ~(1 << token % 8)
    allows_nothing = narrowed == bytes(len(narrowed))
    return mask if allows_nothing else bytes(narrowed)
