"""Decides how far ahead of its steps a sender offers prompts to its receivers."""

from collections import Counter, defaultdict

from pdserve.handover.actions import Session
from pdserve.request import Request
from pdserve.scheduler import Scheduler
from pdserve.scheduler.queue import SHARES
from pdserve.scheduler.scheduler import LONG_PROMPT_CHUNKS
from pdserve.state.layout import Arena

MOST_UNANSWERED = 16  # offers of one batch to one receiver


class Backlog:
    """The prompts that a sender has offered and not yet sent.

    It is to hold a chunk of tokens beyond the steps in flight. A batch of prompts may fill it alone, but keeps another
    body out no more than a small prompt would: its offers may stay unanswered for long, if it has filled its receiver.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._memory, self._chunk = scheduler.memory, scheduler.chunk
        self._lookahead = (scheduler.depth + 1) * scheduler.chunk
        self._least = scheduler.chunk // scheduler.max_running  # a step is full of tiny prompts before its chunk is
        # Tokens by the batch and priority of their request. All requests that came alone are one entry.
        self._granted: Counter[tuple[int, int] | None] = Counter()
        self._unanswered: defaultdict[Session, Counter[tuple[int, int] | None]] = defaultdict(Counter)
        self._passable = 0  # of the granted tokens that came alone, those that a short prompt does not wait for
        self._offers: defaultdict[tuple[Session, int], list[Counter[Arena]]] = defaultdict(list)  # pages, by batch
        self._pages: defaultdict[str, Counter[Arena]] = defaultdict(Counter)  # for any replica of a receiver
        self._largest: defaultdict[str, Counter[Arena]] = defaultdict(Counter)  # of one prompt among those

    def add_offer(self, session: Session, request: Request, pages: Counter[Arena]) -> None:
        self._unanswered[session][_batch_of(request)] += max(self._least, request.length)
        if request.batch is not None:
            self._offers[session, request.batch].append(pages)
        self.add_pages(session, pages)

    def add_prompt(self, request: Request, pending_tokens: int) -> None:
        """One that has been granted, and has tokens left to compute."""
        self._granted[_batch_of(request)] += max(self._least, pending_tokens)
        if request.batch is None and pending_tokens > LONG_PROMPT_CHUNKS * self._chunk:
            self._passable = max(self._passable, pending_tokens - self._chunk)

    def add_pages(self, session: Session, pages: Counter[Arena]) -> None:
        """Those that are held for this receiver, or are about to be."""
        total = self._pages[session.incarnation]
        self._largest[session.incarnation] |= pages
        for arena, count in pages.items():
            total[arena] += count

    def has_any_of(self, session: Session, request: Request) -> bool:
        """Whether other prompts of its batch are in the backlog."""
        batch = _batch_of(request)
        return batch is not None and (batch in self._granted or batch in self._unanswered[session])

    def needs_more(self, session: Session, request: Request, pages: Counter[Arena]) -> bool:
        """Whether it is time to offer this request."""
        if request.batch is not None and self._has_enough_offers(self._offers[session, request.batch], pages):
            return False
        ahead = -self._passable if request.length <= LONG_PROMPT_CHUNKS * self._chunk else 0
        for batch, tokens in (self._granted + self._unanswered[session]).items():
            gives_way = batch is not None and batch[0] != request.batch and batch[1] <= request.priority
            ahead += min(tokens, max(1, self._lookahead // SHARES)) if gives_way else tokens
        return ahead < self._lookahead

    def has_pages(self, session: Session, pages: Counter[Arena]) -> bool:
        """One receiver is offered at most half of the pool, or else one large prompt and a little beside it."""
        held = self._pages[session.incarnation]
        if not held or not self._memory.over_half(held + pages):
            return True
        return self._memory.is_little(held + pages - self._largest[session.incarnation])

    def _has_enough_offers(self, offers: list[Counter[Arena]], pages: Counter[Arena]) -> bool:
        if len(offers) >= MOST_UNANSWERED:
            return True
        return bool(offers) and any(
            SHARES * (count + sum(offer[arena] for offer in offers)) > self._memory.ledger[arena].capacity
            for arena, count in pages.items()
        )


def _batch_of(request: Request) -> tuple[int, int] | None:
    return None if request.batch is None else (request.batch, request.priority)
