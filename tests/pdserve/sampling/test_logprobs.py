"""A prompt's logprobs, through the scheduler and the kernels."""

import pytest
import torch

from pdserve.ipc.request import EngineRequest
from pdserve.sampling.params import PACKED_LOGPROB, SamplingParams
from tests.support import capturing
from tests.support.engine import generate, load, skip_interpreted_kernel_check
from tests.support.families import CASES
from tests.support.gpu import ON_GPU, TRITON
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases


def assert_prompt_logprobs(engine, oracle, prompts, new_tokens):
    """Each of `prompts` has its tokens, and the position from which it gets logprobs or None."""
    for number, (ids, start) in enumerate(prompts):
        params = SamplingParams(new_tokens, top_logprobs=2, logprob_ids=(9, 3), prompt_logprobs_from=start)
        engine.core.handle_command(EngineRequest(number, ids, params, 0), 0.0)
    stats = {
        out.request_id: out.prefill_stats for outputs in iter(engine.step, None) for out in outputs if out.prefill_stats
    }
    for number, (ids, start) in enumerate(prompts):
        if start in (None, len(ids)):
            assert not stats[number].prompt_logprobs
            continue
        tokens, values = (
            torch.tensor(list(PACKED_LOGPROB.iter_unpack(stats[number].prompt_logprobs))).view(-1, 5, 2).unbind(2)
        )
        expected = oracle.logprobs(ids[:start], ids[start:])
        assert (tokens[:, 0].tolist(), tokens[:, 3:].unique(dim=0).tolist()) == (ids[start:], [[9, 3]])
        torch.testing.assert_close(values, expected.gather(1, tokens.long()), atol=1e-3, rtol=0)
        torch.testing.assert_close(values[:, 1:3], expected.topk(2).values, atol=1e-3, rtol=0)
    return stats


@pytest.mark.parametrize("case", cases("llama", "granitemoehybrid", rest=["gpt_oss", "qwen3_next", "deepseek_v32"]))
def test_they_equal_transformers_across_chunks_neighbours_and_the_cache(tmp_path, case):
    family, changes = CASES[case]
    engine = load(save_tiny(tmp_path, family, **changes), dtype="float32", chunked_prefill_size=200, page_size=8)
    long = prompt(400)
    generate(engine, [long[:170]], 1)
    prompts = [
        (long, 170),
        (long, 1),
        (prompt(1), 1),
        (prompt(2), 1),
        (prompt(50), None),
        (prompt(129), 1),
        (long, 399),
    ]
    assert assert_prompt_logprobs(engine, Oracle(tmp_path), prompts, 3)[0].cached_tokens == 168


def test_a_prompt_that_is_preempted_halfway_gets_its_logprobs_once(tmp_path):
    small = {"max_total_tokens": 64, "page_size": 2, "chunked_prefill_size": 2, "num_reserved_decode_tokens": 1}
    engine = load(save_tiny(tmp_path, "llama"), dtype="float32", **small)
    assert_prompt_logprobs(engine, Oracle(tmp_path), [(prompt(3), None), (prompt(48), 1)], 15)
    assert engine.core.scheduler.counts["preemptions"]


def test_they_hold_with_graphs_and_overlapped_steps(tmp_path, monkeypatch):
    if not ON_GPU:
        capturing.install(monkeypatch)
    skip_interpreted_kernel_check(monkeypatch)
    save_tiny(tmp_path, "llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    engine = load(tmp_path, dtype="float32", chunked_prefill_size=6, max_running_requests=4, **TRITON)
    assert_prompt_logprobs(engine, Oracle(tmp_path), [(prompt(2), 1), (prompt(11), 1), (prompt(5), 3)], 3)
