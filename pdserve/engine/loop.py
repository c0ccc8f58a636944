"""The engine's loop: schedule a step, run it on the ranks, and update the sequences from its output.

`EngineLoop.step` is vLLM's `EngineCore.step`, except that no thread blocks in it. The loop is driven by events: a new
request, a step's output, a hand-over message, a finished transfer. Each takes one lock, changes a core, and then starts
as many steps as may be in flight. A step's output is such an event, so steps follow one another while there is work.

Nobody computes or waits while holding that lock. So a grant or a commit is handled in the middle of a long step, and a
step never waits for the network.
"""

import asyncio
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from pdserve.engine.core import EngineCore
from pdserve.engine.executor import Executor
from pdserve.engine.grammar_manager import GrammarManager
from pdserve.engine.mask_job import MaskResult
from pdserve.engine.step_builder import StepInputBuilder, match_drafter_passes
from pdserve.handover.data.commands import AbandonWrite, StartWrite, TransferResult, VerifyChecksums
from pdserve.handover.protocol.actions import AbandonAction, Action, VerifyAction, WriteAction
from pdserve.ipc.messages import ReplicaLoad
from pdserve.runner.commands import ForgetSequences, StepOutput
from pdserve.scheduler import SchedulerOutput, Sequence
from pdserve.system.processes import crash

MIN_TIMED_PREFILL_TOKENS = 32  # a step with fewer prompt tokens says little about their cost
PREFILL_RATE_DECAY = 0.9  # how much the earlier steps still count after each one that is timed


@dataclass(eq=False)
class Replica:
    """One data-parallel copy of the model: the core that decides for it, its ranks, and its steps in flight."""

    core: EngineCore
    executor: Executor
    step_builder: StepInputBuilder = field(default_factory=StepInputBuilder)
    steps_in_flight: int = 0
    oldest_step_since: float = 0.0  # when the oldest step in flight became the oldest
    busy_seconds: float = 0.0  # with a step in flight, up to that time
    awaiting_masks: bool = False  # between two steps, while the grammar masks for the second are computed

    @property
    def can_start_step(self) -> bool:
        return self.steps_in_flight < self.core.scheduler.max_steps_in_flight and not self.awaiting_masks

    def oldest_step_seconds(self, now: float) -> float:
        return now - self.oldest_step_since if self.steps_in_flight else 0.0

    def note_step_started(self, now: float) -> None:
        if not self.steps_in_flight:
            self.oldest_step_since = now
        self.steps_in_flight += 1

    def note_step_finished(self, now: float) -> float:
        """Returns the seconds for which that step was the oldest."""
        seconds = now - self.oldest_step_since
        self.busy_seconds += seconds
        self.oldest_step_since = now
        self.steps_in_flight -= 1
        return seconds


PerformActions = Callable[[list[tuple[Replica, Action]], list[ReplicaLoad]], None]


