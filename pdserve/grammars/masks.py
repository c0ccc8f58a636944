"""Follows each sequence through its grammar, on threads of its own.

The next step waits a moment for the masks that it needs. A sequence whose mask is late sits that step out, and its
further masks are computed at a low priority, with nobody waiting, until they are quick again.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from pdserve.errors import Failure
from pdserve.grammars.backends import open_backend
from pdserve.grammars.interface import CompiledGrammar, GrammarBackend, GrammarError, GrammarMatcher
from pdserve.grammars.vocabulary import Vocabulary
from pdserve.scheduler import Sequence
from pdserve.system.processes import crash, lower_priority

MAX_LOADED_GRAMMARS = 64
THREADS = 4  # at each priority, so that one long call leaves the others going
WAIT_SHARE = 0.1  # of the last step's time
WAIT_SECONDS = (0.002, 0.01)  # the least and the most

MaskResult = bytes | Failure
MaskCallback = Callable[[Sequence, MaskResult], None]
LoadResult = tuple[GrammarMatcher, bytes] | Failure  # at the start, and with the first mask


@dataclass(slots=True)
class GrammarState:
    loaded: Future[LoadResult]
    matcher: GrammarMatcher | None = None  # once it has left the start
    num_accepted_tokens: int = 0
    last_mask_seconds: float = 0.0  # of the processor, for its last mask


class _MaskBatch:
    """One step's masks, computed in turn, since waking a thread for each would cost more than most masks do."""

    def __init__(self, jobs: list[tuple[Sequence, GrammarState]], deliver: MaskCallback) -> None:
        self._jobs, self._count, self._deliver = iter(jobs), len(jobs), deliver
        self._ready: list[tuple[Sequence, MaskResult]] | None = []  # until they are collected
        self._lock, self._unfinished = threading.Lock(), threading.Lock()
        if jobs:
            self._unfinished.acquire()

    def work(self) -> None:
        for sequence, guide in self._jobs:
            mask = _mask(sequence, guide)
            with self._lock:
                if (ready := self._ready) is not None:
                    ready.append((sequence, mask))
                    if len(ready) == self._count:
                        self._unfinished.release()
            if ready is None:
                self._deliver(sequence, mask)

    def collect(self, seconds: float) -> list[tuple[Sequence, MaskResult]]:
        self._unfinished.acquire(timeout=seconds)
        with self._lock:
            ready, self._ready = self._ready, None
        return ready or []

    def rest(self) -> list[tuple[Sequence, GrammarState]]:
        """Those that have not begun, and now never will here."""
        return list(self._jobs)


class GrammarManager:
    def __init__(self, backend: str) -> None:
        self._name = backend
        self._quick = ThreadPoolExecutor(THREADS, "masks")
        self._slow = ThreadPoolExecutor(THREADS, "slow masks", lower_priority)
        self._grammars: OrderedDict[bytes, Future[LoadResult]] = OrderedDict()  # least recently used first
        self._guides: WeakKeyDictionary[Sequence, GrammarState] = WeakKeyDictionary()
        self._lock = threading.RLock()  # for those two
        self._patience = WAIT_SECONDS[0]

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        everyone = threading.Barrier(THREADS)  # start them now: one that a slow thread started would be slow too
        for _ in range(THREADS):
            self._quick.submit(everyone.wait)
        self._backend: Future[GrammarBackend] = self._quick.submit(open_backend, self._name, vocabulary)

    def load(self, grammar: CompiledGrammar) -> Future[LoadResult]:
        with self._lock:
            if grammar.key not in self._grammars:
                threads = self._slow if grammar.slow_to_load else self._quick
                self._grammars[grammar.key] = threads.submit(self._load, grammar)
                if len(self._grammars) > MAX_LOADED_GRAMMARS:
                    self._grammars.popitem(last=False)
            self._grammars.move_to_end(grammar.key)
            return self._grammars[grammar.key]

    def compute_mask_async(self, sequence: Sequence, deliver: MaskCallback) -> None:
        """`deliver` is always called on another thread."""
        guide = self._guide(sequence)
        threads = self._quick if guide.last_mask_seconds < self._patience else self._slow
        # A future keeps its callbacks. That cycle would hold the matchers, whose size the collector cannot see.
        once = [lambda: deliver(sequence, _mask(sequence, guide))]
        guide.loaded.add_done_callback(lambda _: threads.submit(once.pop()))

    def compute_masks(
        self, sequences: list[Sequence], step_seconds: float, deliver: MaskCallback
    ) -> list[tuple[Sequence, MaskResult]]:
        """The masks that are ready in time. The others are delivered."""
        least, most = WAIT_SECONDS
        self._patience = min(max(least, WAIT_SHARE * step_seconds), most)
        quick = []
        for sequence in sequences:
            guide = self._guide(sequence)
            if guide.last_mask_seconds < self._patience and (guide.matcher or guide.loaded.done()):
                quick.append((sequence, guide))
            else:
                self.compute_mask_async(sequence, deliver)
        batch = _MaskBatch(quick, deliver)
        self._quick.submit(batch.work)
        ready = batch.collect(self._patience)
        for sequence, _ in batch.rest():
            self.compute_mask_async(sequence, deliver)
        return ready

    def _guide(self, sequence: Sequence) -> GrammarState:
        with self._lock:
            if (guide := self._guides.get(sequence)) is None:
                assert sequence.request.grammar is not None
                guide = self._guides[sequence] = GrammarState(self.load(sequence.request.grammar))
            return guide

    def _load(self, grammar: CompiledGrammar) -> LoadResult:
        try:
            start = self._backend.result().load(grammar.source)
            return start, start.next_token_mask()
        except GrammarError as error:
            return Failure(400, f"the grammar cannot be loaded: {error}")


def _mask(sequence: Sequence, guide: GrammarState) -> MaskResult:
    params, began = sequence.request.params, time.thread_time()
    try:
        if isinstance(loaded := guide.loaded.result(), Failure):
            return loaded
        start, mask = loaded
        if sequence.num_output_tokens and not sequence.finished:
            matcher = guide.matcher = guide.matcher or start.copy()
            for token in sequence.token_ids[len(sequence.request.prompt) + guide.num_accepted_tokens :]:
                matcher.accept_token(token)
            guide.num_accepted_tokens, mask = sequence.num_output_tokens, matcher.next_token_mask()
    except GrammarError as error:
        return Failure(400, f"the grammar failed at token {sequence.num_output_tokens}: {error}")
    except BaseException as error:  # a future would keep it quiet, and the sequence would wait for ever
        crash(error)
    guide.last_mask_seconds = time.thread_time() - began
    return _without(mask, params.stop_token_ids) if sequence.num_output_tokens < params.min_new_tokens else mask


def _without(mask: bytes, tokens: tuple[int, ...]) -> bytes:
    """Unless nothing else is allowed."""
    if not any(mask[token // 8] >> token % 8 & 1 for token in tokens):
        return mask
    rest = bytearray(mask)
    for token in tokens:
        rest[token // 8] &= ~(1 << token % 8)
    return mask if rest == bytes(len(rest)) else bytes(rest)
