"""Continuous batching: admission, chunked prefill, the prefix cache and preemption."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice, takewhile

from pdserve.config import WorkerConfig
from pdserve.ipc.request import FinishReason, PrefillStats, TokenOutput
from pdserve.sampling.params import MAX_PROMPT_LOGPROB_ROWS, SampledToken
from pdserve.scheduler.cache_manager import CacheManager
from pdserve.scheduler.fair_queue import NUM_FAIR_SHARES, FairQueue
from pdserve.scheduler.fair_shares import FairShares
from pdserve.scheduler.sequence import ScheduledSequence, SchedulerOutput, Sequence
from pdserve.state.layout import CacheGroup, Extent, StateLayout, pages_for

DEFAULT_HEADROOM_TOKENS = WorkerConfig.num_reserved_decode_tokens
LONG_PROMPT_CHUNKS = 2  # with more than these left to compute, a prompt lets short ones pass


class Scheduler:
    def __init__(
        self,
        layout: StateLayout,
        chunk: int,
        max_running: int,
        *,
        overlap: bool = False,
        headroom: int = DEFAULT_HEADROOM_TOKENS,
    ) -> None:
        """With `overlap`, a step is scheduled while the one before it runs, and takes its tokens on the device."""
        self.chunk_size, self.max_running, self._stages, self._overlap = chunk, max_running, len(layout.stages), overlap
        self.max_steps_in_flight = self._stages + overlap  # steps in flight, so that every pipeline stage has one
        self._drawing: dict[Sequence, int] = {}  # those that go on from a draw of the last step, and which it is
        self.cache_manager = CacheManager(layout, chunk * self.max_steps_in_flight, headroom)
        self.ledger, self._size = self.cache_manager.ledger, layout.page_size
        self.waiting: FairQueue[Sequence] = FairQueue()  # within a priority, those that have run before come first
        self.running: list[Sequence] = []  # oldest first
        self.reserved: list[Sequence] = []  # hold pages for state that a peer is sending; never preempted
        self.awaiting_mask: list[
            Sequence
        ] = []  # have come to need a mask. Whoever computes those takes them from here.
        self.counts: Counter[str] = Counter()
        self._live: dict[int, list[Sequence]] = {}  # by request
        self._yielding: list[Sequence] = []  # running, but to be preempted once no step in flight has any of them

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence, sequence.request)
        self._live[sequence.request.id] = [sequence]
        self._await_mask(sequence)

    def num_uncached_tokens(self, sequence: Sequence) -> int:
        """The tokens that this worker would have to compute."""
        return (
            len(sequence.token_ids) - next(self.cache_manager.prefix_matcher.matches_for_compute(sequence)).num_tokens
        )

    def reserve(self, sequence: Sequence) -> list[Extent] | None:
        """Give a sequence pages for its prompt without computing it. Work that is here goes first, unless outranked."""
        others = self._placed()
        if len(others) >= self.max_running or self._waits_behind_local_work(sequence):
            return None
        if (wanted := self.cache_manager.allocate_for_receive(sequence, others)) is not None:
            self.reserved.append(sequence)
            self._live[sequence.request.id] = [sequence]
            self.counts["cached_tokens"] += sequence.num_computed_tokens
        return wanted

    def fair_shares(self) -> FairShares:
        return FairShares(self._placed(), self.ledger, self.max_running)

    def goes_last(self, sequence: Sequence, shares: FairShares) -> bool:
        """Whether other bodies go first: its body has its share, or holds pages and now asks for more than a share."""
        body = sequence.request.group_id
        if shares.has_share(body):
            return True
        return shares.usage(body) > 0 and shares.is_over_share(self.cache_manager.pages_needed(len(sequence.token_ids)))

    def preempt_for(self, newcomers: Iterable[Sequence], *, received: bool = False) -> bool:
        """Preempts sequences of bodies that hold more than their share, for newcomers whose bodies hold less.

        The newcomers come in the order in which they would be admitted, or `received`. Returns whether there is
        more room now. Sequences that are in a step give theirs up only at a later call.
        """
        if not self._yielding:
            self._yielding = self._choose_victims(newcomers, received)
        return self._preempt_yielding()

    def start_received(self, sequence: Sequence) -> None:
        """A reserved sequence's state has arrived whole."""
        self.reserved.remove(sequence)
        self.running.append(sequence)
        self.cache_manager.advance(sequence, len(sequence.token_ids))
        sequence.prompt_logprob_rows = range(0)
        if sequence.request.migration is not None:
            sequence.token_ids.append(sequence.request.resumed_tokens[-1])
            self._await_mask(sequence)

    def finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        if siblings := [other for other in self._live.pop(sequence.request.id, ()) if other is not sequence]:
            self._live[sequence.request.id] = siblings
        if sequence.num_steps_in_flight:
            return  # `complete` ends it, once the steps have let go of its pages
        self.waiting.discard(sequence)
        for place in (self.running, self.reserved) if sequence.page_tables else ():
            if sequence in place:
                place.remove(sequence)
                break
        self.cache_manager.free(sequence)

    def sequences_of(self, request: int) -> list[Sequence]:
        return list(self._live.get(request, ()))

    def could_fit(self, sequence: Sequence) -> bool:
        """False while quarantined pages make waiting pointless. Others then pass it."""
        return self.cache_manager.fits(
            len(sequence.token_ids), {arena: s.num_quarantined for arena, s in self.ledger.items()}
        )

    def schedule(self, now: float) -> SchedulerOutput | None:
        """Decoding sequences, and up to a chunk of prompt tokens. Complete steps in order, at most `depth` behind."""
        if any(sequence.request.grammar and sequence.num_remaining_tokens > 1 for sequence in self._drawing):
            return None  # its next mask depends on that draw. Going ahead without it would halve its pace.
        self._preempt_yielding()
        step, budget, seats = SchedulerOutput(), self.chunk_size, self.max_running
        long_prompt: Sequence | None = None
        kept = 0  # of the budget, for the long prompt
        if self._stages > 1:
            seats = pages_for(sum(sequence.num_uncomputed_tokens == 1 for sequence in self.running), self._stages)
        for sequence in list(self.running):
            decoding = sequence.num_uncomputed_tokens == 1
            if (
                not sequence.page_tables
                or sequence.finished
                or sequence.paused
                or sequence.grammar_mask is None
                or (decoding and not seats)
                or sequence in self._yielding
            ):
                continue
            if long_prompt is None and self._is_long_prompt(sequence):
                long_prompt, kept = sequence, budget - budget // 2
                continue
            if (stop := self._stop(sequence, budget - kept, step)) > sequence.num_launched_tokens and self._grow(
                sequence, stop
            ):
                budget, seats = budget - self._enter(step, sequence, stop), seats - decoding
        if long_prompt is not None:
            # It would fill the chunks of many steps, so short prompts of other bodies may have half of each.
            budget -= self._admit(step, budget - kept, now, passing=long_prompt)
            stop = self._stop(long_prompt, budget, step)
            if long_prompt.page_tables and stop > long_prompt.num_launched_tokens and self._grow(long_prompt, stop):
                budget -= self._enter(step, long_prompt, stop)
        self._admit(step, budget, now)
        # Last, so that a snapshot takes no slot from a sequence.
        for index, entry in enumerate(step.scheduled if CacheGroup.RECURRENT in self.ledger else ()):
            step.scheduled[index] = entry._replace(snapshot=self.cache_manager.allocate_snapshot(*entry[:3]))
        if self._overlap and step.scheduled:
            firsts = accumulate((len(entry.choices) for entry in step.scheduled), initial=0)
            self._drawing = {
                e.sequence: at for e, at in zip(step.scheduled, firsts, strict=False) if len(e.choices) == 1
            }
        return step if step.scheduled else None

    def complete_step(self, step: SchedulerOutput) -> None:
        """The step's state is in the pool. Its tokens follow through `accept`."""
        self.ledger.release(step.copy_sources)
        for entry in step.scheduled:
            sequence, start, stop, _, _ = entry
            sequence.num_steps_in_flight -= 1
            if not sequence.request.fake_transfer:
                redone = max(start, min(stop, sequence.max_computed_tokens))
                self.counts["recomputed_tokens"] += redone - start
                self.counts["prefill_tokens"] += max(0, min(stop, len(sequence.request.prompt)) - redone)
            if not sequence.num_steps_in_flight:
                self._drawing.pop(sequence, None)
            self.cache_manager.complete(entry)
            if sequence.finished:
                self.finish(sequence)

    def append_tokens(
        self, sequence: Sequence, tokens: list[SampledToken], receipt: PrefillStats | None = None
    ) -> list[TokenOutput]:
        """The one path of every token, whichever worker drew it. A prompt gets one for each choice."""
        request, length = sequence.request, len(sequence.token_ids)
        forks = [
            Sequence(
                request,
                sequence.seed,
                sequence.arrived_at,
                list(sequence.token_ids),
                choice,
                max_computed_tokens=length,
            )
            for choice in range(1, len(tokens))
        ]
        for fork in forks:
            fork.page_hashes = list(sequence.page_hashes)
        if forks and not request.fake_transfer:
            # All choices start from the cache: they share the full pages, and copy what they will write to.
            self.cache_manager.prefix_matcher.cache_whole_prompt(sequence)
            self._requeue(sequence)
        for fork in reversed(forks):
            self._put_back(fork)
        self._live[request.id] += forks
        outputs: list[TokenOutput] = []
        for member, token in zip([sequence, *forks], tokens, strict=True):
            member.token_ids.append(token.id)
            stopped = token.id in request.params.stop_token_ids
            finish: FinishReason | None = "stop" if stopped else None if member.num_remaining_tokens > 0 else "length"
            outputs.append(
                TokenOutput(
                    request.id, member.choice, token, finish, None if outputs else receipt, member.num_preemptions
                )
            )
            if finish:
                self.finish(member)
            else:
                self._await_mask(member)
        self.counts["generated_tokens"] += len(tokens)
        return outputs

    def num_pure_decode_steps(self, *, jammed: bool = False) -> int:
        """How many of the next steps only decode: in them no sequence comes, ends or lacks a page.

        `jammed` says that those which wait have found no room, and that none has come free since.
        """
        running = self.running
        if self._yielding or (self.waiting and not jammed):
            return 0
        if any(
            s.num_uncomputed_tokens != 1 or s.num_steps_in_flight or s.paused or not s.num_output_tokens
            for s in running
        ):
            return 0

        def too_many(steps: int) -> bool:
            return any(
                sum(
                    max(0, pages_for(s.num_computed_tokens + steps, self._size) - s.page_tables[arena].stop)
                    for s in running
                )
                > stock.num_available
                for arena, stock in self.ledger.items()
                if arena is not CacheGroup.RECURRENT
            )

        most = min((sequence.num_remaining_tokens for sequence in running), default=1) - 1
        return bisect_right(range(1, most), False, key=too_many) if most > 0 and too_many(most) else max(0, most)

    def fast_forward(self, steps: int, token: int) -> None:
        """For simulations: take some of the `uneventful` steps at once."""
        for sequence in self.running:
            self.cache_manager.grow(sequence, sequence.num_computed_tokens + steps)
            sequence.token_ids += [token] * steps
            self.cache_manager.advance(sequence, sequence.num_computed_tokens + steps)
        self.counts["generated_tokens"] += steps * len(self.running)

    def _placed(self) -> list[Sequence]:
        return [*self.running, *self.reserved]

    def _admit(self, step: SchedulerOutput, budget: int, now: float, passing: Sequence | None = None) -> int:
        """Adds waiting sequences to the step for as long as they fit, and returns what they take of the budget."""
        taken = 0
        forks = 0  # each takes a draw, and the time of a step grows with its draws
        while taken < budget and forks < self.max_running:
            heads = (head for head in self._heads() if not _waits_for_own_body(head, step, passing))
            if passing is not None:
                heads = (head for head in islice(heads, NUM_FAIR_SHARES) if self._may_pass(head, passing, step))
            if (first := next(heads, None)) is None or (first.prompt_logprob_rows and not step.num_spare_logprob_rows):
                break
            others = self._placed()
            if len(others) >= self.max_running or not self.cache_manager.allocate_for_compute(first, others, step):
                if self.preempt_for(self._heads()):
                    continue
                break
            self.running.append(first)
            if first.admitted_at is None and first.awaits_first_token:
                self.waiting.serve(first)
            else:
                self.waiting.discard(first)
            if first.admitted_at is None:
                first.admitted_at, first.num_cached_tokens = (
                    now,
                    0 if first.request.fake_transfer else first.num_computed_tokens,
                )
                self.counts["cached_tokens"] += first.num_cached_tokens if first.awaits_first_token else 0
            forks += 0 if first.num_output_tokens else first.request.params.num_choices - 1
            taken += self._enter(step, first, self._stop(first, budget - taken, step))
        return taken

    def _heads(self) -> Iterator[Sequence]:
        """The next sequence of each body that waits. Within a priority, bodies that have their share come last."""
        if not self.waiting:
            return
        shares = self.fair_shares()
        content: list[Sequence] = []

        def usage(sequence: Sequence) -> float:
            return shares.usage(sequence.request.group_id)

        for lane in self.waiting.lanes():
            if content and lane.priority < content[0].request.priority:
                yield from sorted(content, key=usage)
                content = []
            if (head := next(filter(self._admissible, lane.items), None)) is None:
                continue
            if self.goes_last(head, shares):
                content.append(head)
            else:
                yield head
        yield from sorted(content, key=usage)

    def _is_long_prompt(self, sequence: Sequence) -> bool:
        return len(sequence.token_ids) - sequence.num_launched_tokens > LONG_PROMPT_CHUNKS * self.chunk_size

    def _may_pass(self, sequence: Sequence, long_prompt: Sequence, step: SchedulerOutput) -> bool:
        if _rank(sequence) > _rank(long_prompt):
            return False
        if (
            sequence.prompt_logprob_rows
            and long_prompt.prompt_logprob_rows
            and step.num_spare_logprob_rows - len(sequence.prompt_logprob_rows) < MAX_PROMPT_LOGPROB_ROWS // 2
        ):
            return False
        return self.num_uncached_tokens(sequence) <= LONG_PROMPT_CHUNKS * self.chunk_size

    def _waits_behind_local_work(self, sequence: Sequence) -> bool:
        """Whether a sequence that a peer offers must let those that wait on this worker go first."""
        first = next(self._heads(), None)
        if first is None or _rank(first) > _rank(sequence):
            return False
        if _rank(first) < _rank(sequence) or first.hands_over:
            return True
        shares = self.fair_shares()
        return self.goes_last(sequence, shares) or not self.goes_last(first, shares)

    def _choose_victims(self, newcomers: Iterable[Sequence], received: bool) -> list[Sequence]:
        """Enough for as many of the newcomers as can be helped. None is preempted for one that would still not fit."""
        placed = self._placed()
        if len({sequence.request.group_id for sequence in placed}) == len(placed):
            return []
        shares = self.fair_shares()
        deserving = takewhile(lambda newcomer: not shares.has_share(newcomer.request.group_id), newcomers)
        if not (newcomers := list(islice(deserving, NUM_FAIR_SHARES))):
            return []
        preemptible = {each for each in self.running if not (each.hands_over or each.paused or each.finished)}
        places, spare = self.max_running - len(placed), self.cache_manager.spare_pages(placed)
        victims: list[Sequence] = []
        for newcomer in newcomers:
            if shares.has_share(newcomer.request.group_id) or (received and self._waits_behind_local_work(newcomer)):
                break
            demand, shared = self.cache_manager.admission_cost(newcomer, received=received)
            spare.subtract(demand)
            places -= 1
            more = []
            while places < 0 or min(spare.values()) < 0:
                if (victim := shares.choose_victim(newcomer.request.priority, preemptible)) is None:
                    return victims
                shares.remove(victim)
                spare.update(self.cache_manager.pages_freed_by(victim, shared))
                places += 1
                more.append(victim)
            shares.add(newcomer)
            victims += more
        return victims

    def _preempt_yielding(self) -> bool:
        """All at once, or their own body would be admitted again to the first pages that came free."""
        if not self._yielding or any(sequence.num_steps_in_flight for sequence in self._yielding):
            return False
        victims, self._yielding = self._yielding, []
        for victim in victims:
            if victim.page_tables and not victim.paused:  # it may have ended meanwhile, or begun to move
                self._preempt(victim)
        return True

    def _admissible(self, sequence: Sequence) -> bool:
        return sequence.grammar_mask is not None and not sequence.paused and self.could_fit(sequence)

    def _await_mask(self, sequence: Sequence) -> None:
        if sequence.request.grammar is not None:
            sequence.grammar_mask = None
            self.awaiting_mask.append(sequence)

    def _stop(self, sequence: Sequence, budget: int, step: SchedulerOutput) -> int:
        """How far this step would take it. A single token takes nothing of the chunk."""
        if sequence.num_launched_tokens == len(sequence.token_ids) and sequence in self._drawing:
            return sequence.num_launched_tokens + (sequence.num_remaining_tokens > 1)
        stop = min(
            len(sequence.token_ids),
            sequence.num_launched_tokens + (1 if sequence.num_uncomputed_tokens == 1 else budget),
        )
        if sequence.prompt_logprob_rows and len(sequence.prompt_logprob_rows) > step.num_spare_logprob_rows:
            stop = min(stop, sequence.prompt_logprob_rows.start + step.num_spare_logprob_rows)
        return min(stop, sequence.branch_point) if sequence.num_launched_tokens < sequence.branch_point else stop

    def _grow(self, sequence: Sequence, stop: int) -> bool:
        """Find pages at the cost of another sequence, or of itself. It waits for a step that has that one.

        Of the lowest priority, that is the youngest of a body with more than its share, or else the youngest of all.
        """
        while not self.cache_manager.grow(sequence, stop):
            preemptible = [other for other in reversed(self.running) if not other.hands_over]
            if (victim := max(preemptible, key=_rank, default=None)) is None:
                return False
            surplus = self.fair_shares().choose_victim(victim.request.priority, set(preemptible))
            if surplus is not None and surplus.num_steps_in_flight and not self._yielding:
                self._yielding.append(surplus)  # it may be the older, and so enter every step first
            victim = surplus or victim
            if victim.num_steps_in_flight:
                return False
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self.counts["preemptions"] += 1
        sequence.num_preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if sequence in self._yielding:
            self._yielding.remove(sequence)
        self._put_back(sequence)
        self.cache_manager.free(sequence)

    def _put_back(self, sequence: Sequence) -> None:
        self.waiting.add(sequence, sequence.request, at_front=True)

    def _enter(self, step: SchedulerOutput, sequence: Sequence, stop: int) -> int:
        """Put a sequence in the step, and return what it takes of the chunk."""
        start, wanted = (
            sequence.num_launched_tokens,
            1 if sequence.num_output_tokens else sequence.request.params.num_choices,
        )
        if carried := stop > len(sequence.token_ids):
            step.future_tokens[sequence] = self._drawing[sequence]
        if sequence.prompt_logprob_rows and (
            rows := sequence.prompt_logprob_rows[: max(0, stop - sequence.prompt_logprob_rows.start)]
        ):
            step.prompt_logprob_rows[sequence], sequence.prompt_logprob_rows = (
                rows,
                sequence.prompt_logprob_rows[len(rows) :],
            )
        choices = range(sequence.choice, sequence.choice + (wanted if stop >= len(sequence.token_ids) else 0))
        step.scheduled.append(ScheduledSequence(sequence, start, stop, choices, None))
        sequence.num_launched_tokens, sequence.num_steps_in_flight = stop, sequence.num_steps_in_flight + 1
        return 0 if carried or sequence.num_uncomputed_tokens == 1 else stop - start


def _waits_for_own_body(sequence: Sequence, step: SchedulerOutput, long_prompt: Sequence | None) -> bool:
    """Whether another prompt of its batch has taken what it needs of this step. Other bodies may then go first."""
    body = sequence.request.group_id
    if long_prompt is not None and long_prompt.request.group_id == body:
        return True
    lacks_rows = bool(sequence.prompt_logprob_rows) and not step.num_spare_logprob_rows
    return lacks_rows and any(other.request.group_id == body for other in step.prompt_logprob_rows)


def _rank(sequence: Sequence) -> int:
    return -sequence.request.priority
