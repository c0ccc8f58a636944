"""Real models' kernels compile for real GPUs, and their steps never wait for one."""

import ast
import json
import os
import re
import subprocess
import sys
from itertools import chain
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.families import REAL_SHAPES
from tests.support.meta_steps import NoWaiting
from tests.support.real_shapes import REAL

USUAL, FP8, HALF = ("bfloat16", "bfloat16"), ("bfloat16", "float8_e4m3fn"), ("float16", "float16")
QUICK = {
    "Llama 3 8B": USUAL,
    "gpt-oss 120B": FP8,
    "DeepSeek-V3.2": USUAL,
    "Qwen3-Next": USUAL,
    "Nemotron-H": HALF,
    "DeepSeek-V4-Flash": USUAL,
}
IN_EACH_TYPE = [
    *(model for model in REAL if model not in REAL_SHAPES),
    *("DeepSeek-V4-Flash", "Gemma 4 31B", "Llama 4 Scout"),
]
"""Between them they have every kind of layer, and the largest heads. A build takes most of a minute."""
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
    files = [file for file in (ROOT / "pdserve/kernels/cuda").rglob("*.py") if file.parent.name != "quantized"]
    launched = {f"{file.stem}.{name}" for file in files for name in re.findall(r"^ +(_\w+)\[", file.read_text(), re.M)}
    assert set(compiling(tmp_path, QUICK, capability).communicate()[0].split()) == launched


@pytest.mark.matrix
@pytest.mark.parametrize("model", [model for model in REAL if model not in IN_EACH_TYPE])
def test_each_model_compiles_for_hopper(tmp_path, model):
    assert "sampling._sample" in compiling(tmp_path, {model: USUAL}, 90).communicate()[0].split()


@pytest.mark.matrix
@pytest.mark.parametrize("model", IN_EACH_TYPE)
def test_each_model_compiles_in_each_type(tmp_path, model):
    pairs = zip((USUAL, FP8, HALF), (89, 90, 80), strict=True)
    for process in [compiling(tmp_path, {model: types}, capability) for types, capability in pairs]:
        assert "sampling._sample" in process.communicate()[0].split()


QUANTIZED_BUILDS = {  # between them, each kind of weight and each use
    80: {"int8 by row": "prefill", "fp8 by block": "decode", "nvfp4": "experts' short prefill", "int8": "embedding"},
    89: {"fp8 by row": "short prefill", "fp8 by block": "heads", "int4 in groups of 48": "float32", "e5m2": "decode"},
    90: {
        "fp8 by block": "experts' prefill",
        "mxfp4": "experts' decode",
        "int4 with zeros": "prefill",
        "int8 with zeros": "batched decode",
    },
    100: {"fp8 by block": "prefill", "fp8 by row": "experts' prefill", "mxfp8": "heads", "int4": "decode"},
}
LIBRARY_BUILDS = {90: [("fp8 by row", "gated prefill"), ("fp8 by block", "gated prefill"), ("fp8 by block", "prefill")]}


def promised_instruction(capability, kind):
    """A pattern for the tensor cores' instructions, in which Blackwell's name a family of types."""
    if kind == "int8 by row":
        return r"\.s8\.s8|kind::i8"
    if kind in ("fp8 by row", "fp8 by block") and capability >= 89:
        return r"\.e4m3\.e4m3|kind::f8f6f4"
    return r"\.bf16\.bf16|kind::f16"


@pytest.mark.matrix
@pytest.mark.parametrize("capability", QUANTIZED_BUILDS)
def test_quantized_kernels_compile_to_the_promised_tensor_cores_and_spill_nothing(capability):
    by_library = LIBRARY_BUILDS.get(capability, [])
    wanted = [*QUANTIZED_BUILDS[capability].items(), *by_library]
    command = [sys.executable, "-m", "tests.support.quantized_builds", str(capability), *chain(*wanted)]
    printed = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=ROOT, text=True)
    builds = [json.loads(line) for line in printed.splitlines()]
    assert len(builds) == len(wanted)
    for build in builds:
        assert not build["spilled_bytes"] and not build["flushes_subnormals"], build
        if (build["kind"], build["use"]) in by_library:  # torch's scaled_mm runs between these
            assert build["kernels"] == ["_quantize_inputs", "_epilogue"]
        elif build["use"] in ("embedding", "float32"):
            assert build["kernels"] and not build["instructions"], build
        else:
            promised = promised_instruction(capability, build["kind"])
            assert build["instructions"] and all(re.search(promised, name) for name in build["instructions"]), build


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
