"""Decides how far ahead of its steps a sender offers prompts to its receivers.

An offer makes a receiver reserve pages, so it should come late. But a grant takes a round trip, and the sender's steps
should never wait for one. So the sender keeps one chunk of tokens offered or granted beyond its steps in flight.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from pdserve.handover.protocol.actions import Session
from pdserve.ipc.request import EngineRequest
from pdserve.scheduler import Scheduler
from pdserve.scheduler.fair_queue import NUM_FAIR_SHARES
from pdserve.scheduler.policy import LONG_PROMPT_CHUNKS
from pdserve.state.layout import CacheGroup

MAX_UNANSWERED_OFFERS = 16  # of one request group to one receiver


class _RequestGroup(NamedTuple):
    """The prompts of an HTTP request that has several."""

    group_id: int
    priority: int


class OfferBacklog:
    """A tally of the prompts that a sender has offered and not yet sent. It is made anew for each round of offers.

    A request group may fill the backlog alone. But it keeps others out no more than a small prompt would, since its
    offers may stay unanswered for long once it has filled its receiver.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._cache_manager = scheduler.cache_manager
        self._chunk_size = scheduler.chunk_size
        self._max_short_prompt_tokens = LONG_PROMPT_CHUNKS * scheduler.chunk_size
        self._target_tokens = (scheduler.max_steps_in_flight + 1) * scheduler.chunk_size
        # A step is full of tiny prompts before its chunk is, so each counts as at least this many tokens.
        self._min_prompt_tokens = scheduler.chunk_size // scheduler.max_running

        # Tokens by request group. All the prompts that came alone are under None.
        self._granted_tokens: Counter[_RequestGroup | None] = Counter()
        self._unanswered_tokens: defaultdict[Session, Counter[_RequestGroup | None]] = defaultdict(Counter)
        self._passable_tokens = 0  # of a granted long prompt that came alone: a short one does not wait for these

        # The pages of each unanswered offer, by session and request group.
        self._unanswered_offers: defaultdict[tuple[Session, int], list[Counter[CacheGroup]]] = defaultdict(list)

        # Pages by the receiver's incarnation, so for all its replicas together.
        self._total_pages: defaultdict[str, Counter[CacheGroup]] = defaultdict(Counter)
        self._largest_prompt_pages: defaultdict[str, Counter[CacheGroup]] = defaultdict(Counter)

    def add_offer(self, session: Session, request: EngineRequest, num_pages: Counter[CacheGroup]) -> None:
        """Count an offer that has not been answered."""
        self._unanswered_tokens[session][_group_of(request)] += max(self._min_prompt_tokens, request.num_prefill_tokens)
        if request.first_in_group is not None:
            self._unanswered_offers[session, request.group_id].append(num_pages)
        self.add_pages(session, num_pages)

    def add_granted(self, request: EngineRequest, num_uncomputed_tokens: int) -> None:
        """Count a prompt that has been granted, and has tokens left to compute."""
        self._granted_tokens[_group_of(request)] += max(self._min_prompt_tokens, num_uncomputed_tokens)
        if request.first_in_group is None and num_uncomputed_tokens > self._max_short_prompt_tokens:
            self._passable_tokens = max(self._passable_tokens, num_uncomputed_tokens - self._chunk_size)

    def add_pages(self, session: Session, num_pages: Counter[CacheGroup]) -> None:
        """Count the pages of one prompt that the sender holds for this receiver, or is about to."""
        self._total_pages[session.incarnation].update(num_pages)
        self._largest_prompt_pages[session.incarnation] |= num_pages

    def has_others_of_group(self, session: Session, request: EngineRequest) -> bool:
        """Whether other prompts of a request's group are in the backlog."""
        group = _group_of(request)
        return group is not None and (group in self._granted_tokens or group in self._unanswered_tokens[session])

    def is_due(self, session: Session, request: EngineRequest, num_pages: Counter[CacheGroup]) -> bool:
        """Whether it is time to offer a request: too few tokens are ahead of it to keep the steps full."""
        if request.first_in_group is not None and self._group_has_enough_offers(session, request, num_pages):
            return False
        tokens_ahead = 0
        for group, num_tokens in (self._granted_tokens + self._unanswered_tokens[session]).items():
            if _gives_way(group, request):
                tokens_ahead += min(num_tokens, max(1, self._target_tokens // NUM_FAIR_SHARES))
            else:
                tokens_ahead += num_tokens
        if request.num_prefill_tokens <= self._max_short_prompt_tokens:
            tokens_ahead -= self._passable_tokens
        return tokens_ahead < self._target_tokens

    def is_within_page_cap(self, session: Session, num_pages: Counter[CacheGroup]) -> bool:
        """Whether a receiver may be offered these too: up to half of the pool, or a large prompt and a little more."""
        held = self._total_pages[session.incarnation]
        if not held or not self._cache_manager.exceeds_half_of_pool(held + num_pages):
            return True
        return self._cache_manager.is_small_share(held + num_pages - self._largest_prompt_pages[session.incarnation])

    def _group_has_enough_offers(
        self, session: Session, request: EngineRequest, num_pages: Counter[CacheGroup]
    ) -> bool:
        """Whether one more unanswered offer of a group would be too many, or take it over a share of the pool."""
        offers = self._unanswered_offers[session, request.group_id]
        if not offers:
            return False
        if len(offers) >= MAX_UNANSWERED_OFFERS:
            return True
        for cache_group, count in num_pages.items():
            total = count + sum(offer[cache_group] for offer in offers)
            if total * NUM_FAIR_SHARES > self._cache_manager.ledger[cache_group].capacity:
                return True
        return False


def _group_of(request: EngineRequest) -> _RequestGroup | None:
    """None for a prompt that came alone."""
    return None if request.first_in_group is None else _RequestGroup(request.group_id, request.priority)


def _gives_way(group: _RequestGroup | None, request: EngineRequest) -> bool:
    """Whether a group's tokens count as only a small prompt against a request: it is another, of no higher priority."""
    return group is not None and group.group_id != request.first_in_group and group.priority <= request.priority
