"""The memory that a rank asks for before it loads is what its weights then take."""

import pytest
import torch

from pdserve.errors import StartupError
from pdserve.models.loader import build_on_meta, load_model
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.config import read_config
from pdserve.models.loading.size_estimate import estimate_bytes, weight_bytes
from pdserve.parallel.parallel_state import ParallelState
from pdserve.system import machine
from tests.support.families import CASES
from tests.support.models import save_tiny
from tests.support.needs import cases
from tests.support.quantize import QUANTIZABLE, write_quantized
from tests.support.ranks import places

FAMILIES = [name for name, (family, _) in CASES.items() if name == family]


def load(folder, parallel, quantization=None):
    config = read_config(folder)
    return load_model(folder, config, "bfloat16", "auto", "reference", 1, parallel, quantization=quantization)


def assert_sizes_agree(folder, quantization=None, *, lowest, **shape):
    """The estimate may be as low as this fraction. The model on the meta device must be exact."""
    config = read_config(folder)
    first, *_, last = places(**shape)
    for parallel in (ParallelState(), first, last):
        loaded = load(folder, parallel, quantization).nbytes
        estimate = estimate_bytes(Checkpoint(folder), config, parallel, torch.bfloat16, quantization)
        assert lowest < estimate / loaded < 1.01
        assert weight_bytes(build_on_meta(folder, config, torch.bfloat16, quantization, parallel)) == loaded


@pytest.mark.parametrize("family", cases("gemma3_text", rest=[name for name in FAMILIES if name != "gemma3_text"]))
def test_the_estimate_follows_each_family_s_shards(tmp_path, family):
    # It leaves out copies of biases and of Mamba's groups, which weigh this much only in so small a model.
    assert_sizes_agree(save_tiny(tmp_path, family, **CASES[family][1]), lowest=0.8, tp=4, pp=2)


@pytest.mark.parametrize("name", cases("gptq", rest=["fp8-block", "modelopt-nvfp4", "ct-w4a16-asymmetric"]))
def test_the_estimate_counts_a_quantized_checkpoint_with_its_scales(tmp_path, name):
    llama = save_tiny(tmp_path / "llama", "llama", **QUANTIZABLE | {"intermediate_size": 256})
    assert_sizes_agree(write_quantized(llama, name)[0], lowest=0.97, tp=2, pp=2)


@pytest.mark.parametrize("method", cases("int4", rest=["int8", "fp8"]))
def test_a_model_that_fits_only_when_quantized_is_refused_only_when_it_is_not(tmp_path, monkeypatch, method):
    save_tiny(tmp_path, "llama", **QUANTIZABLE)
    assert_sizes_agree(tmp_path, method, lowest=0.9, tp=2)
    needed = load(tmp_path, ParallelState(), method).nbytes
    monkeypatch.setattr(machine, "available_memory", lambda: needed)
    load(tmp_path, ParallelState(), method)
    with pytest.raises(StartupError, match="B in bfloat16, but only"):
        load(tmp_path, ParallelState())
    monkeypatch.setattr(machine, "available_memory", lambda: needed // 2)
    with pytest.raises(StartupError, match=f"B in {method}, but only"):
        load(tmp_path, ParallelState(), method)
