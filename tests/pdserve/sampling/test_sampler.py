from collections import Counter
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from transformers import generation

from pdserve.kernels.choice import choose_kernels
from pdserve.sampling.inputs import NewSampledSequence, SamplingInput
from pdserve.sampling.logits_processors import LONG_BIAS
from pdserve.sampling.params import SamplingParams
from pdserve.sampling.sampler import Sampler

LOGITS = torch.tensor([[2.0, -1.0, 1.5, 0.5, 0.0, 1.0, -3.0, 1.8]])


@pytest.fixture(scope="module")
def kernels():
    return choose_kernels("cpu", 1, torch.float32, torch.float32)


class Row(NamedTuple):
    """A sequence with these tokens so far, which samples from a row of the logits."""

    row: int
    params: SamplingParams
    tokens: Sequence[int] = (7,)
    prompt_length: int = 1
    seed: int = 0
    choice: int = 0


def sample(kernels, logits, rows):
    """The first step of a new sampler."""
    inputs, last_tokens = SamplingInput(), torch.zeros(len(logits), dtype=torch.int32)
    for seq_id, (row, params, tokens, prompt_length, seed, choice) in enumerate(rows):
        history = list(tokens[:-1]) if params.needs_token_history else []
        inputs.new_sequences.append(NewSampledSequence(seq_id, params, seed, choice, prompt_length, history))
        inputs.seq_ids.append(seq_id)
        inputs.logits_rows.append(row)
        inputs.positions.append(len(tokens))
        inputs.num_choices.append(1)
        last_tokens[row] = tokens[-1]
    batch = SimpleNamespace(input_ids=last_tokens, logits_indices=torch.arange(len(logits)))
    return Sampler(kernels, len(rows)).sample(logits, inputs, batch).tokens()


def sample_one(kernels, tokens=(7,), prompt_length=1, **params):
    (token,) = sample(kernels, LOGITS, [Row(0, SamplingParams(9, **params), tokens, prompt_length)])
    return token


@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_samples_follow_the_distribution_that_transformers_samples_from(kernels, varied):
    params, scores = SamplingParams(1, temperature=1.4, top_k=6, top_p=0.9, min_p=0.1), LOGITS
    for warper in (
        generation.TemperatureLogitsWarper(1.4),
        generation.TopKLogitsWarper(6),
        generation.TopPLogitsWarper(0.9),
        generation.MinPLogitsWarper(0.1),
    ):
        scores = warper(None, scores)
    keys = [{"seed": 1, "choice": 0, "position": 1} | {varied: index} for index in range(1, 5001)]
    rows = [Row(0, params, range(key["position"]), 1, key["seed"], key["choice"]) for key in keys]
    counts, expected = Counter(token.id for token in sample(kernels, LOGITS, rows)), scores[0].softmax(0)
    assert set(counts) == set(expected.nonzero().flatten().tolist())
    assert [counts[token] / 5000 for token in range(8)] == pytest.approx(expected.tolist(), abs=0.02)


def test_frequency_and_presence_penalties_count_the_output_alone(kernels):
    assert sample_one(kernels, (0, 0), 2, presence_penalty=2).id == 0
    assert sample_one(kernels, (3, 0), presence_penalty=0.3).id == 7
    assert sample_one(kernels, (3, 0), frequency_penalty=0.15).id == 0
    assert sample_one(kernels, (3, 0, 0), frequency_penalty=0.15).id == 7


def test_the_repetition_penalty_counts_the_prompt_too(kernels):
    assert sample_one(kernels, (0, 7), 2, repetition_penalty=1.5).id == 2
    assert sample_one(kernels, (3,), repetition_penalty=1e-300, temperature=1).id == 3


def test_stop_tokens_wait_for_the_minimum_length(kernels):
    assert sample_one(kernels, (3, 3), min_new_tokens=2, stop_token_ids=(0,)).id == 7
    assert sample_one(kernels, (3, 3, 3), min_new_tokens=2, stop_token_ids=(0,)).id == 0


def test_bias_changes_the_token_but_not_the_logprobs(kernels):
    token, expected = sample_one(kernels, logit_bias=((6, 50.0),), top_logprobs=2), LOGITS[0].log_softmax(0).tolist()
    assert (token.id, token.logprob, token.top_logprobs) == (6, expected[6], ((0, expected[0]), (7, expected[7])))


@pytest.mark.parametrize("entries", [3, LONG_BIAS])
def test_each_row_gets_its_own_bias(kernels, entries):
    logits = torch.randn(4, 2 * LONG_BIAS, generator=torch.Generator().manual_seed(0))
    one, other = (tuple((start + at, 50.0 + at % 7) for at in range(entries)) for start in (0, LONG_BIAS))
    biases = [one, (), other, one]
    rows = [Row(row, SamplingParams(9, logit_bias=bias)) for row, bias in enumerate(biases)]
    expected = logits.clone()
    for row, bias in enumerate(biases):
        for token, value in bias:
            expected[row, token] += value
    assert [token.id for token in sample(kernels, logits, rows)] == expected.argmax(1).tolist()


def test_a_step_allocates_nothing_of_the_size_of_its_logits(kernels):
    logits, bias = torch.randn(32, 20_000), tuple((token, 1.0) for token in range(LONG_BIAS))
    params = SamplingParams(9, presence_penalty=1, repetition_penalty=2, logit_bias=bias, top_logprobs=2)
    rows = [Row(row, params, (3, 4)) for row in range(len(logits))]
    first = sample(kernels, logits, rows)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        assert sample(kernels, logits, rows) == first
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < logits[0].nbytes
