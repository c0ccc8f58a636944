"""Computes each constrained sequence's next-token mask, on threads beside the engine's step loop.

The next step waits a moment for the masks that it needs. A sequence whose mask is late sits that step out, and its
further masks are computed at a low priority, with nobody waiting, until they are quick again. So a costly grammar slows
only its own request.

The masks of drafts are computed in what is left of that moment, after every sequence has its first. Those that are
late make no sequence late: it verifies fewer drafts.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakKeyDictionary

from pdserve.engine.mask_job import GrammarState, LoadResult, MaskJob, MaskResult
from pdserve.errors import Failure
from pdserve.grammars.backends import open_backend
from pdserve.grammars.errors import GrammarError
from pdserve.grammars.forced_tokens import ForcedTokenFinder
from pdserve.grammars.interface import CompiledGrammar, GrammarBackend
from pdserve.grammars.vocabulary import Vocabulary
from pdserve.scheduler import Sequence
from pdserve.scheduler.speculation.grammar_drafts import MaskRequest
from pdserve.system.processes import crash, lower_priority

MAX_LOADED_GRAMMARS = 64
THREADS = 4  # at each priority, so that one long call leaves the others going
WAIT_FRACTION = 0.1  # of the last step's time, for which the next waits for its masks
MIN_WAIT_SECONDS = 0.002
MAX_WAIT_SECONDS = 0.01

MaskCallback = Callable[[Sequence, MaskResult], None]


class _MaskBatch:
    """One step's masks, computed in turn, since waking a thread for each would cost more than most masks do."""

    def __init__(self, jobs: list[MaskJob], deliver: MaskCallback) -> None:
        # `compute` and `take_unstarted` both draw from this, so each job goes to one of them.
        self._unstarted = iter([job for job in jobs if job.needs_computing])
        self._deliver = deliver
        self._ready = [job for job in jobs if not job.needs_computing]  # have the mask for their next token
        self._is_collected = False
        self._lock = threading.Lock()  # guards those two
        self._unfinished = threading.Lock()  # held until every mask is ready
        self._unfinished.acquire()

    def compute(self) -> None:
        """Runs on a mask thread. A first mask that ends after `collect` is delivered by itself."""
        for job in self._unstarted:
            job.compute()
            with self._lock:
                is_late = self._is_collected
                if not is_late:
                    self._ready.append(job)
            if is_late:
                self._deliver(job.sequence, job.result)

        # An earlier draft is likelier to be accepted, so the sequences take turns.
        drafting = deque(self._ready)
        while drafting and not self._is_collected:
            job = drafting.popleft()
            if job.add_draft():
                drafting.append(job)
        self._unfinished.release()

    def collect(self, timeout: float) -> list[tuple[Sequence, MaskResult]]:
        """Waits for all the masks, or for so many seconds, and returns those that are ready."""
        self._unfinished.acquire(timeout=timeout)
        with self._lock:
            self._is_collected = True
        return [(job.sequence, job.result) for job in self._ready]

    def take_unstarted(self) -> list[MaskJob]:
        """Removes and returns the jobs that have not begun."""
        return list(self._unstarted)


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
        self._vocabulary = vocabulary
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

    def compute_mask_async(self, request: MaskRequest, deliver: MaskCallback) -> None:
        """Computes one sequence's mask once its grammar has loaded. `deliver` gets it, always on another thread."""
        self._submit(self._make_job(request), deliver)

    def compute_masks(
        self, requests: list[MaskRequest], step_seconds: float, deliver: MaskCallback
    ) -> list[tuple[Sequence, MaskResult]]:
        """Returns the masks that are ready in time for the next step. `deliver` gets each of the others later.

        `step_seconds` is the time of the last step, which sets how long the next may wait.
        """
        self._wait_seconds = min(max(MIN_WAIT_SECONDS, WAIT_FRACTION * step_seconds), MAX_WAIT_SECONDS)
        fast_jobs = []
        for job in map(self._make_job, requests):
            state = job.state
            is_quick = state.last_mask_seconds < self._wait_seconds and (state.matcher or state.loaded.done())
            if is_quick or not job.needs_computing:
                fast_jobs.append(job)
            else:
                self._submit(job, deliver)
        if not fast_jobs:
            return []

        batch = _MaskBatch(fast_jobs, deliver)
        self._fast_threads.submit(_run_or_crash, batch.compute)
        ready = batch.collect(self._wait_seconds)
        for job in batch.take_unstarted():  # they must not queue behind the one that is late
            self._submit(job, deliver)
        return ready

    def _make_job(self, request: MaskRequest) -> MaskJob:
        return MaskJob(request, self._state_of(request.sequence), self._wait_seconds)

    def _submit(self, job: MaskJob, deliver: MaskCallback) -> None:
        """Gives a job a thread of its own. Its sequence is missing steps, so it gets no time for drafts."""

        def compute_and_deliver() -> None:
            job.compute()
            deliver(job.sequence, job.result)

        threads = self._fast_threads if job.state.last_mask_seconds < self._wait_seconds else self._slow_threads
        # A future keeps its callbacks, and the job refers to the future. That cycle would hold the matchers, whose size
        # the garbage collector cannot see. So the callback gives its work away.
        work = [compute_and_deliver]
        job.state.loaded.add_done_callback(lambda _: threads.submit(_run_or_crash, work.pop()))

    def _state_of(self, sequence: Sequence) -> GrammarState:
        with self._lock:
            state = self._states.get(sequence)
            if state is None:
                assert sequence.request.grammar is not None
                state = GrammarState(self.load(sequence.request.grammar), ForcedTokenFinder(self._vocabulary))
                self._states[sequence] = state
            return state

    def _load(self, grammar: CompiledGrammar) -> LoadResult:
        try:
            matcher = self._backend.result().load(grammar.source)
            return matcher, matcher.next_token_mask()
        except GrammarError as error:
            return Failure(400, f"the grammar cannot be loaded: {error}")


def _run_or_crash(work: Callable[[], None]) -> None:
    try:
        work()
    except BaseException as error:  # a future would keep it quiet, and the sequence would wait for ever
        crash(error)
