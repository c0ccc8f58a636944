"""Joins each replica's pure core to its ranks. Events come from steps, transfers, and the event loop that does all I/O.

One lock guards the cores, and nobody computes or waits while holding it. So a grant or a commit
is handled in the middle of a long step, and a step never waits for the network.
"""

import asyncio
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from pdserve.engine.core import EngineCore
from pdserve.engine.executor import Executor
from pdserve.engine.step_builder import build_step_input
from pdserve.errors import Failure
from pdserve.grammars.masks import GrammarManager
from pdserve.handover.protocol.actions import AbandonAction, Action, VerifyAction, WriteAction
from pdserve.ipc.messages import ReplicaLoad
from pdserve.runner import commands as o
from pdserve.scheduler import SchedulerOutput, Sequence
from pdserve.system.processes import crash

MIN_TIMED_PREFILL_TOKENS = 32  # a step with fewer prompt tokens says little about their cost
PREFILL_RATE_DECAY = 0.9


@dataclass(eq=False)
class Replica:
    core: EngineCore
    executor: Executor
    steps_in_flight: int = 0  # in flight
    oldest_step_since: float = 0.0  # when the oldest of them became the oldest
    busy_seconds: float = 0.0  # seconds with a step in flight, up to then
    awaiting_masks: bool = False  # between two steps, while the masks for the second are computed


PerformActions = Callable[[list[tuple[Replica, Action]], list[ReplicaLoad]], None]


