"""Drives the pure core from three threads: steps, transfers, and the event loop that does all I/O.

One lock guards the core, and nobody computes or waits while holding it. So a grant or a commit
is handled in the middle of a long step, and a step never waits for the network.
"""

import asyncio
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from pdserve.handover.actions import Abandon, Action, Session, Verify, Write
from pdserve.state.ledger import Ledger
from pdserve.worker.engine import Engine
from pdserve.worker.protocol import Load
from pdserve.worker.transfers import Transfers
from transfer_backends import Link


def crash(error: BaseException | None) -> NoReturn:
    """After a bug the ledger cannot be trusted. Dying is a failure that peers and clients know how to handle."""
    traceback.print_exception(error)
    os._exit(1)


class Loop:
    def __init__(
        self, engine: Engine, perform: Callable[[list[Action], Load], None], broken: Callable[[Session, str], None]
    ) -> None:
        """`perform` gets the actions that need I/O, in order, on the event loop."""
        self.core = engine.core
        self.links: dict[Session, Link] = {}
        self._runner, self._perform = engine.runner, perform
        self._events = asyncio.get_running_loop()
        self._changed = threading.Condition()
        self._outbox: list[Action] = []
        self._flush_due = False
        self.transfers = Transfers(
            engine.pool, ledger=self.ledger, written=self._written, broken=broken, checked=self._checked
        )

    def start(self) -> None:
        threading.Thread(target=self._step_forever, name="steps", daemon=True).start()

    @contextmanager
    def event(self) -> Iterator[float]:
        """Hold the core for one event, which happens at the time that this yields."""
        with self._changed:
            now = time.monotonic()
            try:
                yield now
                self._dispatch(now)
            except Exception as error:
                crash(error)
            if self.core.scheduler.waiting or self.core.scheduler.running:
                self._changed.notify()

    @contextmanager
    def ledger(self) -> Iterator[Ledger]:
        """Hold the core for its staging memory, on which no decision waits."""
        with self._changed:
            yield self.core.ledger

    def _step_forever(self) -> None:
        while True:
            with self._changed:
                while (step := self.core.next_step(now := time.monotonic())) is None:
                    self._changed.wait()
                self._dispatch(now)
            launched = self._runner.launch(step, self.transfers.layer_done if self.transfers.awaits_layers else None)
            tokens = self._runner.collect(step, launched)
            with self.event() as now:
                self.core.finish_step(step, tokens, now)

    def _dispatch(self, now: float) -> None:
        for action in self.core.settle(now):
            match action:
                case Write():
                    self.transfers.start(action, self.links[action.session])
                case Abandon():
                    self.transfers.abandon(action.write)
                case Verify():
                    self.transfers.verify(action)
                case _:
                    self._outbox.append(action)
        if not self._flush_due:
            self._flush_due = True
            self._events.call_soon_threadsafe(self._flush)

    def _flush(self) -> None:
        with self._changed:
            actions, self._outbox, self._flush_due = self._outbox, [], False
            load = self.core.load()
        self._perform(actions, load)

    def _written(self, write: Write, checksum: int | None, nbytes: int) -> None:
        with self.event() as now:
            self.core.sender.written(write, checksum, nbytes, now)

    def _checked(self, verify: Verify, intact: bool, nbytes: int) -> None:
        with self.event() as now:
            self.core.receiver.checked(verify, intact, nbytes, now)
