"""The start-up check on the shapes of published models, with random weights. The interpreter takes only a small one."""

import time
from types import SimpleNamespace

import pytest
import torch
import transformers

from pdserve.models.loader import load_model
from pdserve.models.loading.config import read_config
from pdserve.parallel.group import ParallelGroup
from pdserve.parallel.parallel_state import ParallelState
from pdserve.runner.kernel_check import check_gpu_kernels
from pdserve.system.devices import resolve_config
from tests.support.gpu import DEVICE, ON_GPU, TRITON
from tests.support.quantized_packing import pack_randomly
from tests.support.real_shapes import REAL

SPLIT_OVER_8 = ("DeepSeek-V3", "DeepSeek-V3.2", "DeepSeek-V4-Flash", "DeepSeek-V4-Pro", "Kimi K2", "gpt-oss 120B")
SMALL = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 200, "num_attention_heads": 2}
MODELS = REAL if ON_GPU else {"a small Llama": ("llama", SMALL | {"vocab_size": 1000})}
PUBLISHED_FORMATS = [
    ("DeepSeek-V3", "fp8 by block"),
    ("DeepSeek-V4-Flash", "fp8 by block"),
    ("gpt-oss 120B", "mxfp4"),
    ("Qwen3 30B-A3B", "nvfp4"),
    ("Qwen2.5 7B", "int4 with zeros"),
    ("Llama 3 8B", "fp8 by row"),
    ("Llama 3 8B", "int8 by row"),
]
FORMATS = PUBLISHED_FORMATS if ON_GPU else [pytest.param("a small Llama", "fp8 by row", marks=pytest.mark.matrix)]

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kernel_set", ["triton", pytest.param("flashinfer", marks=needs_gpu)])
def test_the_kernels_agree_with_their_references(tmp_path, record_property, kernel_set, name):
    if kernel_set == "flashinfer":
        pytest.importorskip("flashinfer")
    check(tmp_path, record_property, kernel_set, name)


@pytest.mark.parametrize(("name", "kind"), FORMATS)
def test_the_kernels_for_quantized_weights_agree_too(tmp_path, record_property, monkeypatch, name, kind):
    pack_randomly(monkeypatch, kind)
    check(tmp_path, record_property, "triton", name)


def check(tmp_path, record_property, kernel_set, name):
    family, changes = MODELS[name]
    transformers.AutoConfig.for_model(family, **changes).save_pretrained(tmp_path)
    first_of_8 = ParallelGroup(SimpleNamespace(rank=lambda: 0, size=lambda: 8))  # the check needs no other rank
    place = ParallelState(first_of_8) if name in SPLIT_OVER_8 else ParallelState()
    settings = ("bfloat16", "auto", kernel_set, 1, place, torch.device(DEVICE))
    model = load_model(tmp_path, read_config(tmp_path), *settings, dummy=True)
    config = resolve_config("prefill", {"model": str(tmp_path), **TRITON})

    errors = check_gpu_kernels(config, model)
    record_property("errors_over_tolerance", {kernel: round(error, 2) for kernel, error in errors.items()})
    if ON_GPU:  # again, now that all is compiled, for the report
        torch.cuda.reset_peak_memory_stats()
        began = time.monotonic()
        check_gpu_kernels(config, model)
        record_property("check_seconds", round(time.monotonic() - began, 2))
        record_property("check_bytes", torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
    assert max(errors.values()) < 0.6, "too near a false alarm"
