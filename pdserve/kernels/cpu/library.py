"""Finds the compiled library that suits this processor, and calls into it."""

import ctypes
import struct
import time
import weakref
from pathlib import Path

import torch
from torch import Tensor

ISA_VARIANTS = ["portable", "avx2", "avx512", "avx512bf16", "amx"]
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

Argument = Tensor | ctypes.c_int64 | int | float | None


def library_path(form: str) -> Path:
    return Path(__file__).with_name(f"_{form}.abi3.so")


def runnable_variants() -> list[str]:
    """The forms that suit this processor and that its compiler built, slowest first. Raises OSError if none was."""
    suited = ctypes.CDLL(str(library_path("portable"))).pd_host_forms()
    return [form for bit, form in enumerate(ISA_VARIANTS) if suited >> bit & 1 and library_path(form).exists()]


class KernelLibrary:
    """A loaded library and its threads. One caller at a time."""

    def __init__(self, path: Path, threads: int) -> None:
        self.native = ctypes.CDLL(str(path))
        self.native.pd_start.restype = ctypes.c_void_p
        self.native.pd_run.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64]
        self.lanes: int = self.native.pd_lanes()
        self.has_bf16_dot = bool(self.native.pd_pairs())
        self.has_amx = bool(self.native.pd_matrix())
        self.seconds = 0.0  # in its kernels
        self.threads = ctypes.c_void_p(self.native.pd_start(threads))
        weakref.finalize(self, self.native.pd_stop, self.threads).atexit = False  # a step may be running then
        self._entries: dict[str, int | None] = {}

    def entry(self, kernel: str) -> int | None:
        if kernel not in self._entries:
            self._entries[kernel] = ctypes.cast(self.native[f"pd_{kernel}"], ctypes.c_void_p).value
        return self._entries[kernel]


class Program:
    """A list of kernel calls that runs without returning to Python, and so without the GIL.

    It holds addresses only. Whoever adds a call keeps its tensors alive.
    """

    def __init__(self, library: KernelLibrary) -> None:
        self._library = library
        self._arguments: list[ctypes.Array[ctypes.c_char]] = []
        self._calls = b""
        self._names: list[str] = []

    def __len__(self) -> int:
        return len(self._arguments)

    def add(self, kernel: str, *arguments: Argument) -> None:
        fields = ctypes.create_string_buffer(b"".join(map(_field, arguments)))
        self._arguments.append(fields)
        self._names.append(kernel)
        self._calls += struct.pack("PP", self._library.entry(kernel), ctypes.addressof(fields))

    def run(self, start: int, stop: int) -> None:
        library, began = self._library, time.perf_counter()
        if torch._C._autograd._profiler_enabled():  # one at a time, or a trace would show nothing of them
            for index in range(start, stop):
                with torch.profiler.record_function(self._names[index]):
                    library.native.pd_run(library.threads, self._calls, index, index + 1)
        else:
            library.native.pd_run(library.threads, self._calls, start, stop)
        library.seconds += time.perf_counter() - began


def _field(argument: Argument) -> bytes:
    if isinstance(argument, Tensor):
        if not argument.is_contiguous():
            raise ValueError("the CPU kernels take contiguous tensors")
        return struct.pack("P", argument.data_ptr())
    if isinstance(argument, ctypes.c_int64):
        return struct.pack("P", ctypes.addressof(argument))
    return struct.pack("d" if isinstance(argument, float) else "q", argument or 0)
