import pytest
import torch

from pdserve.errors import StartupError
from pdserve.kernels.choice import choose_kernels
from pdserve.kernels.cpu import library
from pdserve.kernels.cpu.kernels import CpuKernels

TYPES = (torch.bfloat16, torch.float16)
METHODS = {  # by the name that the start-up check reports
    **{name: name for name in ("linear", "embed", "norm", "write_kv", "attention", "sample")},
    "select": "select_rows",
    "rotation": "rope_cos_sin",
}


def test_the_widest_tuned_kernels_are_the_default():
    assert choose_kernels("auto", 1, *TYPES).name == f"cpu ({library.runnable_variants()[-1]})"


def test_without_the_library_the_reference_kernels_are_used_and_the_log_says_so(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(library, "library_path", lambda variant: tmp_path / "absent.so")
    assert choose_kernels("auto", 1, *TYPES).name == "reference"
    assert "were not built" in caplog.text
    with pytest.raises(StartupError, match="were not built"):
        choose_kernels("cpu", 1, *TYPES)


@pytest.mark.parametrize("kernel", METHODS)
def test_a_kernel_that_computes_wrongly_is_caught_at_start_up(monkeypatch, caplog, kernel):
    right = getattr(CpuKernels, METHODS[kernel])
    monkeypatch.setattr(CpuKernels, METHODS[kernel], lambda *arguments: right(*arguments) * 1.02)
    assert choose_kernels("auto", 1, *TYPES).name == "reference"
    assert f"`{kernel}` disagrees" in caplog.text


def test_a_variant_that_the_compiler_could_not_build_gives_way_to_the_next(monkeypatch, tmp_path, caplog):
    best = library.supported_variants()[-1]
    built = library.library_path
    monkeypatch.setattr(
        library, "library_path", lambda variant: built(variant) if variant == "portable" else tmp_path / "absent.so"
    )
    assert choose_kernels("cpu", 1, *TYPES).name == "cpu (portable)"
    assert (f"the {best} kernels suit this processor but were not built" in caplog.text) == (best != "portable")
