import platform
import subprocess

import pytest

from pdserve.kernels.cpu import library
from pdserve.kernels.cpu.kernels import CpuKernels
from setup import FLAGS, SOURCES


@pytest.fixture(scope="session", params=["portable", "avx2", "wide"])
def form(request, tmp_path_factory):
    """A library's path. `wide` is AVX-512 where the host has it, and else the same width on the host's vectors."""
    runnable = library.runnable_forms()
    name = "avx512" if request.param == "wide" else request.param
    if name in runnable:
        return library.built(name)
    if name == "avx2":
        pytest.skip(f"this {platform.machine()} processor has no AVX2")
    path = tmp_path_factory.mktemp("kernels") / "_wide.so"
    native = ["-mavx2", "-mfma"] if "avx2" in runnable else []
    flags = [*FLAGS, "-O1", "-DLANES=16", *native, "-Wno-psabi", "-shared", "-fPIC", "-pthread"]
    subprocess.run(["c++", *flags, SOURCES / "kernels.cpp", "-o", path], check=True)
    return path


@pytest.fixture(scope="session")
def kernels(form):
    return CpuKernels(form, threads=3)
