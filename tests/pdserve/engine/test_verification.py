"""Drafts change no bit of an answer, whether they are right or wrong."""

import pytest
import torch

from tests.support.engine import generate, load
from tests.support.families import CASES
from tests.support.models import VOCAB, prompt, save_tiny
from tests.support.needs import cases
from tests.support.quantize import edit_tensors
from tests.support.speculation import know_answers
from tests.support.transformers_models import save_shrunk

PROMPTS = [prompt(length) for length in (1, 7, 8, 17, 48, 100)]
HYBRIDS = ["nemotron_h", "qwen3_next"]
KINDS = ["mistral", "gemma3_text", "deepseek_v32", *HYBRIDS]
MORE_KINDS = ["deepseek_v3", "deepseek_v4", "llama4_text", "gpt_oss"]
SMALL = {"max_total_tokens": 320, "page_size": 4, "chunked_prefill_size": 48, "max_mamba_cache_size": 40}


def save_case(folder, case, **more_changes):
    family, changes = CASES[case]
    return save_tiny(folder, family, **changes | more_changes)


def next_turns(answers):
    return [ids + [token.id for token in tokens] for ids, tokens in zip(PROMPTS, answers, strict=True)]


def assert_same_with_drafts(folder, new_tokens, settings, prompts=PROMPTS, **params):
    expected = generate(load(folder, **settings), prompts, new_tokens, **params)
    engine = load(folder, speculative_algorithm="NGRAM", **settings)
    know_answers(engine, expected, params.get("num_choices", 1))
    assert generate(engine, prompts, new_tokens, **params) == expected
    counts = engine.core.scheduler.counts
    assert 0 < counts["spec_accepted_tokens"] < counts["spec_draft_tokens"]
    return engine, expected


@pytest.mark.parametrize("case", cases(*KINDS, rest=[case for case in CASES if case not in KINDS]))
def test_drafts_change_no_bit_with_any_kind_of_state(tmp_path, case):
    assert_same_with_drafts(save_case(tmp_path, case), 40, {"page_size": 4}, temperature=0.8, seed=3)


NUMBER_FORMATS = [
    {"dtype": "bfloat16", "kv_cache_dtype": "fp8"},
    {"dtype": "bfloat16"},
    {"dtype": "float32"},
    {"dtype": "bfloat16", "quantization": "int8"},
    {"dtype": "bfloat16", "quantization": "int4"},
    {"dtype": "float16", "quantization": "fp8"},
]
WIDE = {"hidden_size": 128, "num_attention_heads": 4}  # whole groups of a quantized weight


@pytest.mark.matrix
@pytest.mark.parametrize("settings", NUMBER_FORMATS, ids=lambda settings: " ".join(settings.values()))
@pytest.mark.parametrize("case", ["mixtral with a window", "deepseek_v32", "deepseek_v4", "qwen3_next"])
def test_drafts_change_no_bit_in_any_number_format(tmp_path, case, settings):
    folder = save_case(tmp_path, case, **WIDE, dtype=torch.bfloat16)
    assert_same_with_drafts(folder, 30, settings, temperature=0.8)


@pytest.mark.matrix
@pytest.mark.parametrize("case", ["llama", "gemma3_text", "deepseek_v32", *MORE_KINDS])
def test_drafts_change_no_bit_where_threads_share_the_keys_of_a_long_sequence(tmp_path, case):
    """Attention cuts the keys at multiples of 512, and the answer passes 1024."""
    folder = save_case(tmp_path, case, max_position_embeddings=2048)
    assert_same_with_drafts(folder, 60, {"threads": 3}, [prompt(1000)], temperature=0.8)


@pytest.mark.matrix
def test_drafts_change_no_bit_where_our_kernels_stand_in_for_all_of_transformers_layers(tmp_path):
    assert_same_with_drafts(save_shrunk(tmp_path, "llama"), 30, {"model_impl": "transformers"}, temperature=0.8)


