import io
import shutil
import struct
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch

from pdserve.kernels.cpu import library
from pdserve.kernels.cpu.check import first_disagreement
from pdserve.kernels.cpu.kernels import CpuKernels
from pdserve.kernels.cpu.packing import weight_arguments
from setup import FLAGS, ISA_VARIANTS, SOURCES
from tests.support.needs import need


class Emulated(CpuKernels):
    """Packs as the host's four-lane variant does, and sends each call to an Arm program."""

    def __init__(self, program, has_sdot):
        super().__init__(library.library_path("portable"), threads=1)
        self._program = program
        self._library.has_int8_dot = has_sdot
        self._launcher.call = self._call
        self._launcher.weight_arguments = partial(weight_arguments, self._library)  # tensors, not this host's addresses

    def _call(self, kernel, rows, *arguments):
        buffers = {}  # by identity, since a kernel may write through one field what it reads through another

        def field(index, value):
            if isinstance(value, torch.Tensor):
                first_index, _ = buffers.setdefault(id(value), (index, value))
                if first_index != index:
                    return struct.pack("qq", -2, first_index)
                value = value.view(torch.uint8).numpy().tobytes()
            if isinstance(value, bytes):
                return struct.pack("q", len(value)) + value
            return struct.pack("qd" if isinstance(value, float) else "qq", -1, value or 0)

        call = b"".join(field(*each) for each in enumerate((kernel.encode(), struct.pack("q", rows), *arguments)))
        done = subprocess.run(["qemu-aarch64", self._program], input=call, capture_output=True, check=True)
        results = io.BytesIO(done.stdout)
        for _, tensor in buffers.values():
            assert results.readinto(tensor.view(torch.uint8).numpy()) == tensor.nbytes


@pytest.mark.matrix
def test_the_kernels_build_for_arm_and_match_their_references_under_emulation(tmp_path):
    need(shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64"), "g++-aarch64-linux-gnu and qemu-user")
    source, program = Path(__file__).with_name("replay.cpp"), tmp_path / "replay"
    flags = [*FLAGS, *ISA_VARIANTS["portable"], f"-I{SOURCES}", "-static", "-pthread"]
    subprocess.run(["aarch64-linux-gnu-g++", *flags, source, "-o", program], check=True)
    for dtype, has_sdot in ((torch.bfloat16, True), (torch.float16, False), (torch.float32, False)):
        assert first_disagreement(Emulated(program, has_sdot), dtype, dtype) is None
    assert first_disagreement(Emulated(program, True), torch.float32, torch.float8_e4m3fn) is None
