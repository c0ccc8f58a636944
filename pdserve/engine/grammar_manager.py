"""Computes each constrained sequence's next-token mask, on threads beside the engine's step loop.

The next step waits a moment for the masks that it needs. A sequence whose mask is late sits that step out, and its
further masks are computed at a low priority, with nobody waiting, until they are quick again. So a costly grammar slows
only its own request.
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
from pdserve.grammars.errors import GrammarError
from pdserve.grammars.interface import CompiledGrammar, GrammarBackend, GrammarMatcher
from pdserve.grammars.vocabulary import Vocabulary
from pdserve.scheduler import Sequence
from pdserve.system.processes import crash, lower_priority

MAX_LOADED_GRAMMARS = 64
THREADS = 4  # at each priority, so that one long call leaves the others going
WAIT_FRACTION = 0.1  # of the last step's time, for which the next waits for its masks
MIN_WAIT_SECONDS = 0.002
MAX_WAIT_SECONDS = 0.01

MaskResult = bytes | Failure
MaskCallback = Callable[[Sequence, MaskResult], None]
LoadResult = tuple[GrammarMatcher, bytes] | Failure  # a matcher at the grammar's start, and the first token's mask


@dataclass(slots=True)
class GrammarState:
    """How far one sequence has come through its grammar."""

    loaded: Future[LoadResult]  # shared by all the sequences of that grammar
    matcher: GrammarMatcher | None = None  # its own copy, from its first output token on
    num_accepted_tokens: int = 0  # output tokens that the matcher has passed
    last_mask_seconds: float = 0.0  # of CPU time


class _MaskBatch:
    """One step's masks, computed in turn, since waking a thread for each would cost more than most masks do."""

    def __init__(self, jobs: list[tuple[Sequence, GrammarState]], deliver: MaskCallback) -> None:
        self._jobs = iter(jobs)  # `compute` and `take_unstarted` both draw from it, so each job goes to one of them
        self._num_jobs = len(jobs)
        self._deliver = deliver
        self._ready: list[tuple[Sequence, MaskResult]] | None = []  # None once they have been collected
        self._lock = threading.Lock()  # guards `_ready`
        self._unfinished = threading.Lock()  # held until every mask is ready
        if jobs:
            self._unfinished.acquire()

    def compute(self) -> None:
        """Runs on a mask thread. A mask that ends after `collect` is delivered by itself."""
        for sequence, state in self._jobs:
            mask = _compute_mask(sequence, state)
            with self._lock:
                ready = self._ready
                if ready is not None:
                    ready.append((sequence, mask))
                    if len(ready) == self._num_jobs:
                        self._unfinished.release()
            if ready is None:
                self._deliver(sequence, mask)

    def collect(self, timeout: float) -> list[tuple[Sequence, MaskResult]]:
        """Waits for all the masks, or for so many seconds, and returns those that are ready."""
        self._unfinished.acquire(timeout=timeout)
        with self._lock:
            ready = self._ready
            self._ready = None
        return ready or []

    def take_unstarted(self) -> list[tuple[Sequence, GrammarState]]:
        """Removes and returns the jobs that have not begun."""
        return list(self._jobs)