class EngineLoop:
    def __init__(
        self,
        replicas: list[Replica],
        page_size: int,
        perform: PerformActions,
        guides: GrammarManager,
        *,
        lockstep: bool,
    ) -> None:
        """`perform` gets the actions that need I/O, in order, on the event loop.

        Replicas that share their experts go in lockstep: when one has a step, all take one, even if it is empty.
        """
        self.replicas, self._page_size, self._perform = replicas, page_size, perform
        self._guides = guides
        self._teams = [replicas] if lockstep else [[replica] for replica in replicas]
        self._events, self._lock = asyncio.get_running_loop(), threading.Lock()
        self._writes: dict[WriteAction, int] = {}
        self._numbers = itertools.count()
        self._outbox: list[tuple[Replica, Action]] = []
        self._flush_due = False
        self._prefilled = (0.0, 0.0)  # tokens and seconds, of which the older count less
        self.sent_by_backend: dict[
            str, tuple[int, float]
        ] = {}  # replaced whole, since the event loop reads it without the lock

    @property
    def prefill_rate(self) -> float | None:
        tokens, seconds = self._prefilled
        return tokens / seconds if seconds else None

    def oldest_step_seconds(self, now: float) -> float:
        return max(
            (now - replica.oldest_step_since for replica in self.replicas if replica.steps_in_flight), default=0.0
        )

    def busy_seconds(self, now: float) -> float:
        return sum(
            each.busy_seconds + (now - each.oldest_step_since if each.steps_in_flight else 0) for each in self.replicas
        ) / len(self.replicas)

    @contextmanager
    def event(self) -> Iterator[float]:
        """Hold the cores for one event, which happens at the time that this yields."""
        with self._lock:
            now = time.monotonic()
            try:
                yield now
                self._dispatch(now)
            except Exception as error:
                crash(error)

    def _dispatch(self, now: float) -> None:
        for team in self._teams:
            for replica in team:
                self._act(replica, now)
            while all(
                replica.steps_in_flight < replica.core.scheduler.max_steps_in_flight and not replica.awaiting_masks
                for replica in team
            ):
                if not any(steps := [replica.core.schedule(now) for replica in team]):
                    break
                for replica, step in zip(team, steps, strict=True):
                    self._launch(replica, step or SchedulerOutput(), now)
        # Sending would compete with the masks for the GIL and a core. It can overlap the next step instead.
        if not self._flush_due and not any(replica.awaiting_masks for replica in self.replicas):
            self._flush_due = True
            self._events.call_soon_threadsafe(self._flush)

    def _launch(self, replica: Replica, step: SchedulerOutput, now: float) -> None:
        self._act(replica, now)  # a rank must know of a step's writes before it begins
        replica.oldest_step_since, replica.steps_in_flight = (
            replica.oldest_step_since if replica.steps_in_flight else now,
            replica.steps_in_flight + 1,
        )
        replica.executor.execute_model(
            build_step_input(step, self._page_size), partial(self._drawn, replica, step, now)
        )

    def _act(self, replica: Replica, now: float) -> None:
        for action in replica.core.drain_actions(now):
            match action:
                case WriteAction(session, _, source, destination, ready):
                    number = self._writes[action] = next(self._numbers)
                    order = o.StartWrite(number, session.number, source, destination, ready)
                    replica.executor.collective_rpc(order, partial(self._written, replica, action))
                case AbandonAction(write):
                    replica.executor.broadcast(o.AbandonWrite(self._writes[write]))
                case VerifyAction(session, _, granted, parts, last):
                    check = o.VerifyChecksums(session.number, granted, parts, last)
                    replica.executor.collective_rpc(check, partial(self._checked, replica, action))
                case _:
                    self._outbox.append((replica, action))
        for sequence in _take(replica.core.scheduler.awaiting_mask):
            self._guides.compute_mask_async(sequence, partial(self._masked, replica))

    def _flush(self) -> None:
        with self._lock:
            actions, self._outbox, self._flush_due = self._outbox, [], False
            loads = [replica.core.load() for replica in self.replicas]
        self._perform(actions, loads)

    def _drawn(self, replica: Replica, step: SchedulerOutput, launched: float, drawn: o.StepOutput) -> None:
        with self.event() as now:
            if (tokens := step.num_tokens) - len(step.scheduled) >= MIN_TIMED_PREFILL_TOKENS:
                self._prefilled = (
                    PREFILL_RATE_DECAY * self._prefilled[0] + tokens,
                    PREFILL_RATE_DECAY * self._prefilled[1] + now - replica.oldest_step_since,
                )
            replica.busy_seconds += now - replica.oldest_step_since
            replica.oldest_step_since, replica.steps_in_flight = now, replica.steps_in_flight - 1
            replica.core.update_from_output(step, drawn.tokens, now, drawn.prompt_logprobs)
            replica.awaiting_masks = bool(unmasked := _take(replica.core.scheduler.awaiting_mask))
        if unmasked:
            masks = self._guides.compute_masks(unmasked, now - launched, partial(self._masked, replica))
            with self.event() as now:
                replica.awaiting_masks = False
                for sequence, mask in masks:
                    replica.core.set_grammar_mask(sequence, mask, now)

    def _masked(self, replica: Replica, sequence: Sequence, mask: bytes | Failure) -> None:
        with self.event() as now:
            replica.core.set_grammar_mask(sequence, mask, now)

    def _written(self, replica: Replica, write: WriteAction, answers: list[o.TransferResult]) -> None:
        parts = [part for done in answers for part in done.parts] if all(done.intact for done in answers) else None
        nbytes, seconds = sum(done.nbytes for done in answers), max(done.seconds for done in answers)
        with self.event() as now:
            del self._writes[write]
            replica.core.sender.on_write_drained(write, parts, nbytes, now)
            if parts is not None:
                before = self.sent_by_backend.get(write.session.backend, (0, 0.0))
                self.sent_by_backend = self.sent_by_backend | {
                    write.session.backend: (before[0] + nbytes, before[1] + seconds)
                }

    def _checked(self, replica: Replica, verify: VerifyAction, answers: list[o.TransferResult]) -> None:
        intact, nbytes = all(done.intact for done in answers), sum(done.nbytes for done in answers)
        with self.event() as now:
            replica.core.receiver.on_verified(verify, intact, nbytes, now)


def _take(sequences: list[Sequence]) -> list[Sequence]:
    taken, sequences[:] = list(sequences), []
    return taken
