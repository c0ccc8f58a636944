"""The dense families against transformers, whole and split over ranks."""

import pytest
import torch

from pdserve.errors import StartupError
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.models import llama
from pdserve.models.loading.hub import locate_model
from tests.support.families.dense import CASES
from tests.support.models import GPT2, SMOL, Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.ranks import Ranks, assert_matches

PROMPTS = [prompt(length, vocab=259) for length in (1, 9, 45)]
FIRST = [name for name, (family, _) in CASES.items() if name == family]
QUICK = [
    ("llama with biases", "cpu", 2, 1),
    ("mistral", "reference", 1, 1),
    ("qwen3", "cpu", 4, 1),
    ("gpt2", "cpu", 2, 2),
    ("gemma3_text with caps", "cpu", 2, 1),
]
ALL = [
    ("llama, sharded and tied", "cpu", 2, 3),
    ("gemma3_text", "cpu", 4, 2),
    ("gemma3_text with caps", "reference", 2, 1),
    *((name, kernels, 2, 1) for name in CASES for kernels in ("cpu", "reference")),
    *((name, "cpu", tp, pp) for name in FIRST for tp, pp in ((1, 1), (4, 2))),
]
REST = [case for index, case in enumerate(ALL) if case not in QUICK + ALL[:index]]


@pytest.mark.parametrize("case", cases(*QUICK, rest=REST), ids=str)
def test_logprobs_equal_those_of_transformers(tmp_path, case):
    name, kernels, tp, pp = case
    family, changes = CASES[name]
    oracle = Oracle(save_tiny(tmp_path, family, **changes))
    assert_matches(Ranks(tmp_path, kernels, tp=tp, pp=pp), oracle, PROMPTS)


@pytest.mark.matrix
@pytest.mark.parametrize(("model", "shape"), [(SMOL, {"tp": 3}), (GPT2, {"tp": 2, "pp": 2})])
def test_published_weights_split_over_ranks(model, shape):
    assert_matches(Ranks(locate_model(model), **shape), Oracle(locate_model(model)), [prompt(22, vocab=49000)])


def test_an_empty_batch_gives_no_logits(tmp_path):
    save_tiny(tmp_path, "gemma3_text", **CASES["gemma3_text with caps"][1])
    empty = ForwardBatch(*[torch.zeros(0, dtype=torch.int32)] * len(ForwardBatch._fields))._replace(
        query_start_loc=torch.zeros(1).int()
    )
    for kernels in ("cpu", "reference"):
        ranks = Ranks(tmp_path, kernels)
        assert ranks.models[0].decoder.forward(ranks.pools[0], empty, None).shape == (0, 259)


def test_windows_of_two_sizes_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(llama, "sliding_window", lambda config, layer: 4 + layer // 2)
    with pytest.raises(StartupError, match=r"windows of different sizes.*\[4, 5\]"):
        Ranks(save_tiny(tmp_path, "qwen2"), "reference")
