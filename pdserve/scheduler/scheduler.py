"""Continuous batching: admission, chunked prefill, the prefix cache and preemption."""

from bisect import bisect_right
from collections import Counter, deque

from pdserve.request import Output, Receipt
from pdserve.sampling.params import Token
from pdserve.scheduler.sequence import Entry, Sequence, Step
from pdserve.state.layout import pages_for
from pdserve.state.ledger import Ledger
from pdserve.state.prefix import extend_keys

HEADROOM_TOKENS = 64
"""Admission leaves every sequence room to grow by this much. Beyond that, preemption pays."""


class Scheduler:
    def __init__(self, ledger: Ledger, chunk: int, max_running: int) -> None:
        self.ledger, self.chunk, self.max_running = ledger, chunk, max_running
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.reserved: list[Sequence] = []  # hold pages for state that a peer is sending; never preempted
        self.counts: Counter[str] = Counter()
        self._live: dict[int, list[Sequence]] = {}  # by request

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self._live[sequence.request.id] = [sequence]

    def reserve(self, sequence: Sequence) -> bool:
        """Give a sequence pages for its prompt without computing it. Work that is already here goes first."""
        if any(map(self.could_fit, self.waiting)) or not self._admit(sequence):
            return False
        self.reserved.append(sequence)
        self._live[sequence.request.id] = [sequence]
        return True

    def activate(self, sequence: Sequence) -> None:
        """A reserved sequence's state has arrived whole."""
        self.reserved.remove(sequence)
        self.running.append(sequence)
        self._advance(sequence, len(sequence.tokens))

    def end(self, sequence: Sequence) -> None:
        sequence.ended = True
        if siblings := [other for other in self._live.pop(sequence.request.id, ()) if other is not sequence]:
            self._live[sequence.request.id] = siblings
        if sequence.stepping:
            return  # `complete` ends it, once the step has let go of its pages
        for place in (self.running, self.reserved) if sequence.pages else (self.waiting,):
            if sequence in place:
                place.remove(sequence)
                break
        self._release(sequence)

    def of_request(self, request: int) -> list[Sequence]:
        return list(self._live.get(request, ()))

    def could_fit(self, sequence: Sequence) -> bool:
        """False while quarantined pages make waiting pointless. Others then pass it."""
        return self._pages(len(sequence.tokens)) <= self.ledger.capacity - self.ledger.quarantined

    def schedule(self, now: float) -> Step | None:
        """Every decoding sequence, and up to a chunk of prompt tokens. Complete one step before the next."""
        step, budget = Step(), self.chunk
        for sequence in list(self.running):
            if sequence.pages and self._grow(sequence):
                budget -= self._enter(step, sequence, budget)
        while budget > 0:
            first = next(filter(self.could_fit, self.waiting), None)
            if first is None or not self._admit(first):
                break
            self.waiting.remove(first)
            self.running.append(first)
            if first.admitted is None:
                first.admitted, first.cached = now, first.computed
            if first.request.blank:
                step.blank_pages += first.pages
                first.computed = len(first.tokens) - 1
            budget -= self._enter(step, first, budget)
        return step if step.entries else None

    def complete(self, step: Step) -> None:
        """The step's state is in the pool. Its tokens follow through `accept`."""
        for sequence, start, stop, _ in step.entries:
            sequence.stepping = False
            if not sequence.request.blank:
                redone = max(start, min(stop, sequence.known))
                self.counts["recomputed_tokens"] += redone - start
                self.counts["prefill_tokens"] += max(0, min(stop, len(sequence.request.prompt)) - redone)
            self._advance(sequence, stop)
            if sequence.ended:
                self.end(sequence)

    def accept(self, sequence: Sequence, tokens: list[Token], receipt: Receipt | None = None) -> list[Output]:
        """The one path of every token, whichever worker drew it. A prompt gets one for each choice."""
        request, length = sequence.request, len(sequence.tokens)
        # Further choices find the prompt's full pages in the cache, and redo only the partial one.
        forks = [
            Sequence(request, sequence.seed, sequence.arrived, list(sequence.tokens), choice, known=length)
            for choice in range(1, len(tokens))
        ]
        self.waiting.extendleft(reversed(forks))
        self._live[request.id] += forks
        outputs = []
        for member, token in zip([sequence, *forks], tokens, strict=True):
            member.tokens.append(token.id)
            stopped = token.id in request.params.stop_token_ids
            outputs.append(
                Output(
                    request.id,
                    member.choice,
                    token,
                    "stop" if stopped else None if member.remaining else "length",
                    receipt,
                )
            )
            if outputs[-1].finish:
                self.end(member)
        self.counts["generated_tokens"] += len(tokens)
        return outputs

    def fast_forward(self, most: int, token: int) -> int:
        """For simulations: take up to `most` decode steps at once, short of any in which something else happens."""
        if self.waiting or not self.running or any(s.pending != 1 or not s.generated for s in self.running):
            return 0

        def new_pages(sequence: Sequence, steps: int) -> int:
            return self._pages(sequence.computed + steps) - len(sequence.pages)

        options = range(1, min(most, *(sequence.remaining - 1 for sequence in self.running)) + 1)
        steps = bisect_right(options, self.ledger.available, key=lambda n: sum(new_pages(s, n) for s in self.running))
        for sequence in self.running:
            sequence.pages += self.ledger.acquire((), new_pages(sequence, steps)) or ()
            sequence.tokens += [token] * steps
            self._advance(sequence, sequence.computed + steps)
        self.counts["generated_tokens"] += steps * len(self.running)
        return steps

    def _admit(self, sequence: Sequence) -> bool:
        """Hold pages for all its tokens at once, from the cache where it has them."""
        others, size, length = [*self.running, *self.reserved], self.ledger.page_size, len(sequence.tokens)
        if len(others) >= self.max_running:
            return False
        shareable = 0 if sequence.request.blank else (length - 1) // size  # the last token must give logits
        extend_keys(sequence.keys, sequence.tokens, size, shareable)
        shared = self.ledger.index.match(sequence.keys[:shareable])
        headroom = sum(map(self._headroom, [sequence, *others])) if others else 0
        pages = self.ledger.acquire(shared, self._pages(length) - len(shared), headroom)
        if pages is None:
            return False
        sequence.pages, sequence.published, sequence.computed = pages, len(shared), len(shared) * size
        if not sequence.generated:
            self.counts["cached_tokens"] += sequence.computed
        return True

    def _headroom(self, sequence: Sequence) -> int:
        length = len(sequence.tokens)
        return self._pages(length + min(sequence.remaining, HEADROOM_TOKENS)) - (
            len(sequence.pages) or self._pages(length)
        )

    def _grow(self, sequence: Sequence) -> bool:
        """Find a page for its newest token, at the cost of the youngest sequences, itself included."""
        while len(sequence.pages) < self._pages(len(sequence.tokens)):
            if (page := self.ledger.acquire((), 1)) is not None:
                sequence.pages += page
                break
            victim = next(other for other in reversed(self.running) if not other.hands_over)
            self.running.remove(victim)
            self.waiting.appendleft(victim)
            self._release(victim)
            self.counts["preemptions"] += 1
            if victim is sequence:
                return False
        return True

    def _enter(self, step: Step, sequence: Sequence, budget: int) -> int:
        """Put a sequence in the step, and return what it takes of the chunk. A single token takes nothing."""
        decoding = sequence.pending == 1
        count = 1 if decoding else min(sequence.pending, budget)
        if count:
            wanted = 1 if sequence.generated else sequence.request.params.choices
            choices = range(sequence.choice, sequence.choice + (wanted if count == sequence.pending else 0))
            step.entries.append(Entry(sequence, sequence.computed, sequence.computed + count, choices))
            sequence.stepping = True
        return 0 if decoding else count

    def _advance(self, sequence: Sequence, computed: int) -> None:
        sequence.computed, sequence.known = computed, max(sequence.known, computed)
        full = 0 if sequence.request.blank else computed // self.ledger.page_size
        extend_keys(sequence.keys, sequence.tokens, self.ledger.page_size, full)
        for page in range(sequence.published, full):
            self.ledger.index.insert(sequence.keys[page], sequence.pages[page])
        sequence.published = full

    def _release(self, sequence: Sequence) -> None:
        self.ledger.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0

    def _pages(self, tokens: int) -> int:
        return pages_for(tokens, self.ledger.page_size)
