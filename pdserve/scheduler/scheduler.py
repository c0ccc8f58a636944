"""Continuous batching: admission, chunked prefill, the prefix cache and preemption."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice, takewhile

from pdserve.config import WorkerConfig
from pdserve.request import Finish, Output, Receipt
from pdserve.sampling.params import SCORED_ROWS, Token
from pdserve.scheduler.memory import Memory
from pdserve.scheduler.queue import SHARES, Queue
from pdserve.scheduler.sequence import Entry, Sequence, Step
from pdserve.scheduler.shares import Shares
from pdserve.state.layout import Arena, Extent, Layout, pages_for

HEADROOM_TOKENS = WorkerConfig.num_reserved_decode_tokens
LONG_PROMPT_CHUNKS = 2  # with more than these left to compute, a prompt lets short ones pass


class Scheduler:
    def __init__(
        self, layout: Layout, chunk: int, max_running: int, *, overlap: bool = False, headroom: int = HEADROOM_TOKENS
    ) -> None:
        """With `overlap`, a step is scheduled while the one before it runs, and takes its tokens on the device."""
        self.chunk, self.max_running, self._stages, self._overlap = chunk, max_running, len(layout.stages), overlap
        self.depth = self._stages + overlap  # steps in flight, so that every pipeline stage has one
        self._drawing: dict[Sequence, int] = {}  # those that go on from a draw of the last step, and which it is
        self.memory = Memory(layout, chunk * self.depth, headroom)
        self.ledger, self._size = self.memory.ledger, layout.page_size
        self.waiting: Queue[Sequence] = Queue()  # within a priority, those that have run before come first
        self.running: list[Sequence] = []  # oldest first
        self.reserved: list[Sequence] = []  # hold pages for state that a peer is sending; never preempted
        self.unmasked: list[Sequence] = []  # have come to need a mask. Whoever computes those takes them from here.
        self.counts: Counter[str] = Counter()
        self._live: dict[int, list[Sequence]] = {}  # by request
        self._yielding: list[Sequence] = []  # running, but to be preempted once no step in flight has any of them

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence, sequence.request)
        self._live[sequence.request.id] = [sequence]
        self._await_mask(sequence)

    def uncached(self, sequence: Sequence) -> int:
        """The tokens that this worker would have to compute."""
        return len(sequence.tokens) - next(self.memory.lookup.to_compute(sequence)).tokens

    def reserve(self, sequence: Sequence) -> list[Extent] | None:
        """Give a sequence pages for its prompt without computing it. Work that is here goes first, unless outranked."""
        others = self._placed()
        if len(others) >= self.max_running or self._waits_behind_local_work(sequence):
            return None
        if (wanted := self.memory.reserve(sequence, others)) is not None:
            self.reserved.append(sequence)
            self._live[sequence.request.id] = [sequence]
            self.counts["cached_tokens"] += sequence.computed
        return wanted

    def shares(self) -> Shares:
        return Shares(self._placed(), self.ledger, self.max_running)

    def goes_last(self, sequence: Sequence, shares: Shares) -> bool:
        """Whether other bodies go first: its body has its share, or holds pages and now asks for more than a share."""
        body = sequence.request.body
        if shares.has_share(body):
            return True
        return shares.usage(body) > 0 and shares.is_over_share(self.memory.needs(len(sequence.tokens)))

    def make_room(self, newcomers: Iterable[Sequence], *, received: bool = False) -> bool:
        """Preempts sequences of bodies that hold more than their share, for newcomers whose bodies hold less.

        The newcomers come in the order in which they would be admitted, or `received`. Returns whether there is
        more room now. Sequences that are in a step give theirs up only at a later call.
        """
        if not self._yielding:
            self._yielding = self._choose_victims(newcomers, received)
        return self._preempt_yielding()

    def activate(self, sequence: Sequence) -> None:
        """A reserved sequence's state has arrived whole."""
        self.reserved.remove(sequence)
        self.running.append(sequence)
        self.memory.advance(sequence, len(sequence.tokens))
        sequence.unscored = range(0)
        if sequence.request.move is not None:
            sequence.tokens.append(sequence.request.resumed[-1])
            self._await_mask(sequence)

    def end(self, sequence: Sequence) -> None:
        sequence.ended = True
        if siblings := [other for other in self._live.pop(sequence.request.id, ()) if other is not sequence]:
            self._live[sequence.request.id] = siblings
        if sequence.steps:
            return  # `complete` ends it, once the steps have let go of its pages
        self.waiting.discard(sequence)
        for place in (self.running, self.reserved) if sequence.spans else ():
            if sequence in place:
                place.remove(sequence)
                break
        self.memory.release(sequence)

    def of_request(self, request: int) -> list[Sequence]:
        return list(self._live.get(request, ()))

    def could_fit(self, sequence: Sequence) -> bool:
        """False while quarantined pages make waiting pointless. Others then pass it."""
        return self.memory.fits(len(sequence.tokens), {arena: s.quarantined for arena, s in self.ledger.items()})

    def schedule(self, now: float) -> Step | None:
        """Decoding sequences, and up to a chunk of prompt tokens. Complete steps in order, at most `depth` behind."""
        if any(sequence.request.grammar and sequence.remaining > 1 for sequence in self._drawing):
            return None  # its next mask depends on that draw. Going ahead without it would halve its pace.
        self._preempt_yielding()
        step, budget, seats = Step(), self.chunk, self.max_running
        long_prompt: Sequence | None = None
        kept = 0  # of the budget, for the long prompt
        if self._stages > 1:
            seats = pages_for(sum(sequence.pending == 1 for sequence in self.running), self._stages)
        for sequence in list(self.running):
            decoding = sequence.pending == 1
            if (
                not sequence.spans
                or sequence.ended
                or sequence.held
                or sequence.mask is None
                or (decoding and not seats)
                or sequence in self._yielding
            ):
                continue
            if long_prompt is None and self._is_long_prompt(sequence):
                long_prompt, kept = sequence, budget - budget // 2
                continue
            if (stop := self._stop(sequence, budget - kept, step)) > sequence.launched and self._grow(sequence, stop):
                budget, seats = budget - self._enter(step, sequence, stop), seats - decoding
        if long_prompt is not None:
            # It would fill the chunks of many steps, so short prompts of other bodies may have half of each.
            budget -= self._admit(step, budget - kept, now, passing=long_prompt)
            stop = self._stop(long_prompt, budget, step)
            if long_prompt.spans and stop > long_prompt.launched and self._grow(long_prompt, stop):
                budget -= self._enter(step, long_prompt, stop)
        self._admit(step, budget, now)
        # Last, so that a snapshot takes no slot from a sequence.
        for index, entry in enumerate(step.entries if Arena.SLOT in self.ledger else ()):
            step.entries[index] = entry._replace(snapshot=self.memory.snapshot(*entry[:3]))
        if self._overlap and step.entries:
            firsts = accumulate((len(entry.choices) for entry in step.entries), initial=0)
            self._drawing = {e.sequence: at for e, at in zip(step.entries, firsts, strict=False) if len(e.choices) == 1}
        return step if step.entries else None

    def complete(self, step: Step) -> None:
        """The step's state is in the pool. Its tokens follow through `accept`."""
        self.ledger.release(step.sources)
        for entry in step.entries:
            sequence, start, stop, _, _ = entry
            sequence.steps -= 1
            if not sequence.request.blank:
                redone = max(start, min(stop, sequence.known))
                self.counts["recomputed_tokens"] += redone - start
                self.counts["prefill_tokens"] += max(0, min(stop, len(sequence.request.prompt)) - redone)
            if not sequence.steps:
                self._drawing.pop(sequence, None)
            self.memory.complete(entry)
            if sequence.ended:
                self.end(sequence)

    def accept(self, sequence: Sequence, tokens: list[Token], receipt: Receipt | None = None) -> list[Output]:
        """The one path of every token, whichever worker drew it. A prompt gets one for each choice."""
        request, length = sequence.request, len(sequence.tokens)
        forks = [
            Sequence(request, sequence.seed, sequence.arrived, list(sequence.tokens), choice, known=length)
            for choice in range(1, len(tokens))
        ]
        for fork in forks:
            fork.keys = list(sequence.keys)
        if forks and not request.blank:
            # All choices start from the cache: they share the full pages, and copy what they will write to.
            self.memory.lookup.park(sequence)
            self._requeue(sequence)
        for fork in reversed(forks):
            self._put_back(fork)
        self._live[request.id] += forks
        outputs: list[Output] = []
        for member, token in zip([sequence, *forks], tokens, strict=True):
            member.tokens.append(token.id)
            stopped = token.id in request.params.stop_token_ids
            finish: Finish | None = "stop" if stopped else None if member.remaining > 0 else "length"
            outputs.append(
                Output(request.id, member.choice, token, finish, None if outputs else receipt, member.preemptions)
            )
            if finish:
                self.end(member)
            else:
                self._await_mask(member)
        self.counts["generated_tokens"] += len(tokens)
        return outputs

    def uneventful(self, *, jammed: bool = False) -> int:
        """How many of the next steps only decode: in them no sequence comes, ends or lacks a page.

        `jammed` says that those which wait have found no room, and that none has come free since.
        """
        running = self.running
        if self._yielding or (self.waiting and not jammed):
            return 0
        if any(s.pending != 1 or s.steps or s.held or not s.generated for s in running):
            return 0

        def too_many(steps: int) -> bool:
            return any(
                sum(max(0, pages_for(s.computed + steps, self._size) - s.spans[arena].stop) for s in running)
                > stock.available
                for arena, stock in self.ledger.items()
                if arena is not Arena.SLOT
            )

        most = min((sequence.remaining for sequence in running), default=1) - 1
        return bisect_right(range(1, most), False, key=too_many) if most > 0 and too_many(most) else max(0, most)

    def fast_forward(self, steps: int, token: int) -> None:
        """For simulations: take some of the `uneventful` steps at once."""
        for sequence in self.running:
            self.memory.grow(sequence, sequence.computed + steps)
            sequence.tokens += [token] * steps
            self.memory.advance(sequence, sequence.computed + steps)
        self.counts["generated_tokens"] += steps * len(self.running)

    def _placed(self) -> list[Sequence]:
        return [*self.running, *self.reserved]

    def _admit(self, step: Step, budget: int, now: float, passing: Sequence | None = None) -> int:
        """Adds waiting sequences to the step for as long as they fit, and returns what they take of the budget."""
        taken = 0
        forks = 0  # each takes a draw, and the time of a step grows with its draws
        while taken < budget and forks < self.max_running:
            heads = (head for head in self._heads() if not _waits_for_own_body(head, step, passing))
            if passing is not None:
                heads = (head for head in islice(heads, SHARES) if self._may_pass(head, passing, step))
            if (first := next(heads, None)) is None or (first.unscored and not step.spare_rows):
                break
            others = self._placed()
            if len(others) >= self.max_running or not self.memory.admit(first, others, step):
                if self.make_room(self._heads()):
                    continue
                break
            self.running.append(first)
            if first.admitted is None and first.is_fresh:
                self.waiting.serve(first)
            else:
                self.waiting.discard(first)
            if first.admitted is None:
                first.admitted, first.cached = now, 0 if first.request.blank else first.computed
                self.counts["cached_tokens"] += first.cached if first.is_fresh else 0
            forks += 0 if first.generated else first.request.params.choices - 1
            taken += self._enter(step, first, self._stop(first, budget - taken, step))
        return taken

    def _heads(self) -> Iterator[Sequence]:
        """The next sequence of each body that waits. Within a priority, bodies that have their share come last."""
        if not self.waiting:
            return
        shares = self.shares()
        content: list[Sequence] = []

        def usage(sequence: Sequence) -> float:
            return shares.usage(sequence.request.body)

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
        return len(sequence.tokens) - sequence.launched > LONG_PROMPT_CHUNKS * self.chunk

    def _may_pass(self, sequence: Sequence, long_prompt: Sequence, step: Step) -> bool:
        if _rank(sequence) > _rank(long_prompt):
            return False
        if sequence.unscored and long_prompt.unscored and step.spare_rows - len(sequence.unscored) < SCORED_ROWS // 2:
            return False
        return self.uncached(sequence) <= LONG_PROMPT_CHUNKS * self.chunk

    def _waits_behind_local_work(self, sequence: Sequence) -> bool:
        """Whether a sequence that a peer offers must let those that wait on this worker go first."""
        first = next(self._heads(), None)
        if first is None or _rank(first) > _rank(sequence):
            return False
        if _rank(first) < _rank(sequence) or first.hands_over:
            return True
        shares = self.shares()
        return self.goes_last(sequence, shares) or not self.goes_last(first, shares)

    def _choose_victims(self, newcomers: Iterable[Sequence], received: bool) -> list[Sequence]:
        """Enough for as many of the newcomers as can be helped. None is preempted for one that would still not fit."""
        placed = self._placed()
        if len({sequence.request.body for sequence in placed}) == len(placed):
            return []
        shares = self.shares()
        deserving = takewhile(lambda newcomer: not shares.has_share(newcomer.request.body), newcomers)
        if not (newcomers := list(islice(deserving, SHARES))):
            return []
        preemptible = {each for each in self.running if not (each.hands_over or each.held or each.ended)}
        places, spare = self.max_running - len(placed), self.memory.spare(placed)
        victims: list[Sequence] = []
        for newcomer in newcomers:
            if shares.has_share(newcomer.request.body) or (received and self._waits_behind_local_work(newcomer)):
                break
            demand, shared = self.memory.demand(newcomer, received=received)
            spare.subtract(demand)
            places -= 1
            more = []
            while places < 0 or min(spare.values()) < 0:
                if (victim := shares.surplus(newcomer.request.priority, preemptible)) is None:
                    return victims
                shares.remove(victim)
                spare.update(self.memory.freed_by(victim, shared))
                places += 1
                more.append(victim)
            shares.add(newcomer)
            victims += more
        return victims

    def _preempt_yielding(self) -> bool:
        """All at once, or their own body would be admitted again to the first pages that came free."""
        if not self._yielding or any(sequence.steps for sequence in self._yielding):
            return False
        victims, self._yielding = self._yielding, []
        for victim in victims:
            if victim.spans and not victim.held:  # it may have ended meanwhile, or begun to move
                self._preempt(victim)
        return True

    def _admissible(self, sequence: Sequence) -> bool:
        return sequence.mask is not None and not sequence.held and self.could_fit(sequence)

    def _await_mask(self, sequence: Sequence) -> None:
        if sequence.request.grammar is not None:
            sequence.mask = None
            self.unmasked.append(sequence)

    def _stop(self, sequence: Sequence, budget: int, step: Step) -> int:
        """How far this step would take it. A single token takes nothing of the chunk."""
        if sequence.launched == len(sequence.tokens) and sequence in self._drawing:
            return sequence.launched + (sequence.remaining > 1)
        stop = min(len(sequence.tokens), sequence.launched + (1 if sequence.pending == 1 else budget))
        if sequence.unscored and len(sequence.unscored) > step.spare_rows:
            stop = min(stop, sequence.unscored.start + step.spare_rows)
        return min(stop, sequence.branch) if sequence.launched < sequence.branch else stop

    def _grow(self, sequence: Sequence, stop: int) -> bool:
        """Find pages at the cost of another sequence, or of itself. It waits for a step that has that one.

        Of the lowest priority, that is the youngest of a body with more than its share, or else the youngest of all.
        """
        while not self.memory.grow(sequence, stop):
            preemptible = [other for other in reversed(self.running) if not other.hands_over]
            if (victim := max(preemptible, key=_rank, default=None)) is None:
                return False
            surplus = self.shares().surplus(victim.request.priority, set(preemptible))
            if surplus is not None and surplus.steps and not self._yielding:
                self._yielding.append(surplus)  # it may be the older, and so enter every step first
            victim = surplus or victim
            if victim.steps:
                return False
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self.counts["preemptions"] += 1
        sequence.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if sequence in self._yielding:
            self._yielding.remove(sequence)
        self._put_back(sequence)
        self.memory.release(sequence)

    def _put_back(self, sequence: Sequence) -> None:
        self.waiting.add(sequence, sequence.request, at_front=True)

    def _enter(self, step: Step, sequence: Sequence, stop: int) -> int:
        """Put a sequence in the step, and return what it takes of the chunk."""
        start, wanted = sequence.launched, 1 if sequence.generated else sequence.request.params.choices
        if carried := stop > len(sequence.tokens):
            step.carried[sequence] = self._drawing[sequence]
        if sequence.unscored and (rows := sequence.unscored[: max(0, stop - sequence.unscored.start)]):
            step.scored[sequence], sequence.unscored = rows, sequence.unscored[len(rows) :]
        choices = range(sequence.choice, sequence.choice + (wanted if stop >= len(sequence.tokens) else 0))
        step.entries.append(Entry(sequence, start, stop, choices, None))
        sequence.launched, sequence.steps = stop, sequence.steps + 1
        return 0 if carried or sequence.pending == 1 else stop - start


def _waits_for_own_body(sequence: Sequence, step: Step, long_prompt: Sequence | None) -> bool:
    """Whether another prompt of its batch has taken what it needs of this step. Other bodies may then go first."""
    body = sequence.request.body
    if long_prompt is not None and long_prompt.request.body == body:
        return True
    lacks_rows = bool(sequence.unscored) and not step.spare_rows
    return lacks_rows and any(other.request.body == body for other in step.scored)


def _rank(sequence: Sequence) -> int:
    return -sequence.request.priority
