"""Real models' kernels compile for real GPUs, and their steps never wait for one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.meta_steps import NoWaiting
from tests.support.needs import cases
from tests.support.real_shapes import REAL

USUAL, FP8, HALF = ("bfloat16", "float16"), ("bfloat16", "float8_e4m3fn"), ("float16", "float16")
BUILDS = cases(
    ("Llama 3 8B", USUAL, 80, 90),
    ("gpt-oss 120B", FP8, 80),
    ("DeepSeek-V3.2", USUAL, 90),
    ("Qwen3-Next", USUAL, 90),
    ("Nemotron-H", HALF, 80),
    rest=[(model, types, 80, 89, 90) for model in REAL for types in (USUAL, FP8, HALF)],
)


@pytest.mark.parametrize("build", BUILDS, ids=str)
def test_steps_compile_ahead_of_time_and_touch_no_host_tensor(tmp_path, build):
    model, types, *capabilities = build
    family, fields = REAL[model]
    transformers.AutoConfig.for_model(family, **fields).save_pretrained(tmp_path)
    command = [sys.executable, "-m", "tests.support.meta_steps", tmp_path, *types, *map(str, capabilities)]
    variables, root = os.environ | {"TRITON_INTERPRET": "0"}, Path(__file__).parents[4]
    done = subprocess.run(command, env=variables, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    lines = [line.split() for line in done.stdout.splitlines()]
    assert [int(words[0]) for words in lines if {"_vector", "_norm", "_draw"} < set(words)] == capabilities


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x[torch.tensor([0])],
        lambda x: x + torch.ones(3).to(x.device),
        lambda x: x[x > 0],
        lambda x: x.sum().item(),
    ],
)
def test_a_wait_for_the_device_would_be_noticed(mistake):
    with pytest.raises((AssertionError, RuntimeError)), NoWaiting():
        mistake(torch.empty(3, device="meta"))
