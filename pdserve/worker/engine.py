"""A model of one rank with its pool and core, stepped by the caller's own thread. For benchmarks and tests."""

from pathlib import Path
from typing import Any

from pdserve.config import WorkerConfig
from pdserve.handover.actions import Action
from pdserve.kernels.interface import Limits
from pdserve.parallel.place import Place
from pdserve.rank.runner import Runner
from pdserve.rank.share import load_share
from pdserve.state.pool import Pool
from pdserve.worker.sizing import size
from pdserve.worker.work import work_for


class Engine:
    def __init__(self, config: WorkerConfig, folder: Path, model_config: dict[str, Any]) -> None:
        self.model, loaded = load_share(config, folder, model_config, Place())
        self.sizing = size(config, [loaded])
        self.pool, self.core = Pool(self.sizing.layout), self.sizing.core()
        self.runner = Runner(self.model.decoder, self.pool, Limits(*self.sizing.prepare.limits))

    def step(self) -> list[Action] | None:
        """None if there is nothing to compute."""
        if (step := self.core.next_step(0.0)) is None:
            return None
        work = work_for(step, self.pool.layout.page_size)
        self.core.finish_step(step, self.runner.collect(work, self.runner.launch(work)), 0.0)
        return self.core.settle(0.0)
