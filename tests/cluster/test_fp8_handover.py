"""Hand-overs of an FP8 KV cache that has the checkpoint's scales."""

import pytest
import torch

from tests.support import ranges
from tests.support.cluster import at_once, body
from tests.support.engine import generate, load
from tests.support.families import CASES
from tests.support.kv_scales import KEY_SCALE, VALUE_SCALE, add_kv_scales
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases

PROMPTS = [prompt(length) for length in (5, 16, 17, 150)]


def scaled_checkpoint(folder, case):
    """Without its scales, FP8 would hold neither the keys nor the values of one that has a k_proj and a v_proj."""
    family, changes = CASES[case]
    save_tiny(folder, family, tokenizer=True, **changes)
    if family.startswith("deepseek"):
        return add_kv_scales(folder)
    ranges.rescale(folder, {"k_proj": 12, "q_proj": -12, "v_proj": -14, "o_proj": 14})
    return add_kv_scales(folder, KEY_SCALE * 2**12, VALUE_SCALE * 2**-14)


def logprobs_of(result):
    return [entry[0] for entry in result["meta_info"]["output_token_logprobs"]]


@pytest.mark.matrix
def test_two_fp8_pools_give_the_answers_of_one_worker(servers, tmp_path):
    folder = scaled_checkpoint(tmp_path, "mistral with some windows")
    flags = {"dtype": "float32", "kv_cache_dtype": "fp8", "attention_backend": "cpu"}
    cluster = servers.cluster(folder, prefill={"page_size": 5, "chunked_prefill_size": 33}, **flags)
    results = at_once(cluster.generate, [body(ids) for ids in PROMPTS])
    for result, tokens in zip(results, generate(load(folder, **flags), PROMPTS, 8), strict=True):
        assert result["output_ids"] == [token.id for token in tokens]
        assert logprobs_of(result) == pytest.approx([token.logprob for token in tokens], abs=1e-6)
    cluster.wait_idle()


@pytest.mark.parametrize(
    "case",
    cases(
        ("llama", {"page_size": 5}, {"kv_cache_dtype": "fp8"}),
        rest=[
            ("mistral with some windows", {"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "bfloat16", "pp_size": 2}),
            ("llama", {"tp_size": 2}, {"kv_cache_dtype": "fp8", "tp_size": 2}),
            ("deepseek_v3", {"kv_cache_dtype": "float16", "pp_size": 2}, {"kv_cache_dtype": "fp8"}),
        ],
    ),
    ids=str,
)
def test_a_wider_pool_applies_the_scales_on_the_way_to_or_from_an_fp8_pool(servers, tmp_path, case):
    model, prefill, decode = case
    folder = scaled_checkpoint(tmp_path, model)
    cluster = servers.cluster(folder, prefill, decode, dtype="float32", attention_backend="cpu")
    oracle = Oracle(folder)
    errors = []
    for ids, result in zip(PROMPTS, at_once(cluster.generate, [body(ids) for ids in PROMPTS]), strict=True):
        output = result["output_ids"]
        errors.append(torch.tensor(logprobs_of(result)) - oracle.logprobs(ids, output)[range(len(output)), output])
    assert 1e-3 < torch.cat(errors).abs().mean() < 0.2
    assert all(", as float8_e4m3fn" in worker.log for worker in (cluster.prefill, cluster.decode))
    cluster.wait_idle()
