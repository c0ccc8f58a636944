"""Real models' kernels compile for real GPUs, and their steps never wait for one."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.meta_steps import NoWaiting
from tests.support.real_shapes import REAL

USUAL, FP8, HALF = ("bfloat16", "bfloat16"), ("bfloat16", "float8_e4m3fn"), ("float16", "float16")
QUICK = {"Llama 3 8B": USUAL, "gpt-oss 120B": FP8, "DeepSeek-V3.2": USUAL, "Qwen3-Next": USUAL, "Nemotron-H": HALF}
ROOT = Path(__file__).parents[4]


def compiling(folder, builds, capability):
    """A process that steps these models, and then names the kernels."""
    command = [sys.executable, "-m", "tests.support.meta_steps", str(capability)]
    for model, types in builds.items():
        family, fields = REAL[model]
        transformers.AutoConfig.for_model(family, **fields).save_pretrained(path := folder / str(capability) / model)
        command += [path, *types]
    variables = os.environ | {"TRITON_INTERPRET": "0"}
    return subprocess.Popen(command, env=variables, cwd=ROOT, stdout=subprocess.PIPE, text=True)


def test_no_kernels_argument_has_a_name_that_tritons_launcher_uses():
    """On a GPU, the launcher is generated code with these variables of its own. The interpreter has none."""
    reserved = {"params", "options", "specialization", "specialize_impl", "backend", "grid", "warmup"}
    for file in (ROOT / "pdserve/kernels/cuda").rglob("*.py"):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.FunctionDef) and any("triton.jit" in ast.unparse(d) for d in node.decorator_list):
                assert not reserved & {argument.arg for argument in node.args.args}, f"{file.name}: {node.name}"


@pytest.mark.matrix
@pytest.mark.parametrize("capability", [90, 80])
def test_every_kernel_compiles_and_no_step_touches_a_host_tensor(tmp_path, capability):
    files = (ROOT / "pdserve/kernels/cuda").rglob("*.py")
    launched = {f"{file.stem}.{name}" for file in files for name in re.findall(r"^ +(_\w+)\[", file.read_text(), re.M)}
    assert set(compiling(tmp_path, QUICK, capability).communicate()[0].split()) == launched


@pytest.mark.matrix
@pytest.mark.parametrize("model", REAL)
def test_each_model_compiles_in_each_type(tmp_path, model):
    pairs = zip((USUAL, FP8, HALF), (89, 90, 80), strict=True)
    for process in [compiling(tmp_path, {model: types}, capability) for types, capability in pairs]:
        assert "sampling._sample" in process.communicate()[0].split()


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
