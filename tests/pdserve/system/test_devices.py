"""The choice of a device and of kernels, on machines with any number of GPUs."""

import dataclasses

import pytest
import torch

from pdserve.cli.up import share_memory
from pdserve.errors import StartupError
from pdserve.kernels.choice import choose_kernels
from pdserve.runner.memory_profile import dummy_step
from pdserve.system import devices
from tests.support.engine import generate, load
from tests.support.families import CASES
from tests.support.models import save_tiny


@pytest.fixture
def machine(monkeypatch):
    def configure(gpus, cuda_torch=True, **flags):
        monkeypatch.setattr(devices, "device_count", lambda: gpus)
        monkeypatch.setattr(devices, "_torch_has_cuda", lambda: cuda_torch)
        return devices.resolve_config("prefill", {"model": "m", "device": "auto", "attention_backend": "auto"} | flags)

    return configure


def test_a_gpu_is_the_default_and_has_defaults_of_its_own(machine, caplog):
    sizes = [(c.device, c.page_size, c.chunked_prefill_size) for c in (machine(0), machine(1), machine(1, page_size=8))]
    assert sizes == [("cpu", 16, 512), ("cuda", 64, 8192), ("cuda", 8, 8192)]
    assert machine(1, device="cpu").device == machine(1, attention_backend="cpu").device == "cpu"
    assert not caplog.text
    assert machine(1, cuda_torch=False).device == "cpu"
    assert "built without CUDA" in caplog.text


@pytest.mark.parametrize(
    ("gpus", "flags", "cause"),
    [
        (0, {"device": "cuda"}, "finds no GPU"),
        (1, {"device": "cuda", "cuda_torch": False}, "built without CUDA"),
        (4, {"tp_size": 2, "base_gpu_id": 3}, "would need 5 GPUs, and 4 can be seen"),
        (0, {"device": "npu"}, "needs torch_npu"),
        (1, {"pool_memory_fraction": 0.5}, "Use --mem-fraction-static"),
    ],
)
def test_what_the_machine_cannot_do_is_refused_by_name(machine, gpus, flags, cause):
    with pytest.raises(StartupError, match=cause):
        machine(gpus, **flags)


def test_a_share_of_a_gpu_is_no_claim_on_a_hosts_memory(machine):
    assert machine(0, mem_fraction_static=0.9) == machine(0)
    assert machine(1, mem_fraction_static=0.9).mem_fraction_static == 0.9


def test_up_gives_each_worker_its_own_gpus_or_a_share(machine):
    def shares(gpus, workers, **flags):
        config = dataclasses.replace(machine(gpus), **flags)
        return [(share["base_gpu_id"], share["mem_fraction_static"]) for share in share_memory(config, workers, gpus)]

    assert shares(8, 3, tp_size=2, base_gpu_id=1) == [(1, None), (3, None), (5, None)]
    assert shares(2, 3) == [(0, 0.375), (1, None), (0, 0.375)]
    assert shares(1, 2, mem_fraction_static=0.2) == [(0, 0.2), (0, 0.2)]


@pytest.mark.parametrize(
    ("name", "device", "pool_type", "cause"),
    [
        ("flashinfer", "cpu", torch.float16, "does not run on --device cpu"),
        ("cpu", "cuda", torch.float16, "Choose flashinfer or triton or reference"),
    ],
)
def test_a_kernel_set_that_cannot_run_is_an_error(name, device, pool_type, cause):
    with pytest.raises(StartupError, match=cause):
        choose_kernels(name, 1, torch.float16, pool_type, torch.device(device))


@pytest.mark.parametrize("case", ["gpt_oss", "falcon_h1", "qwen3_next", "deepseek_v32"])
def test_the_plain_kernels_make_no_tensor_on_the_default_device(tmp_path, case):
    """On an NPU it would be the host."""
    family, changes = CASES[case]
    engine = load(save_tiny(tmp_path, family, **changes), attention_backend="reference", kv_cache_dtype="fp8")
    engine.pool.bytes.zero_()
    with torch.device("meta"):
        logits = engine.runner.forward(dummy_step([13, 1], engine.pool.layout.page_size))
    assert logits.isfinite().all()


@pytest.mark.parametrize("case", ["gpt2", "gpt_oss", "nemotron_h", "deepseek_v32"])
def test_dummy_weights_need_only_a_config_and_are_the_same_in_each_worker(tmp_path, case):
    family, changes = CASES[case]
    (save_tiny(tmp_path, family, **changes) / "model.safetensors").unlink()
    first, second = (generate(load(tmp_path, load_format="dummy"), [[1, 2, 3]], 4) for _ in range(2))
    assert first == second
    assert all(-20 < token.logprob < 0 for token in first[0])


def test_dummy_weights_that_cannot_fit_are_refused_before_any_is_made(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "hidden_size": 131072, "num_hidden_layers": 99}')
    with pytest.raises(StartupError, match=r"the weights need 14\.\d TB"):
        load(tmp_path, load_format="dummy")
