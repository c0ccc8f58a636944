"""The dense families against transformers, whole and split over ranks."""

import pytest

from tests.support.families.dense import CASES
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.ranks import Ranks, assert_matches

PROMPTS = [prompt(length, vocab=259) for length in (1, 9, 45)]
FIRST = [name for name, (family, _) in CASES.items() if name == family]
QUICK = [
    ("llama with biases", "cpu", 2, 1),
    ("llama, sharded and tied", "cpu", 2, 3),
    ("mistral", "reference", 1, 1),
    ("qwen3", "cpu", 4, 1),
    ("gpt2", "cpu", 2, 2),
    ("gemma3_text", "cpu", 4, 2),
    ("gemma3_text with caps", "cpu", 2, 1),
    ("gemma3_text with caps", "reference", 2, 1),
]
ALL = [
    *((name, kernels, 2, 1) for name in CASES for kernels in ("cpu", "reference")),
    *((name, "cpu", tp, pp) for name in FIRST for tp, pp in ((1, 1), (4, 2))),
]


@pytest.mark.parametrize("case", cases(*QUICK, rest=[case for case in ALL if case not in QUICK]), ids=str)
def test_logprobs_equal_those_of_transformers(tmp_path, case):
    name, kernels, tp, pp = case
    family, changes = CASES[name]
    oracle = Oracle(save_tiny(tmp_path, family, **changes))
    assert_matches(Ranks(tmp_path, kernels, tp=tp, pp=pp), oracle, PROMPTS)
