"""Times the engine on one batch at a time, through its scheduler and sampler but with no server."""

import contextlib
import itertools
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch

from pdserve.config import WorkerConfig
from pdserve.engine.offline import OfflineEngine
from pdserve.errors import StartupError
from pdserve.ipc.messages import Cancel, Pause
from pdserve.ipc.request import EngineRequest, RequestFailed, TokenOutput
from pdserve.kernels.cpu.library import profiling_kernel_calls
from pdserve.models.loading.config import read_config
from pdserve.models.loading.hub import locate_served_model
from pdserve.sampling.params import SamplingParams

SPARE_TOKENS = 3  # so that the last timed step, and one that overlaps it, end no sequence


class BatchTiming(msgspec.Struct):
    """The times of one batch. `pdserve bench` saves these fields."""

    batch_size: int
    input_len: int
    prefill: float  # seconds, until every prompt has its first token
    steps: list[float]  # the seconds of each decode step
    outside_kernels: float | None  # as a fraction of the steps' time, if the kernels keep count

    @property
    def prefill_speed(self) -> float:
        return self.batch_size * self.input_len / self.prefill

    @property
    def decode_speed(self) -> float:
        return self.batch_size / statistics.mean(self.steps)


class OneBatch:
    """An offline engine that prefills a batch of random prompts, and then decodes all of them together."""

    def __init__(self, config: WorkerConfig) -> None:
        folder = locate_served_model(config)
        model_config = read_config(folder, config.json_model_override_args, config.context_length)
        self.engine = OfflineEngine(config, folder, model_config)
        self._ids = itertools.count()

    def time(self, batch: int, length: int, steps: int, params: SamplingParams) -> BatchTiming:
        """Times the prefill of `batch` prompts of this length, and then so many decode steps."""
        kernels = self.engine.model.decoder.kernels
        with self._requests(batch, length, steps, params) as requests:
            began = time.perf_counter()
            self._prefill(requests)
            times = [time.perf_counter()]
            kernels_before = kernels.kernel_seconds
            for _ in range(steps):
                self._step()
                times.append(time.perf_counter())
            kernels_after = kernels.kernel_seconds
        outside_kernels = None
        if steps and kernels_before is not None and kernels_after is not None:
            outside_kernels = 1 - (kernels_after - kernels_before) / (times[-1] - times[0])
        step_seconds = [end - start for start, end in itertools.pairwise(times)]
        return BatchTiming(batch, length, times[0] - began, step_seconds, outside_kernels)

    def profile(
        self, batch: int, length: int, steps: int, params: SamplingParams, folder: Path
    ) -> dict[Path, Counter[str]]:
        """A trace of the prefill and one of the steps, each with the seconds of every operation in it."""
        found: dict[Path, Counter[str]] = {}
        with self._requests(batch, length, steps, params) as requests:
            with self._traced(folder / f"prefill-{batch}x{length}.trace.json.gz", found):
                self._prefill(requests)
            with self._traced(folder / f"decode-{batch}x{length}.trace.json.gz", found):
                for _ in range(steps):
                    self._step()
        return found

    @contextlib.contextmanager
    def _traced(self, path: Path, found: dict[Path, Counter[str]]) -> Iterator[None]:
        with torch.profiler.profile() as trace, profiling_kernel_calls():
            yield
        trace.export_chrome_trace(str(path))
        on_gpu = self.engine.pool.device.type == "cuda"
        found[path] = seconds = Counter[str]()
        for row in trace.key_averages():
            if not on_gpu or row.device_type == torch.profiler.DeviceType.CUDA:
                seconds[row.key] += (row.self_device_time_total if on_gpu else row.self_cpu_time_total) / 1e6

    @contextlib.contextmanager
    def _requests(self, batch: int, length: int, steps: int, params: SamplingParams) -> Iterator[list[EngineRequest]]:
        """Requests whose prompts are new each time, and so never cached. They are cancelled on the way out."""
        core = self.engine.core
        decoder = self.engine.model.decoder
        if length + steps + SPARE_TOKENS > decoder.max_positions:
            most = decoder.max_positions - SPARE_TOKENS
            raise StartupError(f"--input-len and --output-len together may be at most {most:,} for this model")
        params = msgspec.structs.replace(params, max_new_tokens=steps + SPARE_TOKENS)
        requests = [
            EngineRequest(request_id, random.choices(range(decoder.vocab_size), k=length), params, seed=request_id)
            for request_id in itertools.islice(self._ids, batch)
        ]
        yield requests
        for request in requests:
            core.handle_command(Cancel(request.id), 0.0)
        while self.engine.step() is not None:
            pass
        core.take_actions(0.0)

    def _prefill(self, requests: list[EngineRequest]) -> None:
        """Each is paused after its first token, so that all decode together from the same length."""
        core = self.engine.core
        pause_ids: dict[int, int] = {}  # by request
        for request in requests:
            core.handle_command(request, 0.0)
        while len(pause_ids) < len(requests):
            for output in self._step():
                if output.request_id not in pause_ids:
                    pause_ids[output.request_id] = next(self._ids)
                    core.handle_command(Pause(pause_ids[output.request_id], [output.request_id]), 0.0)
        for pause_id in pause_ids.values():
            core.handle_command(Cancel(pause_id), 0.0)

    def _step(self) -> list[TokenOutput]:
        if (actions := self.engine.step()) is None:
            raise StartupError("this batch does not fit in the pool")
        for action in actions:
            if isinstance(action, RequestFailed):
                raise StartupError(action.failure.message)
        return [action for action in actions if isinstance(action, TokenOutput)]
