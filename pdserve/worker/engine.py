"""A model of one rank with its pool and core, stepped by the caller's own thread. For benchmarks and tests."""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pdserve.config import WorkerConfig
from pdserve.handover.actions import Action
from pdserve.kernels.interface import Limits
from pdserve.parallel.place import Place
from pdserve.rank.orders import Drawn
from pdserve.rank.runner import Runner
from pdserve.rank.share import enter_device, load_share
from pdserve.rank.timeline import mark
from pdserve.scheduler import Step
from pdserve.state.pool import Pool
from pdserve.worker.sizing import size
from pdserve.worker.work import work_for


class Engine:
    def __init__(self, config: WorkerConfig, folder: Path, model_config: dict[str, Any]) -> None:
        device = enter_device(config, 0)
        self.model, loaded = load_share(config, folder, model_config, Place(), device)
        self.sizing = size(config, [loaded])
        self.pool, self.core = Pool(self.sizing.layout, device=device), self.sizing.core()
        limits = Limits(*self.sizing.prepare.limits)
        self.runner = Runner(self.model.decoder, self.pool, limits, graphs=self.sizing.graphs)
        self._flights: deque[tuple[Step, Callable[[], Drawn], Callable[[], None]]] = deque()

    def step(self) -> list[Action] | None:
        """Finish one step. None if there is nothing to compute."""
        while len(self._flights) < self.core.scheduler.depth and (step := self.core.next_step(0.0)) is not None:
            work = work_for(step, self.pool.layout.page_size)
            self._flights.append((step, self.runner.draw(work, self.runner.launch(work)), mark(self.pool.device)))
        if not self._flights:
            return None
        step, collect, wait = self._flights.popleft()
        wait()
        drawn = collect()
        self.core.finish_step(step, drawn.tokens, 0.0, drawn.scores)
        return self.core.settle(0.0)