class GrammarManager:
    """The engine's loaded grammars, the state of each constrained sequence, and the threads that compute masks."""

    def __init__(self, backend: str) -> None:
        self._backend_name = backend
        self._fast_threads = ThreadPoolExecutor(THREADS, "masks")
        self._slow_threads = ThreadPoolExecutor(THREADS, "slow masks", initializer=lower_priority)
        self._grammars: OrderedDict[bytes, Future[LoadResult]] = OrderedDict()  # least recently used first
        self._states: WeakKeyDictionary[Sequence, GrammarState] = WeakKeyDictionary()
        self._lock = threading.RLock()  # guards those two
        self._wait_seconds = MIN_WAIT_SECONDS  # a mask that takes longer counts as slow

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Opens the backend in the background. It must be called before any grammar is loaded."""
        # Start all the fast threads now. One that a slow thread started would inherit its low priority.
        all_started = threading.Barrier(THREADS)
        for _ in range(THREADS):
            self._fast_threads.submit(all_started.wait)
        self._backend: Future[GrammarBackend] = self._fast_threads.submit(open_backend, self._backend_name, vocabulary)

    def load(self, grammar: CompiledGrammar) -> Future[LoadResult]:
        """Begins to load a grammar, unless it is among those that were used last."""
        with self._lock:
            if grammar.key not in self._grammars:
                threads = self._slow_threads if grammar.slow_to_load else self._fast_threads
                self._grammars[grammar.key] = threads.submit(self._load, grammar)
                if len(self._grammars) > MAX_LOADED_GRAMMARS:
                    self._grammars.popitem(last=False)
            self._grammars.move_to_end(grammar.key)
            return self._grammars[grammar.key]

    def compute_mask_async(self, sequence: Sequence, deliver: MaskCallback) -> None:
        """Computes one mask once its grammar has loaded. `deliver` gets it, always on another thread."""
        state = self._state_of(sequence)
        threads = self._fast_threads if state.last_mask_seconds < self._wait_seconds else self._slow_threads
        # A future keeps its callbacks, and the job refers to the future. That cycle would hold the matchers, whose size
        # the garbage collector cannot see. So the callback gives its job away.
        job = [lambda: deliver(sequence, _compute_mask(sequence, state))]
        state.loaded.add_done_callback(lambda _: threads.submit(job.pop()))

    def compute_masks(
        self, sequences: list[Sequence], step_seconds: float, deliver: MaskCallback
    ) -> list[tuple[Sequence, MaskResult]]:
        """Returns the masks that are ready in time for the next step. `deliver` gets each of the others later.

        `step_seconds` is the time of the last step, which sets how long the next may wait.
        """
        self._wait_seconds = min(max(MIN_WAIT_SECONDS, WAIT_FRACTION * step_seconds), MAX_WAIT_SECONDS)
        fast_jobs = []
        for sequence in sequences:
            state = self._state_of(sequence)
            if state.last_mask_seconds < self._wait_seconds and (state.matcher or state.loaded.done()):
                fast_jobs.append((sequence, state))
            else:
                self.compute_mask_async(sequence, deliver)

        batch = _MaskBatch(fast_jobs, deliver)
        self._fast_threads.submit(batch.compute)
        ready = batch.collect(self._wait_seconds)
        for sequence, _ in batch.take_unstarted():  # they must not queue behind the one that is late
            self.compute_mask_async(sequence, deliver)
        return ready

    def _state_of(self, sequence: Sequence) -> GrammarState:
        with self._lock:
            state = self._states.get(sequence)
            if state is None:
                assert sequence.request.grammar is not None
                state = GrammarState(self.load(sequence.request.grammar))
                self._states[sequence] = state
            return state

    def _load(self, grammar: CompiledGrammar) -> LoadResult:
        try:
            matcher = self._backend.result().load(grammar.source)
            return matcher, matcher.next_token_mask()
        except GrammarError as error:
            return Failure(400, f"the grammar cannot be loaded: {error}")


def _compute_mask(sequence: Sequence, state: GrammarState) -> MaskResult:
    """Advances a sequence's matcher past its new tokens, and returns the mask for its next one.

    A sequence that was handed over or resumed catches up here, since its position follows from its tokens alone.
    """
    started_at = time.thread_time()
    try:
        loaded = state.loaded.result()
        if isinstance(loaded, Failure):
            return loaded
        start_matcher, mask = loaded
        if sequence.num_output_tokens and not sequence.finished:
            if state.matcher is None:
                state.matcher = start_matcher.copy()
            for token in sequence.token_ids[len(sequence.request.prompt) + state.num_accepted_tokens :]:
                state.matcher.accept_token(token)
            state.num_accepted_tokens = sequence.num_output_tokens
            mask = state.matcher.next_token_mask()
    except GrammarError as error:
        return Failure(400, f"the grammar failed at token {sequence.num_output_tokens}: {error}")
    except BaseException as error:  # a future would keep it quiet, and the sequence would wait for ever
        crash(error)
    state.last_mask_seconds = time.thread_time() - started_at

    params = sequence.request.params
    if sequence.num_output_tokens < params.min_new_tokens:
        return _without_tokens(mask, params.stop_token_ids)
    return mask


def _without_tokens(mask: bytes, token_ids: tuple[int, ...]) -> bytes:
    """The mask with these tokens forbidden, unless it allows nothing else."""
    if not any(mask[token // 8] & (1 << token % 8) for token in token_ids):
        return mask
    narrowed = bytearray(mask)
    for token in token_ids:
        narrowed[token // 8] &= ~(1 << token % 8)
    allows_nothing = narrowed == bytes(len(narrowed))
    return mask if allows_nothing else bytes(narrowed)
