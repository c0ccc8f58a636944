"""Records torch profiler traces of a rank's steps, for /start_profile and /stop_profile."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from pdserve.errors import Failure, one_line
from pdserve.ipc.messages import ProfilerResult, ProfileSettings
from pdserve.kernels.cpu.library import profiling_kernel_calls
from pdserve.runner.step_input import StepInput

log = logging.getLogger(__name__)


class StepProfiler:
    """Traces a range of steps, counted from when it is switched on. It is used only on the step thread."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._settings: ProfileSettings | None = None
        self._trace: torch.profiler.profile | None = None
        self._num_steps = 0  # since it was switched on

    def switch(self, settings: ProfileSettings | None) -> ProfilerResult:
        """Switches it on with these settings, or with None off, which writes the trace."""
        if settings is None:
            return ProfilerResult(self._stop() if self._settings else Failure(400, "no profile is being taken"))
        if self._settings is not None:
            return ProfilerResult(Failure(400, "a profile is being taken already. Call /stop_profile first."))
        try:
            Path(settings.folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            return ProfilerResult(Failure(400, f"cannot make {settings.folder}: {error.strerror}"))
        self._settings = settings
        self._num_steps = 0
        self._start_or_stop_if_due(settings)
        return ProfilerResult()

    @contextmanager
    def step(self, step: StepInput) -> Iterator[None]:
        """Wraps a step, to count it and to label it in the trace."""
        settings = self._settings
        if settings is None:
            yield
            return
        if self._trace is None:  # it is one of the steps to skip
            yield
        else:
            label = f"step of {len(step.input_ids)} tokens in {len(step.seq_ids)} sequences"
            with torch.profiler.record_function(label), profiling_kernel_calls():
                yield
        self._num_steps += 1
        self._start_or_stop_if_due(settings)

    def _start_or_stop_if_due(self, settings: ProfileSettings) -> None:
        if self._num_steps == settings.skip_steps:
            host = torch.profiler.ProfilerActivity.CPU
            supported = torch.profiler.supported_activities()
            wanted = [kind for kind in supported if (settings.host if kind == host else settings.device)]
            self._trace = torch.profiler.profile(
                activities=wanted or [host], with_stack=settings.with_stack, record_shapes=settings.record_shapes
            )
            self._trace.start()
        elif self._num_steps == settings.skip_steps + settings.num_steps:
            failure = self._stop()
            if failure is not None:
                log.error("%s", failure.message)

    def _stop(self) -> Failure | None:
        """Switches it off, and writes the trace if one has begun."""
        settings = self._settings
        trace = self._trace
        self._settings = self._trace = None
        if settings is None or trace is None:
            return None
        path = Path(settings.folder, f"{time.time():.3f}-{self._name}.trace.json.gz")
        try:
            trace.stop()
            trace.export_chrome_trace(str(path))
        except (OSError, RuntimeError) as error:
            return Failure(507, f"cannot write {path}: {one_line(error)}")
        log.info("wrote %s", path)
        return None
