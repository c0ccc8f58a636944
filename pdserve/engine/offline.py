"""An engine with one rank and no server, which the caller's own thread steps. For benchmarks and tests."""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pdserve.config import WorkerConfig
from pdserve.engine.pool_sizing import size_engine
from pdserve.engine.step_builder import StepInputBuilder
from pdserve.handover.protocol.actions import Action
from pdserve.kernels.interface import BatchLimits
from pdserve.models.drafters.files import locate_draft_files
from pdserve.parallel.parallel_state import ParallelState
from pdserve.runner.commands import StepOutput
from pdserve.runner.device_events import record_event
from pdserve.runner.load import load_shard, set_device
from pdserve.runner.model_runner import ModelRunner
from pdserve.scheduler import SchedulerOutput
from pdserve.state.pool import StatePool


class _StepInFlight(NamedTuple):
    scheduler_output: SchedulerOutput
    read_output: Callable[[], StepOutput]
    wait_for_device: Callable[[], None]


class OfflineEngine:
    """A model with its pool and core. Give `core.handle_command` requests, and call `step` until it returns None."""

    def __init__(self, config: WorkerConfig, folder: Path, model_config: dict[str, Any]) -> None:
        device = set_device(config, 0)
        draft_files = locate_draft_files(config, model_config)
        self.model, self.drafter, shard_info = load_shard(
            config, folder, model_config, draft_files, ParallelState(), device
        )
        self.sizing = size_engine(config, [shard_info])
        self.pool = StatePool(self.sizing.layout, private=True, device=device)
        self.core = self.sizing.make_core()
        self.step_builder = StepInputBuilder()
        limits = BatchLimits(**self.sizing.init_cache_command.limits)
        self.runner = ModelRunner(
            self.model.decoder, self.pool, limits, drafter=self.drafter, use_cuda_graphs=self.sizing.use_cuda_graphs
        )
        self._in_flight: deque[_StepInFlight] = deque()

    def step(self, clock: Callable[[], float] = lambda: 0.0) -> list[Action] | None:
        """`EngineLoop.step`, but waiting for the output. Returns the core's actions, or None if nothing is left.

        Only with a real `clock` do deadlines pass, and does speculation learn what drafts cost.
        """
        while len(self._in_flight) < self.core.scheduler.max_steps_in_flight:
            # 1. Schedule.
            scheduler_output = self.core.schedule(clock())
            if scheduler_output is None:
                break
            # 2. Run.
            step_input = self.step_builder.build(scheduler_output)
            read_output = self.runner.execute(step_input)
            self._in_flight.append(_StepInFlight(scheduler_output, read_output, record_event(self.pool.device)))
        if not self._in_flight:
            self.runner.forget(self.step_builder.take_released())
            return None

        # 3. Update.
        oldest = self._in_flight.popleft()
        oldest.wait_for_device()
        output = oldest.read_output()
        now = clock()
        self.core.update_from_output(oldest.scheduler_output, output.tokens, now, output.prompt_logprobs, output.drafts)
        return self.core.take_actions(now)
