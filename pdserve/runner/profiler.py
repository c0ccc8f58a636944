"""Torch traces of a rank's steps. It is used on the thread that runs them."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from pdserve.errors import Failure, one_line
from pdserve.ipc.messages import ProfilerResult, ProfileSettings
from pdserve.runner.commands import StepInput

log = logging.getLogger(__name__)


class StepProfiler:
    def __init__(self, name: str) -> None:
        self._name = name
        self._settings: ProfileSettings | None = None
        self._trace: torch.profiler.profile | None = None
        self._steps = 0  # since it was switched on

    def switch(self, settings: ProfileSettings | None) -> ProfilerResult:
        if settings is None:
            return ProfilerResult(self._stop() if self._settings else Failure(400, "no profile is being taken"))
        if self._settings is not None:
            return ProfilerResult(Failure(400, "a profile is being taken already. Call /stop_profile first."))
        try:
            Path(settings.folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            return ProfilerResult(Failure(400, f"cannot make {settings.folder}: {error.strerror}"))
        self._settings, self._steps = settings, 0
        self._follow(settings)
        return ProfilerResult()

    @contextmanager
    def step(self, work: StepInput) -> Iterator[None]:
        if (settings := self._settings) is None:
            yield
            return
        tokens, _, _, _, lengths, *_ = work.batch
        with torch.profiler.record_function(f"step of {len(tokens)} tokens in {len(lengths)} sequences"):
            yield
        self._steps += 1
        self._follow(settings)

    def _follow(self, settings: ProfileSettings) -> None:
        if self._steps == settings.skip_steps:
            known = torch.profiler.supported_activities()
            host = torch.profiler.ProfilerActivity.CPU
            wanted = [kind for kind in known if (settings.host if kind == host else settings.device)] or [host]
            self._trace = torch.profiler.profile(
                activities=wanted, with_stack=settings.with_stack, record_shapes=settings.record_shapes
            )
            self._trace.start()
        elif self._steps == settings.skip_steps + settings.num_steps and (failure := self._stop()) is not None:
            log.error("%s", failure.message)

    def _stop(self) -> Failure | None:
        settings, trace, self._settings, self._trace = self._settings, self._trace, None, None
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
