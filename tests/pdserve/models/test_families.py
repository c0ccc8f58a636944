"""Small random checkpoints through the scheduler: chunks, the cache, choices and preemption."""

import pytest
import torch

from pdserve.kernels.cpu import library
from pdserve.state.layout import CacheGroup
from tests.support.engine import generate, load
from tests.support.families import CASES
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases

PROMPTS = [prompt(length) for length in (1, 7, 8, 9, 15, 16, 17, 47, 48, 49, 200)]
KINDS = ["mistral", "gemma3_text", "granitemoehybrid", "deepseek_v32"]


def saved(folder, case):
    family, changes = CASES[case]
    return save_tiny(folder, family, **changes)


@pytest.mark.parametrize("kernels", cases("cpu", rest=["reference"]))
@pytest.mark.parametrize("case", cases(*KINDS, rest=[case for case in CASES if case not in KINDS]))
def test_with_cache_hits_and_preemption_answers_equal_those_of_transformers(tmp_path, case, kernels):
    oracle, prompts = Oracle(saved(tmp_path, case)), PROMPTS
    small = {"max_total_tokens": 240, "page_size": 4, "chunked_prefill_size": 48, "max_mamba_cache_size": 24}
    engine = load(tmp_path, dtype="float32", attention_backend=kernels, **small)
    for new_tokens in (10, 5):
        answers = generate(engine, prompts, new_tokens)
        for ids, tokens in zip(prompts, answers, strict=True):
            oracle.assert_greedy(ids, [token.id for token in tokens], [token.logprob for token in tokens])
        prompts = [ids + [token.id for token in tokens] for ids, tokens in zip(prompts, answers, strict=True)][::-1]
    assert engine.core.scheduler.counts["cached_tokens"] >= 200

    for tokens in generate(engine, [prompt(9, 1)], 150, num_choices=2, temperature=1.0):
        oracle.assert_scored(prompt(9, 1), [token.id for token in tokens], [token.logprob for token in tokens])
    assert engine.core.scheduler.counts["preemptions"] or CacheGroup.FULL not in engine.pool.layout.cache_groups


@pytest.mark.parametrize("case", ["mistral", "gemma3_text"])
def test_the_window_pool_does_not_grow_with_the_context(tmp_path, case):
    folder = saved(tmp_path, case)
    short, long = (
        load(folder, context_length=n, max_total_tokens=None, max_running_requests=2, chunked_prefill_size=16)
        for n in (256, 512)
    )
    assert short.pool.layout.pages[CacheGroup.WINDOW] == long.pool.layout.pages[CacheGroup.WINDOW] < 256 // 16
    assert len(generate(long, [prompt(400)], 100)[0]) == 100


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_weights_stay_close_to_transformers(tmp_path, monkeypatch, dtype):
    # The two variants that round activations are in test_rounding.py.
    monkeypatch.setattr(library, "ISA_VARIANTS", library.ISA_VARIANTS[:-2])
    oracle, engine = Oracle(save_tiny(tmp_path, "llama", dtype=dtype)), load(tmp_path)
    assert f"torch.{engine.model.dtype}" == str(dtype)
    (tokens,) = generate(engine, [prompt(100)], 20)
    assert engine.pool.component(0).dtype == dtype
    output, tolerance = [token.id for token in tokens], 0.03
    expected = oracle.logprobs(prompt(100), output)[range(20), output]
    if dtype is torch.bfloat16:  # its pool has fewer digits, so it may err as much as transformers does in that type
        theirs = Oracle(tmp_path, dtype).logprobs(prompt(100), output)[range(20), output]
        tolerance = float((theirs - expected).abs().max())
    assert [token.logprob for token in tokens] == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize(
    "settings",
    cases(
        {"page_size": 1, "chunked_prefill_size": 7},
        {"max_total_tokens": 400},
        rest=[{"page_size": 50, "threads": 3}, {"max_running_requests": 1, "chunked_prefill_size": 1}],
    ),
)
def test_no_bit_of_an_answer_depends_on_batch_chunk_page_cache_or_preemption(tiny, settings):
    sampling = {"temperature": 0.9, "top_p": 0.9, "num_choices": 2, "seed": 5, "frequency_penalty": 0.3}
    expected, engine = (
        generate(load(tiny), PROMPTS, 150, **sampling),
        load(tiny, **{"max_total_tokens": 8000} | settings),
    )
    for _ in range(2):
        assert generate(engine, PROMPTS, 150, **sampling) == expected
    assert engine.core.scheduler.counts["cached_tokens"] or "max_total_tokens" in settings
    assert engine.core.scheduler.counts["preemptions"] or "max_total_tokens" not in settings