@pytest.mark.matrix
@pytest.mark.parametrize("case", ["mistral", "deepseek_v32", *HYBRIDS, *MORE_KINDS])
def test_a_rejected_draft_whose_state_is_not_finite_spoils_nothing(tmp_path, case):
    bad_token = VOCAB - 2

    def spoil_embedding(tensors):
        (name,) = (name for name in tensors if "embed" in name)
        tensors[name][bad_token] = torch.nan
        return tensors

    folder = save_case(tmp_path, case, tie_word_embeddings=False)
    edit_tensors(folder, spoil_embedding)
    params = {"temperature": 0.8, "logit_bias": ((bad_token, -100.0),)}
    prompts = [prompt(9), prompt(30)]
    expected = generate(load(folder, page_size=4), prompts, 30, **params)
    engine = load(folder, speculative_algorithm="NGRAM", page_size=4)
    know_answers(engine, expected, wrong_tokens=[bad_token])
    assert generate(engine, prompts, 30, **params) == expected
    counts = engine.core.scheduler.counts
    assert 0 < counts["spec_accepted_tokens"] < counts["spec_draft_tokens"]


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 1.0, "top_p": 0.9, "top_k": 40, "min_p": 0.01, "num_choices": 3, "top_logprobs": 3},
        {"frequency_penalty": 0.7, "presence_penalty": 0.3},
        {"repetition_penalty": 1.3, "temperature": 0.7, "logit_bias": ((5, 2.0),), "num_choices": 2},
        {"temperature": 1.0, "stop_token_ids": tuple(range(40)), "min_new_tokens": 9},
    ],
    ids=["greedy", "sampled", "additive penalties", "repetition penalty", "stop tokens"],
)
def test_drafts_change_no_bit_under_any_sampling_parameters_or_preemption(tiny, params):
    engine, _ = assert_same_with_drafts(tiny, 100, SMALL, **params)
    assert engine.core.scheduler.counts["preemptions"] or "stop_token_ids" in params


def test_the_prefix_cache_holds_only_accepted_tokens(tiny):
    engine, answers = assert_same_with_drafts(tiny, 60, {"page_size": 4}, temperature=1.0)
    engine.core.scheduler.proposer = None
    prompts = next_turns(answers)
    assert generate(engine, prompts, 5) == generate(load(tiny), prompts, 5)
    assert engine.core.scheduler.counts["cached_tokens"] >= sum(len(ids) - 4 for ids in prompts)


@pytest.mark.parametrize("case", cases("nemotron_h", rest=["qwen3_next", "falcon_h1", "deepseek_v4"]))
def test_a_next_turn_goes_on_from_the_state_that_a_step_with_drafts_has_cached(tmp_path, case):
    """A page is longer than a draft, so no step passes two page edges, and both engines take the same snapshots."""
    folder = save_case(tmp_path, case)
    engine, answers = assert_same_with_drafts(folder, 40, {"page_size": 16}, temperature=1.0)
    engine.core.scheduler.proposer = None
    plain = load(folder, page_size=16)
    generate(plain, PROMPTS, 40, temperature=1.0)
    prompts = next_turns(answers)
    assert generate(engine, prompts, 5) == generate(plain, prompts, 5)
    assert engine.core.scheduler.counts["cached_tokens"] >= sum((len(ids) - 1) // 16 * 16 for ids in prompts)


@pytest.mark.parametrize("num_state_pages", cases(9, rest=[40]))
@pytest.mark.parametrize("case", cases("qwen3_next", rest=["nemotron_h"]))
def test_a_hybrid_with_drafts_answers_alike_under_preemption(tmp_path, case, num_state_pages):
    """A preempted sequence is recomputed by the scan, so its last bits depend on when that happens."""
    folder = save_case(tmp_path, case)
    expected = generate(load(folder, dtype="float32"), PROMPTS, 100, temperature=0.8)
    settings = SMALL | {"dtype": "float32", "max_mamba_cache_size": num_state_pages}
    engine = load(folder, speculative_algorithm="NGRAM", **settings)
    know_answers(engine, expected)
    for tokens, wanted in zip(generate(engine, PROMPTS, 100, temperature=0.8), expected, strict=True):
        assert [token.id for token in tokens] == [token.id for token in wanted]
        assert [token.logprob for token in tokens] == pytest.approx([token.logprob for token in wanted], abs=1e-3)
    counts = engine.core.scheduler.counts
    assert counts["preemptions"] and 0 < counts["spec_accepted_tokens"] < counts["spec_draft_tokens"]


def test_ngram_drafts_an_answer_that_it_has_given_before(tiny):
    engine = load(tiny, speculative_algorithm="NGRAM")
    first, second = (generate(engine, [prompt(20)], 100, temperature=1.0) for _ in range(2))
    assert first == second == generate(load(tiny), [prompt(20)], 100, temperature=1.0)
    assert engine.core.scheduler.counts["spec_accepted_tokens"] > 80
