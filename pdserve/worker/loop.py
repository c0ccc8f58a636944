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

from pdserve.errors import Failure
from pdserve.handover.actions import Abandon, Action, Verify, Write
from pdserve.processes import crash
from pdserve.protocol import Load
from pdserve.rank import orders as o
from pdserve.scheduler import Sequence, Step
from pdserve.worker.core import Core
from pdserve.worker.crew import Crew
from pdserve.worker.guides import Guides
from pdserve.worker.work import work_for

TIMED_TOKENS = 32  # a step with fewer prompt tokens says little about their cost
MEMORY = 0.9


@dataclass(eq=False)
class Replica:
    core: Core
    crew: Crew
    steps: int = 0  # in flight
    since: float = 0.0  # when the oldest of them became the oldest
    busy: float = 0.0  # seconds with a step in flight, up to then
    paused: bool = False  # between two steps, while the masks for the second are computed


Perform = Callable[[list[tuple[Replica, Action]], list[Load]], None]


class Loop:
    def __init__(
        self, replicas: list[Replica], page_size: int, perform: Perform, guides: Guides, *, lockstep: bool
    ) -> None:
        """`perform` gets the actions that need I/O, in order, on the event loop.

        Replicas that share their experts go in lockstep: when one has a step, all take one, even if it is empty.
        """
        self.replicas, self._page_size, self._perform = replicas, page_size, perform
        self._guides = guides
        self._teams = [replicas] if lockstep else [[replica] for replica in replicas]
        self._events, self._lock = asyncio.get_running_loop(), threading.Lock()
        self._writes: dict[Write, int] = {}
        self._numbers = itertools.count()
        self._outbox: list[tuple[Replica, Action]] = []
        self._flush_due = False
        self._prefilled = (0.0, 0.0)  # tokens and seconds, of which the older count less
        self.sent: dict[str, tuple[int, float]] = {}  # replaced whole, since the event loop reads it without the lock

    @property
    def prefill_rate(self) -> float | None:
        tokens, seconds = self._prefilled
        return tokens / seconds if seconds else None

    def stalled(self, now: float) -> float:
        return max((now - replica.since for replica in self.replicas if replica.steps), default=0.0)

    def busy_seconds(self, now: float) -> float:
        return sum(each.busy + (now - each.since if each.steps else 0) for each in self.replicas) / len(self.replicas)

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
            while all(replica.steps < replica.core.scheduler.depth and not replica.paused for replica in team):
                if not any(steps := [replica.core.next_step(now) for replica in team]):
                    break
                for replica, step in zip(team, steps, strict=True):
                    self._launch(replica, step or Step(), now)
        # Sending would compete with the masks for the GIL and a core. It can overlap the next step instead.
        if not self._flush_due and not any(replica.paused for replica in self.replicas):
            self._flush_due = True
            self._events.call_soon_threadsafe(self._flush)

    def _launch(self, replica: Replica, step: Step, now: float) -> None:
        self._act(replica, now)  # a rank must know of a step's writes before it begins
        replica.since, replica.steps = replica.since if replica.steps else now, replica.steps + 1
        replica.crew.step(work_for(step, self._page_size), partial(self._drawn, replica, step, now))

    def _act(self, replica: Replica, now: float) -> None:
        for action in replica.core.settle(now):
            match action:
                case Write(session, _, source, destination, ready):
                    number = self._writes[action] = next(self._numbers)
                    order = o.Send(number, session.number, source, destination, ready)
                    replica.crew.ask(order, partial(self._written, replica, action))
                case Abandon(write):
                    replica.crew.tell(o.Abandon(self._writes[write]))
                case Verify(session, _, granted, parts, last):
                    check = o.Check(session.number, granted, parts, last)
                    replica.crew.ask(check, partial(self._checked, replica, action))
                case _:
                    self._outbox.append((replica, action))
        for sequence in _take(replica.core.scheduler.unmasked):
            self._guides.later(sequence, partial(self._masked, replica))

    def _flush(self) -> None:
        with self._lock:
            actions, self._outbox, self._flush_due = self._outbox, [], False
            loads = [replica.core.load() for replica in self.replicas]
        self._perform(actions, loads)

    def _drawn(self, replica: Replica, step: Step, launched: float, drawn: o.Drawn) -> None:
        with self.event() as now:
            if (tokens := step.tokens) - len(step.entries) >= TIMED_TOKENS:
                self._prefilled = (
                    MEMORY * self._prefilled[0] + tokens,
                    MEMORY * self._prefilled[1] + now - replica.since,
                )
            replica.busy += now - replica.since
            replica.since, replica.steps = now, replica.steps - 1
            replica.core.finish_step(step, drawn.tokens, now, drawn.scores)
            replica.paused = bool(unmasked := _take(replica.core.scheduler.unmasked))
        if unmasked:
            masks = self._guides.soon(unmasked, now - launched, partial(self._masked, replica))
            with self.event() as now:
                replica.paused = False
                for sequence, mask in masks:
                    replica.core.masked(sequence, mask, now)

    def _masked(self, replica: Replica, sequence: Sequence, mask: bytes | Failure) -> None:
        with self.event() as now:
            replica.core.masked(sequence, mask, now)

    def _written(self, replica: Replica, write: Write, answers: list[o.Done]) -> None:
        parts = [part for done in answers for part in done.parts] if all(done.intact for done in answers) else None
        nbytes, seconds = sum(done.nbytes for done in answers), max(done.seconds for done in answers)
        with self.event() as now:
            del self._writes[write]
            replica.core.sender.written(write, parts, nbytes, now)
            if parts is not None:
                before = self.sent.get(write.session.backend, (0, 0.0))
                self.sent = self.sent | {write.session.backend: (before[0] + nbytes, before[1] + seconds)}

    def _checked(self, replica: Replica, verify: Verify, answers: list[o.Done]) -> None:
        intact, nbytes = all(done.intact for done in answers), sum(done.nbytes for done in answers)
        with self.event() as now:
            replica.core.receiver.checked(verify, intact, nbytes, now)


def _take(sequences: list[Sequence]) -> list[Sequence]:
    taken, sequences[:] = list(sequences), []
    return taken
