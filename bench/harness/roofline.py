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
from pdserve.kernels.cpu.library import runnable_variants
from pdserve.models.loading.config import read_config

READ_BYTES = 1 << 30
WIDTH = 2  # bytes of a weight, a key or a value


class Peaks(NamedTuple):
    """A second."""

    products: float  # operations with weights
    attention: float  # operations with keys and values
    memory: float  # bytes


class RooflineMachine:
    def __init__(self, threads: int) -> None:
        source, self._threads = Path(__file__).with_suffix(".cpp"), threads
        build = runpy.run_path(str(source.parents[1] / "setup.py"))
        options = *build["FLAGS"], *build["FORMS"][runnable_variants()[-1]], f"-I{source.parents[1] / build['SOURCES']}"
        with tempfile.TemporaryDirectory() as scratch:
            run("c++", *options, "-pthread", "-shared", "-fPIC", source, "-o", built := f"{scratch}/roofline.so")
            self._native = ctypes.CDLL(built)
        self._native.operations.restype = self._native.bytes.restype = ctypes.c_int64
        self._memory = np.ones(READ_BYTES, np.uint8)

    def peaks(self) -> Peaks:
        native, memory = self._native, (ctypes.c_void_p(self._memory.ctypes.data), ctypes.c_int64(READ_BYTES))
        paired, plain = (_rate(native.operations, self._threads, pairs) for pairs in (True, False))
        attention = paired if native.attends_in_pairs() else plain
        return Peaks(max(paired, plain), attention, _rate(native.bytes, self._threads, *memory))


class RooflineModel:
    """A Llama."""

    def __init__(self, folder: Path) -> None:
        config = read_config(folder)
        layers, hidden, dim = config["num_hidden_layers"], config["hidden_size"], config["head_dim"]
        queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
        self.body: int = layers * hidden * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
        self.head: int = hidden * config["vocab_size"]
        self.token_bytes: int = layers * 2 * keys * WIDTH
        self._per_key: int = layers * 4 * queries

    def prefill(self, peaks: Peaks, tokens: int) -> float:
        return self._seconds(peaks, tokens * self.body + self.head, tokens * (tokens + 1) / 2, tokens)

    def decode(self, peaks: Peaks, batch: int, context: float) -> float:
        return self._seconds(peaks, batch * (self.body + self.head), batch * context, batch * context)

    def _seconds(self, peaks: Peaks, weights_used: float, keys_seen: float, keys_read: float) -> float:
        computing = 2 * weights_used / peaks.products + keys_seen * self._per_key / peaks.attention
        return max(computing, ((self.body + self.head) * WIDTH + keys_read * self.token_bytes) / peaks.memory)


def _rate(work: Callable[..., int], *arguments: object) -> float:
    began = time.perf_counter()
    return work(*arguments) / (time.perf_counter() - began)
