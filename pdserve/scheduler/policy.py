"""The scheduling policy: which waiting sequence is admitted next, and which running one gives way.

The order is by priority and then by arrival. Beyond that, no request group may keep others out: one that is alone may
use the whole batch and pool, but while others wait it is sure only of its fair share.
"""

from collections.abc import Iterable, Iterator
from itertools import islice, takewhile

from pdserve.sampling.params import MAX_PROMPT_LOGPROB_ROWS
from pdserve.scheduler.cache_manager import CacheManager
from pdserve.scheduler.fair_queue import NUM_FAIR_SHARES, FairQueue
from pdserve.scheduler.fair_shares import FairShares
from pdserve.scheduler.output import SchedulerOutput
from pdserve.scheduler.sequence import Sequence

LONG_PROMPT_CHUNKS = 2
"""A prompt with more than this many chunks left to compute is long, and lets short ones pass."""


class SchedulingPolicy:
    """Reads the scheduler's three queues, and changes nothing."""

    def __init__(
        self,
        waiting: FairQueue[Sequence],
        running: list[Sequence],
        reserved: list[Sequence],
        cache_manager: CacheManager,
        chunk_size: int,
        max_running: int,
    ) -> None:
        self._waiting = waiting
        self._running = running
        self._reserved = reserved
        self._cache_manager = cache_manager
        self._max_short_prompt_tokens = LONG_PROMPT_CHUNKS * chunk_size
        self._max_running = max_running

    def page_holders(self) -> list[Sequence]:
        """The sequences that hold pages, and with them a place in the batch."""
        return [*self._running, *self._reserved]

    def fair_shares(self) -> FairShares:
        """What each request group holds at this moment."""
        return FairShares(self.page_holders(), self._cache_manager.ledger, self._max_running)

    def is_long_prompt(self, sequence: Sequence) -> bool:
        """Whether a running sequence would fill the chunks of several more steps."""
        return len(sequence.token_ids) - sequence.num_launched_tokens > self._max_short_prompt_tokens

    # Who is admitted next.

    def next_to_admit(self, output: SchedulerOutput, long_prompt: Sequence | None) -> Sequence | None:
        """The waiting sequence that is next for this step, if any. With a `long_prompt`, one that may pass it."""
        if not self._waiting:
            return None
        candidates = (each for each in self.candidates() if not _waits_for_own_group(each, output, long_prompt))
        if long_prompt is not None:
            nearest = islice(candidates, NUM_FAIR_SHARES)  # each costs a look-up in the prefix cache
            candidates = (each for each in nearest if self._may_pass(each, long_prompt, output))
        sequence = next(candidates, None)
        if sequence is not None and _lacks_logprob_rows(sequence, output):
            return None
        return sequence

    def candidates(self) -> Iterator[Sequence]:
        """The first admissible sequence of each request group that waits, in the order of admission.

        Within a priority, the groups that `goes_last` names follow the others, and those that hold least go first.
        """
        if not self._waiting:
            return
        shares = self.fair_shares()
        deferred: list[Sequence] = []  # all of one priority

        def usage(sequence: Sequence) -> float:
            return shares.usage(sequence.request.group_id)

        for lane in self._waiting.lanes():
            if deferred and lane.priority < deferred[0].request.priority:
                yield from sorted(deferred, key=usage)
                deferred = []
            sequence = next(filter(self._is_admissible, lane.items), None)
            if sequence is None:
                continue
            if self.goes_last(sequence, shares):
                deferred.append(sequence)
            else:
                yield sequence
        yield from sorted(deferred, key=usage)

    def goes_last(self, sequence: Sequence, shares: FairShares) -> bool:
        """Whether other request groups go first: its group has its share, or holds pages and asks for over a share."""
        group_id = sequence.request.group_id
        if shares.has_share(group_id):
            return True
        if shares.usage(group_id) == 0:
            return False
        return shares.is_over_share(self._cache_manager.pages_needed(len(sequence.token_ids)))

    def waits_behind_local_work(self, offered: Sequence) -> bool:
        """Whether a sequence that a peer offers must let those that wait on this worker go first."""
        local = next(self.candidates(), None)
        if local is None:
            return False
        if local.request.priority != offered.request.priority:
            return local.request.priority > offered.request.priority
        if local.hands_over:  # its receiver already holds pages for it
            return True
        shares = self.fair_shares()
        return self.goes_last(offered, shares) or not self.goes_last(local, shares)

    def _is_admissible(self, sequence: Sequence) -> bool:
        """False for a waiting sequence that others may pass, since free pages would not help it."""
        return not sequence.awaits_grammar_mask and not sequence.paused and self._cache_manager.could_fit(sequence)

    def _may_pass(self, sequence: Sequence, long_prompt: Sequence, output: SchedulerOutput) -> bool:
        """Whether a waiting sequence may be prefilled beside a long prompt: it is short, and of no lower priority."""
        if sequence.request.priority < long_prompt.request.priority:
            return False
        if sequence.prompt_logprob_rows and long_prompt.prompt_logprob_rows:
            # The long prompt keeps half of the step's rows of logits, as it does of its tokens.
            num_rows_left = output.num_spare_logprob_rows - len(sequence.prompt_logprob_rows)
            if num_rows_left < MAX_PROMPT_LOGPROB_ROWS // 2:
                return False
        return self._cache_manager.num_uncached_tokens(sequence) <= self._max_short_prompt_tokens

    # Who gives way.

    def victim_for_pages(self) -> tuple[Sequence | None, bool]:
        """The sequence to preempt when a running one lacks a page, and whether its group is over its share.

        Of the lowest priority, that is the youngest of a group with more than its share, or else the youngest of all.
        """
        youngest_first = [sequence for sequence in reversed(self._running) if not sequence.hands_over]
        if not youngest_first:
            return None, False
        youngest = min(youngest_first, key=lambda sequence: sequence.request.priority)
        over_share = self.fair_shares().choose_victim(youngest.request.priority, set(youngest_first))
        if over_share is not None:
            return over_share, True
        return youngest, False

    def victims_for_newcomers(self, newcomers: Iterable[Sequence], *, received: bool) -> list[Sequence]:
        """The sequences to preempt, so that as many as possible of the first newcomers get their group's share.

        None is chosen for a newcomer that would still not fit.
        """
        holders = self.page_holders()
        if len({sequence.request.group_id for sequence in holders}) == len(holders):
            return []  # every group keeps its last sequence
        shares = self.fair_shares()
        below_share = takewhile(lambda newcomer: not shares.has_share(newcomer.request.group_id), newcomers)
        nearest = list(islice(below_share, NUM_FAIR_SHARES))
        if not nearest:
            return []

        # Play the admissions through on a tally of what is spare, and take victims whenever it falls below zero.
        preemptible = {each for each in self._running if not (each.hands_over or each.paused or each.finished)}
        spare_places = self._max_running - len(holders)
        spare_pages = self._cache_manager.spare_pages(holders)
        victims: list[Sequence] = []
        for newcomer in nearest:
            if shares.has_share(newcomer.request.group_id):
                break
            if received and self.waits_behind_local_work(newcomer):
                break
            cost, shared_pages = self._cache_manager.admission_cost(newcomer, received=received)
            spare_pages.subtract(cost)
            spare_places -= 1
            its_victims = []
            while spare_places < 0 or min(spare_pages.values()) < 0:
                victim = shares.choose_victim(newcomer.request.priority, preemptible)
                if victim is None:
                    return victims
                shares.remove(victim)
                spare_pages.update(self._cache_manager.pages_freed_by(victim, shared_pages))
                spare_places += 1
                its_victims.append(victim)
            shares.add(newcomer)
            victims += its_victims
        return victims


def _lacks_logprob_rows(sequence: Sequence, output: SchedulerOutput) -> bool:
    """Whether a sequence wants logprobs of its prompt, and the step has no row of logits left for them."""
    return bool(sequence.prompt_logprob_rows) and not output.num_spare_logprob_rows


def _waits_for_own_group(sequence: Sequence, output: SchedulerOutput, long_prompt: Sequence | None) -> bool:
    """Whether another prompt of its request group has taken what it needs of this step. Other groups then go first."""
    group_id = sequence.request.group_id
    if long_prompt is not None and long_prompt.request.group_id == group_id:
        return True
    if not _lacks_logprob_rows(sequence, output):
        return False
    return any(other.request.group_id == group_id for other in output.prompt_logprob_rows)
