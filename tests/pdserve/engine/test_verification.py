"""Drafts change no bit of an answer, whether they are right or wrong."""

import pytest

from tests.support.engine import generate, load
from tests.support.families import CASES
from tests.support.models import prompt, save_tiny
from tests.support.needs import cases
from tests.support.speculation import know_answers

PROMPTS = [prompt(length) for length in (1, 7, 8, 17, 48, 100)]
KINDS = ["mistral", "gemma3_text", "deepseek_v32", "nemotron_h", "qwen3_next"]
SMALL = {"max_total_tokens": 320, "page_size": 4, "chunked_prefill_size": 48, "max_mamba_cache_size": 40}


def assert_same_with_drafts(folder, new_tokens, settings, **params):
    expected = generate(load(folder, **settings), PROMPTS, new_tokens, **params)
    engine = load(folder, speculative_algorithm="NGRAM", **settings)
    know_answers(engine, expected, params.get("num_choices", 1))
    assert generate(engine, PROMPTS, new_tokens, **params) == expected
    counts = engine.core.scheduler.counts
    assert 0 < counts["spec_accepted_tokens"] < counts["spec_draft_tokens"]
    return engine, expected


@pytest.mark.parametrize("case", cases(*KINDS, rest=[case for case in CASES if case not in KINDS]))
def test_drafts_change_no_bit_with_any_kind_of_state(tmp_path, case):
    family, changes = CASES[case]
    assert_same_with_drafts(save_tiny(tmp_path, family, **changes), 40, {"page_size": 4}, temperature=0.8, seed=3)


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
    next_turns = [ids + [token.id for token in tokens] for ids, tokens in zip(PROMPTS, answers, strict=True)]
    assert generate(engine, next_turns, 5) == generate(load(tiny), next_turns, 5)
    assert engine.core.scheduler.counts["cached_tokens"] >= sum(len(ids) - 4 for ids in next_turns)


def test_ngram_drafts_an_answer_that_it_has_given_before(tiny):
    engine = load(tiny, speculative_algorithm="NGRAM")
    first, second = (generate(engine, [prompt(20)], 100, temperature=1.0) for _ in range(2))
    assert first == second == generate(load(tiny), [prompt(20)], 100, temperature=1.0)
    assert engine.core.scheduler.counts["spec_accepted_tokens"] > 80
