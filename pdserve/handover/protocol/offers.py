"""Decides how far ahead of its steps a sender offers prompts to its receivers."""

from collections import Counter, defaultdict

from pdserve.handover.protocol.actions import Session
from pdserve.ipc.request import EngineRequest
from pdserve.scheduler import Scheduler
from pdserve.scheduler.fair_queue import NUM_FAIR_SHARES
from pdserve.scheduler.scheduler import LONG_PROMPT_CHUNKS
from pdserve.state.layout import CacheGroup

MAX_UNANSWERED_OFFERS = 16  # offers of one batch to one receiver


class OfferBacklog:
    """The prompts that a sender has offered and not yet sent.

    It is to hold a chunk of tokens beyond the steps in flight. A batch of prompts may fill it alone, but keeps another
    body out no more than a small prompt would: its offers may stay unanswered for long, if it has filled its receiver.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._memory, self._chunk = scheduler.cache_manager, scheduler.chunk_size
        self._lookahead = (scheduler.max_steps_in_flight + 1) * scheduler.chunk_size
        self._least = (
            scheduler.chunk_size // scheduler.max_running
        )  # a step is full of tiny prompts before its chunk is
        # Tokens by the batch and priority of their request. All requests that came alone are one entry.
        self._granted: Counter[tuple[int, int] | None] = Counter()
        self._unanswered: defaultdict[Session, Counter[tuple[int, int] | None]] = defaultdict(Counter)
        self._passable = 0  # of the granted tokens that came alone, those that a short prompt does not wait for
        self._offers: defaultdict[tuple[Session, int], list[Counter[CacheGroup]]] = defaultdict(list)  # pages, by batch
        self._pages: defaultdict[str, Counter[CacheGroup]] = defaultdict(Counter)  # for any replica of a receiver
        self._largest: defaultdict[str, Counter[CacheGroup]] = defaultdict(Counter)  # of one prompt among those

    def add_offer(self, session: Session, request: EngineRequest, pages: Counter[CacheGroup]) -> None:
        self._unanswered[session][_batch_of(request)] += max(self._least, request.num_prefill_tokens)
        if request.first_in_group is not None:
            self._offers[session, request.first_in_group].append(pages)
        self.add_pages(session, pages)

    def add_prompt(self, request: EngineRequest, pending_tokens: int) -> None:
        """One that has been granted, and has tokens left to compute."""
        self._granted[_batch_of(request)] += max(self._least, pending_tokens)
        if request.first_in_group is None and pending_tokens > LONG_PROMPT_CHUNKS * self._chunk:
            self._passable = max(self._passable, pending_tokens - self._chunk)

    def add_pages(self, session: Session, pages: Counter[CacheGroup]) -> None:
        """Those that are held for this receiver, or are about to be."""
        total = self._pages[session.incarnation]
        self._largest[session.incarnation] |= pages
        for arena, count in pages.items():
            total[arena] += count

    def has_any_of(self, session: Session, request: EngineRequest) -> bool:
        """Whether other prompts of its batch are in the backlog."""
        batch = _batch_of(request)
        return batch is not None and (batch in self._granted or batch in self._unanswered[session])

    def needs_more(self, session: Session, request: EngineRequest, pages: Counter[CacheGroup]) -> bool:
        """Whether it is time to offer this request."""
        if request.first_in_group is not None and self._has_enough_offers(
            self._offers[session, request.first_in_group], pages
        ):
            return False
        ahead = -self._passable if request.num_prefill_tokens <= LONG_PROMPT_CHUNKS * self._chunk else 0
        for batch, tokens in (self._granted + self._unanswered[session]).items():
            gives_way = batch is not None and batch[0] != request.first_in_group and batch[1] <= request.priority
            ahead += min(tokens, max(1, self._lookahead // NUM_FAIR_SHARES)) if gives_way else tokens
        return ahead < self._lookahead

    def has_pages(self, session: Session, pages: Counter[CacheGroup]) -> bool:
        """One receiver is offered at most half of the pool, or else one large prompt and a little beside it."""
        held = self._pages[session.incarnation]
        if not held or not self._memory.exceeds_half_of_pool(held + pages):
            return True
        return self._memory.is_small_share(held + pages - self._largest[session.incarnation])

    def _has_enough_offers(self, offers: list[Counter[CacheGroup]], pages: Counter[CacheGroup]) -> bool:
        if len(offers) >= MAX_UNANSWERED_OFFERS:
            return True
        return bool(offers) and any(
            NUM_FAIR_SHARES * (count + sum(offer[arena] for offer in offers)) > self._memory.ledger[arena].capacity
            for arena, count in pages.items()
        )


def _batch_of(request: EngineRequest) -> tuple[int, int] | None:
    return None if request.first_in_group is None else (request.first_in_group, request.priority)
