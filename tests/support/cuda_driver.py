"""NVIDIA's driver for the processes that a test starts: the real one on a GPU, and otherwise a stand-in."""

import contextlib
import functools
import importlib.util
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.gpu import ON_GPU

SOURCE = Path(__file__).with_name("injected") / "libcuda.cpp"
GPU = "cuda:0"


@functools.cache
def _built():
    folder = tempfile.TemporaryDirectory(prefix="libcuda-")
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    command = ["c++", "-std=c++17", "-shared", "-fPIC", f"-I{headers}", SOURCE, "-o", f"{folder.name}/libcuda.so.1"]
    subprocess.run(command, check=True)
    return folder


@contextlib.contextmanager
def cuda_driver(*switches):
    """The switches are the stand-in's variables."""
    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            patch.setenv("LD_LIBRARY_PATH", _built().name, prepend=":")
            for switch in switches:
                patch.setenv(switch, "1")
        yield
