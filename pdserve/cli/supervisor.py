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
    from router.state import RouterState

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
    """Starts the workers beside a balancer, and restarts each one that crashes, ever more slowly."""

    def __init__(self, router: "RouterState", spawners: Sequence[Callable[[], Awaitable[ChildWorker]]]) -> None:
        self._router = router
        self._registry = router.registry
        self._supervised = [SupervisedWorker(spawn) for spawn in spawners]
        self._last_exit_reason = ""  # why the child that ended last did
        self._last_seen_at = time.monotonic()  # of any worker

    @property
    def children(self) -> list[ChildWorker]:
        return [supervised.child for supervised in self._supervised if supervised.child is not None]

    async def run(self, stopped: asyncio.Future[None], url: str) -> None:
        """Supervises until `stopped`. Raises StartupError if a worker fails its first start, or none is left."""
        models = self._registry.model_index
        models.starting = True
        for supervised in self._supervised:
            supervised.child = await supervised.spawn()
        while not stopped.done():
            for supervised in self._supervised:
                await self._poll(supervised)
            if models.starting and all(supervised.has_served for supervised in self._supervised):
                models.starting = False
                log.info("the cluster is ready on %s", url)
            models.restarting = not self._router.draining and any(map(self._is_coming_back, self._supervised))
            if not self._router.draining and not self._can_serve():
                await self.stop_children()
                draining = asyncio.create_task(self._router.drain())  # so that open requests get their errors
                await asyncio.wait([draining, stopped], return_when=asyncio.FIRST_COMPLETED)
                raise StartupError(f"no worker is left: {self._last_exit_reason}")
            await asyncio.wait([stopped], timeout=POLL_SECONDS)

    async def drain_children(self) -> None:
        await asyncio.gather(*(child.drain() for child in self.children))

    async def stop_children(self) -> None:
        await asyncio.gather(*(child.stop() for child in self.children))

    async def _poll(self, supervised: SupervisedWorker) -> None:
        """Restarts a worker that is due, or notes that it has ended or begun to serve."""
        now = time.monotonic()
        child = supervised.child
        if child is None:
            if now >= supervised.restart_at and not self._router.draining:
                await self._restart(supervised)
        elif child.ended.done():
            await self._handle_end(supervised, child)
        elif supervised.ready_at == math.inf and self._serves(child):
            supervised.ready_at = now
            supervised.failed_starts = 0
            supervised.has_served = True

    async def _handle_end(self, supervised: SupervisedWorker, child: ChildWorker) -> None:
        supervised.child = None
        self._last_exit_reason = child.ended.result()
        if not supervised.has_served:
            await self.stop_children()  # before the balancer, or they would miss it and say so
            raise StartupError(self._last_exit_reason)
        for worker in list(self._registry.workers.values()):
            if worker.pid == child.process.pid:
                self._registry.remove(worker)  # a successor has another port
        if child.crashed and not self._router.draining:
            self._schedule_restart(supervised)
        else:
            log.log(logging.ERROR if child.crashed else logging.INFO, "%s", self._last_exit_reason)
        supervised.ready_at = math.inf

    def _schedule_restart(self, supervised: SupervisedWorker) -> None:
        now = time.monotonic()
        if supervised.ready_at == math.inf:
            supervised.failed_starts += 1
        elif now - supervised.ready_at >= STABLE_SECONDS:
            supervised.delay = 0
        supervised.delay = min(max(2 * supervised.delay, FIRST_DELAY_SECONDS), MAX_DELAY_SECONDS)
        log.error("%s. It is started again in %g s.", self._last_exit_reason.removesuffix("."), supervised.delay)
        supervised.restart_at = now + supervised.delay

    async def _restart(self, supervised: SupervisedWorker) -> None:
        supervised.restart_at = math.inf
        try:
            supervised.child = await supervised.spawn()
        except OSError as error:  # such as too little memory to fork
            self._last_exit_reason = f"cannot start a worker: {error}"
            self._schedule_restart(supervised)

    def _serves(self, child: ChildWorker) -> bool:
        return any(worker.pid == child.process.pid and worker.healthy for worker in self._registry.workers.values())

    def _is_coming_back(self, supervised: SupervisedWorker) -> bool:
        """Whether a worker is loading or due to restart, and is still worth waiting for."""
        loading = supervised.child is not None and supervised.ready_at == math.inf
        return (loading or supervised.restart_at < math.inf) and supervised.failed_starts < MAX_FAILED_STARTS

    def _can_serve(self) -> bool:
        """Whether any worker serves or is expected to, be it a child or one that registered."""
        if any(supervised.ready_at < math.inf or self._is_coming_back(supervised) for supervised in self._supervised):
            self._last_seen_at = time.monotonic()
            return True
        others = [worker for worker in self._registry.workers.values() if worker.pid is None]
        if any(worker.reachable for worker in others):
            self._last_seen_at = time.monotonic()
        return bool(others) and time.monotonic() - self._last_seen_at < ABSENCE_SECONDS
