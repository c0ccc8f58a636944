"""An engine in the test's own process."""

from pdserve.config import WorkerConfig
from pdserve.engine.offline import OfflineEngine
from pdserve.ipc.request import EngineRequest
from pdserve.models.loading.config import read_config
from pdserve.sampling.params import SamplingParams
from tests.support.gpu import ON_GPU


def load(folder, **settings):
    config = WorkerConfig("colocated", str(folder), **{"max_total_tokens": 2048} | settings)
    engine = OfflineEngine(config, folder, read_config(folder, context_length=config.context_length))
    engine.pool.bytes[:] = 0xFF  # NaN, so that no stray read can pass
    return engine


def generate(engine, prompts, new_tokens, seed=0, **params):
    """The tokens of each choice of each prompt."""
    settings = SamplingParams(new_tokens, **{"top_logprobs": 0} | params)
    results = {(index, choice): [] for index in range(len(prompts)) for choice in range(settings.num_choices)}
    for index, prompt in enumerate(prompts):
        engine.core.handle_command(EngineRequest(index, prompt, settings, seed), 0.0)
    for outputs in iter(engine.step, None):
        for output in outputs:
            results[output.request_id, output.choice].append(output.token)
    assert not any(allocator.num_held for allocator in engine.core.ledger.all_allocators.values())
    return list(results.values())


def skip_interpreted_kernel_check(monkeypatch):
    """For a test of something else. Under Triton's interpreter, the start-up check takes seconds."""
    if not ON_GPU:
        monkeypatch.setattr("pdserve.runner.load.check_gpu_kernels", lambda *_: {})
