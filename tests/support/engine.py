"""An engine in the test's own process."""

from pdserve.config import WorkerConfig
from pdserve.models.config import read_config
from pdserve.request import Request
from pdserve.sampling.params import SamplingParams
from pdserve.worker.engine import Engine


def load(folder, **settings):
    config = WorkerConfig("colocated", str(folder), **{"max_total_tokens": 2048} | settings)
    engine = Engine(config, folder, read_config(folder))
    engine.pool.bytes[:] = 0xFF  # NaN, so that no stray read can pass
    return engine


def generate(engine, prompts, new_tokens, seed=0, **params):
    """The tokens of each choice of each prompt."""
    settings = SamplingParams(new_tokens, **{"top_logprobs": 0} | params)
    results = {(index, choice): [] for index in range(len(prompts)) for choice in range(settings.choices)}
    for index, prompt in enumerate(prompts):
        engine.core.command(Request(index, prompt, settings, seed), 0.0)
    for outputs in iter(engine.step, None):
        for output in outputs:
            results[output.request, output.choice].append(output.token)
    assert not any(stock.held for stock in engine.core.ledger.values())
    return list(results.values())
