"""Keeps the workers of `pdserve up` running."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pdserve.cli.children import ChildWorker
from pdserve.errors import StartupError

if TYPE_CHECKING:
    from router.workers.registry import WorkerRegistry

log = logging.getLogger(__name__)

FIRST_DELAY_SECONDS = 1.0  # before a restart. It doubles with each crash in a row.
MAX_DELAY_SECONDS = 60.0
STABLE_SECONDS = 60.0  # of serving, after which a crash counts as the first again
MAX_FAILED_STARTS = 4  # in a row, after which nobody waits for that worker, though it is still tried
ABSENCE_SECONDS = 10.0  # for which the balancer outlives the last worker that others started, in case that comes back
POLL_SECONDS = 0.1


@dataclass(eq=False)
class SupervisedWorker:
    """One of the workers that `up` was asked for, over all its restarts."""

    spawn: Callable[[], Awaitable[ChildWorker]]
    child: ChildWorker | None = None
    ready_at: float = math.inf  # when this child first served
    has_served: bool = False  # this child, or an earlier one
    restart_at: float = math.inf
    delay: float = 0  # before the last restart
    failed_starts: int = 0


class Supervisor:
    def __init__(self, fleet: "WorkerRegistry", spawners: Sequence[Callable[[], Awaitable[ChildWorker]]]) -> None:
        self._fleet = fleet
        self._slots = [SupervisedWorker(spawn) for spawn in spawners]
        self._last_end = ""  # why the child that ended last did
        self._last_answer = time.monotonic()  # of any worker

    @property
    def children(self) -> list[ChildWorker]:
        return [slot.child for slot in self._slots if slot.child is not None]

    async def run(self, stopped: asyncio.Future[None], url: str) -> None:
        """Until `stopped` is done. Raises StartupError if a worker fails its first start, or none is left to serve."""
        roster = self._fleet.model_index
        roster.starting = True
        for slot in self._slots:
            slot.child = await slot.spawn()
        while not stopped.done():
            for slot in self._slots:
                await self._tend(slot)
            if roster.starting and all(slot.has_served for slot in self._slots):
                roster.starting = False
                log.info("the cluster is ready on %s", url)
            roster.restarting = not self._fleet.draining and any(map(self._is_coming_back, self._slots))
            if not self._fleet.draining and not self._can_serve():
                await self.stop_children()
                draining = asyncio.create_task(self._fleet.drain())  # so that open requests get their errors
                await asyncio.wait([draining, stopped], return_when=asyncio.FIRST_COMPLETED)
                raise StartupError(f"no worker is left: {self._last_end}")
            await asyncio.wait([stopped], timeout=POLL_SECONDS)

    async def drain_children(self) -> None:
        await asyncio.gather(*(child.drain() for child in self.children))

    async def stop_children(self) -> None:
        await asyncio.gather(*(child.stop() for child in self.children))

    async def _tend(self, slot: SupervisedWorker) -> None:
        now, child = time.monotonic(), slot.child
        if child is None:
            if now >= slot.restart_at and not self._fleet.draining:
                await self._restart(slot)
        elif child.ended.done():
            await self._handle_end(slot, child)
        elif slot.ready_at == math.inf and self._serves(child):
            slot.ready_at, slot.failed_starts, slot.has_served = now, 0, True

    async def _handle_end(self, slot: SupervisedWorker, child: ChildWorker) -> None:
        slot.child, self._last_end = None, child.ended.result()
        if not slot.has_served:
            await self.stop_children()  # before the balancer, or they would miss it and say so
            raise StartupError(self._last_end)
        for worker in list(self._fleet.workers.values()):
            if worker.pid == child.process.pid:
                self._fleet.remove(worker)  # a successor has another port
        if child.crashed and not self._fleet.draining:
            self._schedule_restart(slot)
        else:
            log.log(logging.ERROR if child.crashed else logging.INFO, "%s", self._last_end)
        slot.ready_at = math.inf

    def _schedule_restart(self, slot: SupervisedWorker) -> None:
        now = time.monotonic()
        if slot.ready_at == math.inf:
            slot.failed_starts += 1
        elif now - slot.ready_at >= STABLE_SECONDS:
            slot.delay = 0
        slot.delay = min(max(2 * slot.delay, FIRST_DELAY_SECONDS), MAX_DELAY_SECONDS)
        log.error("%s. It is started again in %g s.", self._last_end.removesuffix("."), slot.delay)
        slot.restart_at = now + slot.delay

    async def _restart(self, slot: SupervisedWorker) -> None:
        slot.restart_at = math.inf
        try:
            slot.child = await slot.spawn()
        except OSError as error:  # such as too little memory to fork
            self._last_end = f"cannot start a worker: {error}"
            self._schedule_restart(slot)

    def _serves(self, child: ChildWorker) -> bool:
        return any(w.pid == child.process.pid and w.status == "ok" for w in self._fleet.workers.values())

    def _is_coming_back(self, slot: SupervisedWorker) -> bool:
        loading = slot.child is not None and slot.ready_at == math.inf
        return (loading or slot.restart_at < math.inf) and slot.failed_starts < MAX_FAILED_STARTS

    def _can_serve(self) -> bool:
        """Whether any worker serves or is expected to, be it a child or one that registered."""
        if any(slot.ready_at < math.inf or self._is_coming_back(slot) for slot in self._slots):
            self._last_answer = time.monotonic()
            return True
        others = [worker for worker in self._fleet.workers.values() if worker.pid is None]
        if any(worker.reachable for worker in others):
            self._last_answer = time.monotonic()
        return bool(others) and time.monotonic() - self._last_answer < ABSENCE_SECONDS
