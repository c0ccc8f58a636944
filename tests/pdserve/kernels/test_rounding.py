"""Whole models in bfloat16, on the variants that round the inputs of products."""

import pytest
import torch

from pdserve.kernels.cpu import library
from tests.support.engine import generate, load
from tests.support.families import CASES
from tests.support.isa_variants import variants
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases


@pytest.mark.parametrize("variant", variants("avx512bf16", "amx"), indirect=True)
@pytest.mark.parametrize("case", cases("llama", rest=["gemma3_text", "granitemoehybrid", "qwen3_moe", "deepseek_v3"]))
def test_logprobs_are_nearer_to_float32_than_those_of_transformers_in_bfloat16(tmp_path, monkeypatch, variant, case):
    runnable = library.runnable_variants()
    monkeypatch.setattr(library, "runnable_variants", lambda: runnable)
    monkeypatch.setattr(library, "library_path", lambda _: variant)
    family, changes = CASES[case]
    oracle, ids = Oracle(save_tiny(tmp_path, family, dtype=torch.bfloat16, **changes)), prompt(100)
    (tokens,) = generate(load(tmp_path), [ids], 100)
    output = [token.id for token in tokens]
    exact = oracle.logprobs(ids, output)[range(100), output]
    theirs = Oracle(tmp_path, torch.bfloat16).logprobs(ids, output)[range(100), output]
    ours = torch.tensor([token.logprob for token in tokens])
    assert (ours - exact).abs().mean() < (theirs - exact).abs().mean()
