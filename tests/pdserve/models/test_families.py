"""Small random checkpoints, saved by transformers and loaded as a user's folder."""

import pytest
import torch

from tests.support.engine import generate, load
from tests.support.models import Oracle, prompt, save_tiny


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}


ORIGINAL = {"original_max_position_embeddings": 256}
CASES = {
    "llama": ("llama", {}),
    "llama, sharded and tied": ("llama", {"shard": "100KB", "tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
    "llama in bfloat16": ("llama", {"dtype": torch.bfloat16}),
    "llama3 rope": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "linear rope": ("llama", rope("linear", factor=2.0)),
    "dynamic rope": ("llama", rope("dynamic", factor=2.0)),
    "longrope": ("llama", rope("longrope", factor=2.0, short_factor=[1.5] * 6, long_factor=[4.0] * 6, **ORIGINAL)),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 16}),
    "mistral with a window": ("mistral", {"sliding_window": 8, "head_dim": 16}),
    "qwen2": ("qwen2", {}),
    "qwen2 with windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3 with yarn": ("qwen3", {"head_dim": 16, **rope("yarn", factor=2.0, **ORIGINAL)}),
    "gpt2": ("gpt2", {}),
    "gpt2, scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50}),
}
PROMPTS = [prompt(length) for length in (1, 7, 8, 9, 15, 16, 17, 47, 48, 49, 200)]


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("case", CASES)
def test_greedy_tokens_and_logprobs_equal_those_of_transformers(tmp_path, case, kernels):
    family, changes = CASES[case]
    oracle = Oracle(save_tiny(tmp_path, family, **changes))
    engine = load(tmp_path, dtype="float32", attention_backend=kernels, chunked_prefill_size=48)
    for ids, tokens in zip(PROMPTS, generate(engine, PROMPTS, 10), strict=True):
        oracle.assert_greedy(ids, [token.id for token in tokens], [token.logprob for token in tokens])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_weights_stay_close_to_transformers(tmp_path, dtype):
    oracle, engine = Oracle(save_tiny(tmp_path, "llama", dtype=dtype)), load(tmp_path)
    assert engine.model.decoder.head.weight.dtype == dtype
    (tokens,) = generate(engine, [prompt(100)], 20)
    expected = oracle.logprobs(prompt(100), [token.id for token in tokens])
    assert [t.logprob for t in tokens] == pytest.approx(
        [float(row[t.id]) for row, t in zip(expected, tokens, strict=True)], abs=0.03
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"page_size": 1, "chunked_prefill_size": 7},
        {"page_size": 50, "threads": 3},
        {"max_running_requests": 1, "chunked_prefill_size": 1},
        {"max_total_tokens": 400},
    ],
)
def test_no_bit_of_an_answer_depends_on_batch_chunk_page_cache_or_preemption(tiny, settings):
    sampling = {"temperature": 0.9, "top_p": 0.9, "choices": 2, "seed": 5, "frequency_penalty": 0.3}
    expected, engine = (
        generate(load(tiny), PROMPTS, 150, **sampling),
        load(tiny, **{"max_total_tokens": 8000} | settings),
    )
    for _ in range(2):
        assert generate(engine, PROMPTS, 150, **sampling) == expected
    assert engine.core.scheduler.counts["cached_tokens"] or "max_total_tokens" in settings
    assert engine.core.scheduler.counts["preemptions"] or "max_total_tokens" not in settings
