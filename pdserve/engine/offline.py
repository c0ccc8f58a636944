"""A model of one rank with its pool and core, stepped by the caller's own thread. For benchmarks and tests."""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pdserve.config import WorkerConfig
from pdserve.engine.pool_sizing import size_engine
from pdserve.engine.step_builder import build_step_input
from pdserve.handover.protocol.actions import Action
from pdserve.kernels.interface import BatchLimits
from pdserve.parallel.parallel_state import ParallelState
from pdserve.runner.commands import StepOutput
from pdserve.runner.device_events import record_event
from pdserve.runner.load import load_shard, set_device
from pdserve.runner.model_runner import ModelRunner
from pdserve.scheduler import SchedulerOutput
from pdserve.state.pool import StatePool


class OfflineEngine:
    def __init__(self, config: WorkerConfig, folder: Path, model_config: dict[str, Any]) -> None:
        device = set_device(config, 0)
        self.model, loaded = load_shard(config, folder, model_config, ParallelState(), device)
        self.sizing = size_engine(config, [loaded])
        self.pool, self.core = StatePool(self.sizing.layout, device=device), self.sizing.make_core()
        limits = BatchLimits(*self.sizing.init_cache_command.limits)
        self.runner = ModelRunner(self.model.decoder, self.pool, limits, graphs=self.sizing.use_cuda_graphs)
        self._flights: deque[tuple[SchedulerOutput, Callable[[], StepOutput], Callable[[], None]]] = deque()

    def step(self) -> list[Action] | None:
        """Finish one step. None if there is nothing to compute."""
        while (
            len(self._flights) < self.core.scheduler.max_steps_in_flight
            and (step := self.core.schedule(0.0)) is not None
        ):
            work = build_step_input(step, self.pool.layout.page_size)
            self._flights.append(
                (step, self.runner.sample(work, self.runner.forward(work)), record_event(self.pool.device))
            )
        if not self._flights:
            return None
        step, collect, wait = self._flights.popleft()
        wait()
        drawn = collect()
        self.core.update_from_output(step, drawn.tokens, 0.0, drawn.prompt_logprobs)
        return self.core.drain_actions(0.0)
