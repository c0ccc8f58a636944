import platform
import subprocess

import pytest

from pdserve.kernels.cpu import library
from pdserve.kernels.cpu.kernels import CpuKernels
from setup import FLAGS, SOURCES
from tests.support.needs import cases

SHAPES = {"avx512": [], "avx512bf16": ["-DPAIRS"], "amx": ["-DPAIRS", "-DMATRIX"]}
FASTEST = library.runnable_variants()[-1]  # which is the one that workers use


@pytest.fixture(scope="session", params=cases(FASTEST, rest=[name for name in library.ISA_VARIANTS if name != FASTEST]))
def variant(request, tmp_path_factory):
    """A library's path. Where the host lacks a 16-wide variant, the same code is built on the host's vectors."""
    name, runnable = request.param, library.runnable_variants()
    if name in runnable:
        return library.library_path(name)
    if name == "avx2":
        pytest.skip(f"this {platform.machine()} processor has no AVX2")
    path = tmp_path_factory.mktemp("kernels") / f"_{name}.so"
    native = ["-mavx2", "-mfma"] if "avx2" in runnable else []
    flags = [*FLAGS, "-O1", "-DLANES=16", *SHAPES[name], *native, "-Wno-psabi", "-shared", "-fPIC", "-pthread"]
    subprocess.run(["c++", *flags, SOURCES / "kernels.cpp", "-o", path], check=True)
    return path


@pytest.fixture(scope="session")
def kernels(variant):
    return CpuKernels(variant, threads=3)