class EngineLoop:
    """Joins each replica's pure core to its ranks. Whoever touches a core does so within `event`."""

    def __init__(
        self, replicas: list[Replica], perform: PerformActions, grammars: GrammarManager, *, lockstep: bool
    ) -> None:
        """`perform` gets the actions that need I/O, in order, on the event loop, with each replica's load.

        Replicas that share their experts go in `lockstep`: when one has a step, all take one, even if it is empty.
        """
        self.replicas = replicas
        self._perform = perform
        self._grammars = grammars
        self._lockstep_groups = [replicas] if lockstep else [[replica] for replica in replicas]
        self._event_loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._write_ids: dict[WriteAction, int] = {}  # of the writes in flight
        self._next_write_ids = itertools.count()
        self._outbox: list[tuple[Replica, Action]] = []
        self._flush_scheduled = False

        # The event loop reads these without the lock, so each is replaced whole.
        self._prefill_totals = (0.0, 0.0)  # tokens and seconds, of which the older count less
        self.sent_by_backend: dict[str, tuple[int, float]] = {}  # bytes, and seconds for which they were in flight

    def step(self, replicas: list[Replica], now: float) -> bool:
        """Starts one step on replicas that step together. Returns False if none of them has anything to compute."""
        # 1. Schedule. If any replica has drafts to draw, the step is only for that.
        scheduled = [replica.core.scheduler.schedule_drafting(now) for replica in replicas]
        if not any(scheduled):
            scheduled = [replica.core.schedule(now) for replica in replicas]
        if not any(scheduled):
            return False
        outputs = [each or SchedulerOutput() for each in scheduled]
        step_inputs = [replica.step_builder.build(each) for replica, each in zip(replicas, outputs, strict=True)]
        match_drafter_passes(step_inputs)

        # 2. Run. The ranks' output comes to `_update`, on another thread.
        for replica, scheduler_output, step_input in zip(replicas, outputs, step_inputs, strict=True):
            self._dispatch_actions(replica, now)  # a rank must know of a step's hand-over writes before it begins
            replica.note_step_started(now)
            replica.executor.execute_model(step_input, partial(self._update, replica, scheduler_output, now))
        return True

    def _update(self, replica: Replica, scheduler_output: SchedulerOutput, started: float, output: StepOutput) -> None:
        """Ends a step. Leaving its event starts the next."""
        # 3. Update.
        with self.event() as now:
            self._time_prefill(scheduler_output, replica.note_step_finished(now))
            replica.core.update_from_output(scheduler_output, output.tokens, now, output.prompt_logprobs, output.drafts)
            mask_requests = replica.core.take_mask_requests()
            replica.awaiting_masks = bool(mask_requests)

        # Sequences with a grammar need new masks. The next step waits a moment for them, outside the lock.
        if mask_requests:
            results = self._grammars.compute_masks(mask_requests, now - started, partial(self._on_mask, replica))
            with self.event() as now:
                replica.awaiting_masks = False
                for sequence, masks in results:
                    replica.core.set_grammar_masks(sequence, masks, now)

    @contextmanager
    def event(self) -> Iterator[float]:
        """Holds the cores for one event, which happens at the time that this yields. Then starts what it allows."""
        with self._lock:
            now = time.monotonic()
            try:
                yield now
                self._after_event(now)
            except Exception as error:
                crash(error)

    def _after_event(self, now: float) -> None:
        for replicas in self._lockstep_groups:
            for replica in replicas:
                self._dispatch_actions(replica, now)
            while all(replica.can_start_step for replica in replicas):
                if not self.step(replicas, now):
                    self._forget_released(replicas)
                    break
        # Sending outputs would compete with the masks for the GIL and a core. It can overlap the next step instead.
        if not self._flush_scheduled and not any(replica.awaiting_masks for replica in self.replicas):
            self._flush_scheduled = True
            self._event_loop.call_soon_threadsafe(self._flush)

    def _forget_released(self, replicas: list[Replica]) -> None:
        """Tells the ranks of idle replicas which sequences are gone. Otherwise the next step does."""
        for replica in replicas:
            if not replica.steps_in_flight and (seq_ids := replica.step_builder.take_released()):
                replica.executor.broadcast(ForgetSequences(seq_ids))

    def _dispatch_actions(self, replica: Replica, now: float) -> None:
        """Gives a core's transfer actions to its ranks, and leaves the others, which need I/O, for `_flush`."""
        executor = replica.executor
        for action in replica.core.take_actions(now):
            match action:
                case WriteAction(session, _, source, destination, already_computed):
                    write_id = self._write_ids[action] = next(self._next_write_ids)
                    start_write = StartWrite(write_id, session.number, source, destination, already_computed)
                    executor.collective_rpc(start_write, partial(self._on_write_drained, replica, action))
                case AbandonAction(write):
                    executor.broadcast(AbandonWrite(self._write_ids[write]))
                case VerifyAction(session, _, granted, parts, last):
                    verify = VerifyChecksums(session.number, granted, parts, last)
                    executor.collective_rpc(verify, partial(self._on_verified, replica, action))
                case _:
                    self._outbox.append((replica, action))
        for request in replica.core.take_mask_requests():
            self._grammars.compute_mask_async(request, partial(self._on_mask, replica))

    def _flush(self) -> None:
        """On the event loop: performs the actions that have gathered, such as sending tokens to the HTTP process."""
        with self._lock:
            actions = self._outbox
            self._outbox = []
            self._flush_scheduled = False
            loads = [replica.core.load() for replica in self.replicas]
        self._perform(actions, loads)

    def _on_mask(self, replica: Replica, sequence: Sequence, masks: MaskResult) -> None:
        with self.event() as now:
            replica.core.set_grammar_masks(sequence, masks, now)

    def _on_write_drained(self, replica: Replica, write: WriteAction, results: list[TransferResult]) -> None:
        """Every rank has finished its part of a hand-over write, or given up on it."""
        intact = all(result.intact for result in results)
        landed = [part for result in results for part in result.ranges] if intact else None
        nbytes = sum(result.nbytes for result in results)
        seconds = max(result.seconds for result in results)
        with self.event() as now:
            del self._write_ids[write]
            replica.core.sender.on_write_drained(write, landed, nbytes, now)
            if intact:
                backend = write.session.backend
                total_bytes, total_seconds = self.sent_by_backend.get(backend, (0, 0.0))
                self.sent_by_backend = self.sent_by_backend | {backend: (total_bytes + nbytes, total_seconds + seconds)}

    def _on_verified(self, replica: Replica, verify: VerifyAction, results: list[TransferResult]) -> None:
        """Every rank has compared the checksums of the state that it received."""
        intact = all(result.intact for result in results)
        nbytes = sum(result.nbytes for result in results)
        with self.event() as now:
            replica.core.receiver.on_verified(verify, intact, nbytes, now)

    def _time_prefill(self, scheduler_output: SchedulerOutput, seconds: float) -> None:
        num_tokens = scheduler_output.num_tokens
        if num_tokens - scheduler_output.num_drafts - len(scheduler_output.scheduled) >= MIN_TIMED_PREFILL_TOKENS:
            total_tokens, total_seconds = self._prefill_totals
            self._prefill_totals = (
                PREFILL_RATE_DECAY * total_tokens + num_tokens,
                PREFILL_RATE_DECAY * total_seconds + seconds,
            )

    @property
    def prefill_rate(self) -> float | None:
        """Prompt tokens a second, over the last steps that had many."""
        tokens, seconds = self._prefill_totals
        return tokens / seconds if seconds else None

    def oldest_step_seconds(self, now: float) -> float:
        """How long the oldest step of any replica has taken so far. The watchdog looks at this."""
        return max(replica.oldest_step_seconds(now) for replica in self.replicas)

    def busy_seconds(self, now: float) -> float:
        """The seconds for which the average replica has had a step in flight."""
        total = sum(replica.busy_seconds + replica.oldest_step_seconds(now) for replica in self.replicas)
        return total / len(self.replicas)
