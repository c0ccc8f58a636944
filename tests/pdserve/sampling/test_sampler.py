from collections import Counter

import pytest
import torch
from transformers import generation

from pdserve.kernels import choose_kernels
from pdserve.sampling.params import SampleRequest, SamplingParams
from pdserve.sampling.sampler import LONG_BIAS, SampledBatch

LOGITS = torch.tensor([[2.0, -1.0, 1.5, 0.5, 0.0, 1.0, -3.0, 1.8]])


@pytest.fixture(scope="module")
def kernels():
    return choose_kernels("cpu", 1, torch.float32, torch.float32)


def sample(kernels, logits, draws):
    return SampledBatch(kernels, logits, draws).tokens()


def draw(kernels, tokens=(7,), prompt_length=1, **params):
    (token,) = sample(
        kernels, LOGITS, [SampleRequest(0, SamplingParams(9, **params), 0, 0, len(tokens), prompt_length, tokens)]
    )
    return token


@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_draws_follow_the_distribution_that_transformers_samples_from(kernels, varied):
    params, scores = SamplingParams(1, temperature=1.4, top_k=6, top_p=0.9, min_p=0.1), LOGITS
    for warper in (
        generation.TemperatureLogitsWarper(1.4),
        generation.TopKLogitsWarper(6),
        generation.TopPLogitsWarper(0.9),
        generation.MinPLogitsWarper(0.1),
    ):
        scores = warper(None, scores)
    keys = [{"seed": 1, "choice": 0, "position": 1} | {varied: index} for index in range(1, 5001)]
    draws = [SampleRequest(0, params, key["seed"], key["choice"], key["position"], 1, []) for key in keys]
    counts, expected = Counter(token.id for token in sample(kernels, LOGITS, draws)), scores[0].softmax(0)
    assert set(counts) == set(expected.nonzero().flatten().tolist())
    assert [counts[token] / 5000 for token in range(8)] == pytest.approx(expected.tolist(), abs=0.02)


def test_frequency_and_presence_penalties_count_the_output_alone(kernels):
    assert draw(kernels, (0, 0), 2, presence_penalty=2).id == 0
    assert draw(kernels, (3, 0), presence_penalty=0.3).id == 7
    assert draw(kernels, (3, 0), frequency_penalty=0.15).id == 0
    assert draw(kernels, (3, 0, 0), frequency_penalty=0.15).id == 7


def test_the_repetition_penalty_counts_the_prompt_too(kernels):
    assert draw(kernels, (0, 7), 2, repetition_penalty=1.5).id == 2
    assert draw(kernels, (3,), repetition_penalty=1e-300, temperature=1).id == 3


def test_stop_tokens_wait_for_the_minimum_length(kernels):
    assert draw(kernels, (3, 3), min_new_tokens=2, stop_token_ids=(0,)).id == 7
    assert draw(kernels, (3, 3, 3), min_new_tokens=2, stop_token_ids=(0,)).id == 0


def test_bias_moves_the_draw_but_not_the_logprobs(kernels):
    token, expected = draw(kernels, logit_bias=((6, 50.0),), top_logprobs=2), LOGITS[0].log_softmax(0).tolist()
    assert (token.id, token.logprob, token.top_logprobs) == (6, expected[6], ((0, expected[0]), (7, expected[7])))


@pytest.mark.parametrize("entries", [3, LONG_BIAS])
def test_each_row_gets_its_own_bias(kernels, entries):
    logits = torch.randn(4, 2 * LONG_BIAS, generator=torch.Generator().manual_seed(0))
    one, other = (tuple((start + at, 50.0 + at % 7) for at in range(entries)) for start in (0, LONG_BIAS))
    biases = [one, (), other, one]
    draws = [SampleRequest(row, SamplingParams(9, logit_bias=bias), 0, 0, 1, 1, []) for row, bias in enumerate(biases)]
    expected = logits.clone()
    for row, bias in enumerate(biases):
        for token, value in bias:
            expected[row, token] += value
    assert [token.id for token in sample(kernels, logits, draws)] == expected.argmax(1).tolist()


def test_a_step_allocates_nothing_of_the_size_of_its_logits(kernels):
    logits, bias = torch.randn(32, 20_000), tuple((token, 1.0) for token in range(LONG_BIAS))
    params = SamplingParams(9, presence_penalty=1, repetition_penalty=2, logit_bias=bias, top_logprobs=2)
    draws = [SampleRequest(row, params, 0, 0, 2, 1, [3, 4]) for row in range(len(logits))]
    first = sample(kernels, logits, draws)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        assert sample(kernels, logits, draws) == first
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < logits[0].nbytes
