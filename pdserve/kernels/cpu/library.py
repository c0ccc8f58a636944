"""Finds the compiled library that suits this processor, and calls into it with ctypes."""

import ctypes
import struct
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import Tensor

from pdserve.kernels.cpu.weight_memory import WeightMemory

ISA_VARIANTS = ["portable", "avx2", "avx512", "avx512bf16", "amx"]
"""The instruction sets that setup.py builds a library for, slowest first."""

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float8_e4m3fn: 3}
"""The library's code for each type of weight or KV cache."""

Argument = Tensor | ctypes.c_int64 | int | float | bytes | None
"""One 8-byte field of a kernel's struct. A tensor or a `c_int64` is passed by its address, and None as 0.

Bytes are any number of fields that are already encoded.
"""

INTEGER = struct.Struct("q")
FLOAT = struct.Struct("d")
POINTER = struct.Struct("P")
NULL = POINTER.pack(0)
MAX_STRUCT_BYTES = 4096

_is_profiled = ContextVar("is_profiled", default=False)


@contextmanager
def profiling_kernel_calls() -> Iterator[None]:
    """Within it, this thread's kernels run one at a time, each under its name, so that torch's profiler sees them."""
    token = _is_profiled.set(True)
    try:
        yield
    finally:
        _is_profiled.reset(token)


def library_path(variant: str) -> Path:
    return Path(__file__).with_name(f"_{variant}.abi3.so")


def supported_variants() -> list[str]:
    """The variants that suit this processor, slowest first. Raises OSError if none was built."""
    supported = ctypes.CDLL(str(library_path("portable"))).pd_host_forms()  # a bit for each variant
    return [variant for bit, variant in enumerate(ISA_VARIANTS) if supported & (1 << bit)]


def runnable_variants() -> list[str]:
    """Those of the `supported_variants` that were built."""
    return [variant for variant in supported_variants() if library_path(variant).exists()]


class KernelLibrary:
    """A loaded library and its thread pool. It takes one caller at a time."""

    def __init__(self, path: Path, threads: int) -> None:
        self.native = ctypes.CDLL(str(path))
        self.native.pd_start.restype = ctypes.c_void_p
        self.native.pd_run.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
        self.native.pd_compress_panels.restype = ctypes.c_int64
        self.lanes: int = self.native.pd_lanes()  # floats in a vector
        self.has_bf16_dot = bool(self.native.pd_pairs())
        self.has_amx = bool(self.native.pd_matrix())
        self.compresses_panels = bool(self.native.pd_compresses_panels())
        self.has_int8_dot = bool(self.native.pd_int8_dot())  # VNNI, or Arm's SDOT
        self.weight_memory = WeightMemory()
        self.seconds = 0.0  # spent in its kernels
        self.thread_pool = ctypes.c_void_p(self.native.pd_start(threads))
        stop_threads = weakref.finalize(self, self.native.pd_stop, self.thread_pool)
        stop_threads.atexit = False  # a step may be running then
        self._addresses: dict[str, int | None] = {}

        # What `call` fills in: a function and its struct, whose first field points to the count.
        self._count = ctypes.c_int64()
        fields = ctypes.create_string_buffer(encode([self._count]), MAX_STRUCT_BYTES)
        self._fields = memoryview(fields).cast("B")
        self._call = (ctypes.c_void_p * 2)(None, ctypes.addressof(fields))

    def address_of(self, kernel: str) -> int | None:
        """The address of the function `pd_<kernel>`."""
        if kernel not in self._addresses:
            self._addresses[kernel] = ctypes.cast(self.native[f"pd_{kernel}"], ctypes.c_void_p).value
        return self._addresses[kernel]

    def call(self, kernel: str, count: int, arguments: tuple[Argument, ...]) -> None:
        """Runs `pd_<kernel>` at once, for `count` rows or sequences."""
        fields = encode(arguments)
        self._call[0] = self.address_of(kernel)
        self._count.value = count
        self._fields[POINTER.size : POINTER.size + len(fields)] = fields
        began = time.perf_counter()
        if _is_profiled.get():
            with torch.profiler.record_function(kernel):
                self.native.pd_run(self.thread_pool, self._call, 0, 1)
        else:
            self.native.pd_run(self.thread_pool, self._call, 0, 1)
        self.seconds += time.perf_counter() - began


class Program:
    """A list of kernel calls that runs without returning to Python, and so without the GIL.

    It holds addresses only. Whoever adds a call keeps its tensors alive.
    """

    def __init__(self, library: KernelLibrary) -> None:
        self._library = library
        self._structs: list[ctypes.Array[ctypes.c_char]] = []  # each call's arguments
        self._calls = b""  # for each call, the addresses of its function and of its struct
        self._names: list[str] = []

    def __len__(self) -> int:
        return len(self._structs)

    def add(self, kernel: str, *arguments: Argument) -> None:
        """Appends a call of `pd_<kernel>`."""
        fields = ctypes.create_string_buffer(encode(arguments))
        self._structs.append(fields)
        self._names.append(kernel)
        self._calls += struct.pack("PP", self._library.address_of(kernel), ctypes.addressof(fields))

    def run(self, start: int, stop: int) -> None:
        """Runs the calls from `start` up to `stop`."""
        library = self._library
        began = time.perf_counter()
        if _is_profiled.get():
            for index in range(start, stop):
                with torch.profiler.record_function(self._names[index]):
                    library.native.pd_run(library.thread_pool, self._calls, index, index + 1)
        else:
            library.native.pd_run(library.thread_pool, self._calls, start, stop)
        library.seconds += time.perf_counter() - began


def encode(arguments: Iterable[Argument]) -> bytes:
    """The fields of a kernel's struct. A model that cannot be recorded does this for each call, so it is kept quick."""
    fields = []
    for argument in arguments:
        if argument is None:
            fields.append(NULL)
        elif isinstance(argument, int):
            fields.append(INTEGER.pack(argument))
        elif isinstance(argument, float):
            fields.append(FLOAT.pack(argument))
        elif isinstance(argument, bytes):
            fields.append(argument)
        elif isinstance(argument, Tensor):
            if not argument.is_contiguous():
                raise ValueError("the CPU kernels take contiguous tensors")
            fields.append(POINTER.pack(argument.data_ptr()))
        else:
            fields.append(POINTER.pack(ctypes.addressof(argument)))
    return b"".join(fields)
