"""The time that a dense model's step would take if only this machine's arithmetic or its memory held it back."""

import ctypes
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.peers.building import run
from pdserve.kernels.cpu.library import KernelLibrary, library_path, runnable_variants
from pdserve.models.loading.config import read_config
from pdserve.models.quantization.online import bytes_per_weight

ROOT = Path(__file__).parents[2]
COMPRESSED_WIDTH = 1.5  # bytes of a bfloat16 weight, where the kernels compress it
READ_BYTES = 1 << 30
WIDTH = 2  # bytes of a key, a value, or a weight that is not quantized


class Peaks(NamedTuple):
    """A second."""

    products: float  # operations with 16-bit weights
    integer_products: float  # operations with int8 or int4 weights
    attention: float  # operations with keys and values
    memory: float  # bytes


class RooflineMachine:
    def __init__(self, threads: int) -> None:
        source, self._threads = Path(__file__).with_suffix(".cpp"), threads
        build = runpy.run_path(str(ROOT / "setup.py"))
        variant = build["ISA_VARIANTS"][runnable_variants()[-1]]
        options = *build["FLAGS"], *variant, "-march=native", f"-I{ROOT / build['SOURCES']}"
        with tempfile.TemporaryDirectory() as scratch:
            run("c++", *options, "-pthread", "-shared", "-fPIC", source, "-o", built := f"{scratch}/roofline.so")
            self._native = ctypes.CDLL(built)
        for function in (self._native.operations, self._native.integer_operations, self._native.bytes):
            function.restype = ctypes.c_int64
        self._memory = np.ones(READ_BYTES, np.uint8)

    def peaks(self) -> Peaks:
        native, memory = self._native, (ctypes.c_void_p(self._memory.ctypes.data), ctypes.c_int64(READ_BYTES))
        paired, plain = (_rate(native.operations, self._threads, pairs) for pairs in (True, False))
        attention = paired if native.attends_in_pairs() else plain
        integers = _rate(native.integer_operations, self._threads)
        return Peaks(
            max(paired, plain), max(paired, plain, integers), attention, _rate(native.bytes, self._threads, *memory)
        )


class RooflineModel:
    """A Llama, with 16-bit weights or with `--quantization int8` or `int4`."""

    def __init__(self, folder: Path, quantization: str | None = None) -> None:
        config = read_config(folder)
        layers, hidden, dim = config["num_hidden_layers"], config["hidden_size"], config["head_dim"]
        queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
        self.body: int = layers * hidden * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
        self.head: int = hidden * config["vocab_size"]
        self.token_bytes: int = layers * 2 * keys * WIDTH
        self._per_key: int = layers * 4 * queries
        self._has_integers = quantization is not None
        is_compressed = KernelLibrary(library_path(runnable_variants()[-1]), 1).compresses_panels
        plain = COMPRESSED_WIDTH if is_compressed else WIDTH
        widths = [bytes_per_weight(quantization, is_head) if quantization else plain for is_head in (False, True)]
        self._weight_bytes = self.body * widths[0] + self.head * widths[1]

    def prefill(self, peaks: Peaks, tokens: int) -> float:
        return self._seconds(peaks, tokens * self.body + self.head, tokens * (tokens + 1) / 2, tokens)

    def decode(self, peaks: Peaks, batch: int, context: float) -> float:
        return self._seconds(peaks, batch * (self.body + self.head), batch * context, batch * context)

    def _seconds(self, peaks: Peaks, weights_used: float, keys_seen: float, keys_read: float) -> float:
        products = peaks.integer_products if self._has_integers else peaks.products
        computing = 2 * weights_used / products + keys_seen * self._per_key / peaks.attention
        return max(computing, (self._weight_bytes + keys_read * self.token_bytes) / peaks.memory)


def _rate(work: Callable[..., int], *arguments: object) -> float:
    began = time.perf_counter()
    return work(*arguments) / (time.perf_counter() - began)
