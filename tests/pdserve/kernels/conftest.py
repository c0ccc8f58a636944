import platform
import subprocess

import pytest

from pdserve.kernels.cpu import library
from pdserve.kernels.cpu.kernels import CpuKernels
from setup import FLAGS, SOURCES


@pytest.fixture(
    scope="session", params=["portable", "avx2", pytest.param("avx512", marks=pytest.mark.matrix), "avx512bf16"]
)
def form(request, tmp_path_factory):
    """A library's path. Where the host lacks an AVX-512 form, the same code is built on the host's vectors."""
    name, runnable = request.param, library.runnable_forms()
    if name in runnable:
        return library.built(name)
    if name == "avx2":
        pytest.skip(f"this {platform.machine()} processor has no AVX2")
    path = tmp_path_factory.mktemp("kernels") / f"_{name}.so"
    native = ["-mavx2", "-mfma"] if "avx2" in runnable else []
    shape = ["-DLANES=16", "-DPAIRS"] if name == "avx512bf16" else ["-DLANES=16"]
    flags = [*FLAGS, "-O1", *shape, *native, "-Wno-psabi", "-shared", "-fPIC", "-pthread"]
    subprocess.run(["c++", *flags, SOURCES / "kernels.cpp", "-o", path], check=True)
    return path


@pytest.fixture(scope="session")
def kernels(form):
    return CpuKernels(form, threads=3)
