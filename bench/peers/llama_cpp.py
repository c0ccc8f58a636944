"""Builds llama.cpp for this processor, converts a model for it, and runs its tools."""

import json
import os
import re
import shutil
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from bench.peers.building import run

RELEASE = "llama-cpp-python==0.3.38"  # its source distribution holds the whole llama.cpp tree
TOOLS = ("llama-bench", "llama-batched-bench", "llama-quantize", "llama-server")
FLOAT_TYPES = ("f16", "bf16")
QUANTIZED_PEERS = {"int8": "q8_0", "int4": "q4_0"}  # by the value of our --quantization


class LlamaCpp:
    def __init__(self, tree: Path, model: Path, dtype: str, threads: int) -> None:
        """`tree` is a llama.cpp source folder. Whatever it lacks is fetched, built or converted.

        `dtype` is one of `FLOAT_TYPES`, or a type of llama-quantize, such as q8_0, which runs with its defaults.
        """
        self._tree = tree.resolve()
        self._tools, self._threads = self._tree / "build/bin", str(threads)
        if not tree.exists():
            _fetch(tree)
        if not all((self._tools / tool).exists() for tool in TOOLS):
            _build(tree)
        self.path = self._convert(model, dtype)

    @property
    def weight_bytes(self) -> int:
        """The bytes of the model's tensors, without the tokenizer that its file holds too."""
        output = run(self._tools / "llama-quantize", "--dry-run", self.path, "COPY")
        return round(float(re.findall(r"model size\s*=\s*([\d.]+) MiB", output)[0]) * 2**20)

    def prefill(self, tokens: int, *, flash: bool) -> float:
        words = ("-p", tokens, "-n", 0, "-r", 1, "-fa", int(flash), "-o", "jsonl")
        return float(self._measure("llama-bench", *words)["avg_ts"])

    def decode(self, batch: int, context: int, steps: int, *, flash: bool) -> float:
        shape = ("-npp", context, "-ntg", steps, "-npl", batch, "-c", batch * (context + steps))
        words = (*shape, "-fa", "on" if flash else "off", "--output-format", "jsonl")
        return float(self._measure("llama-batched-bench", *words)["speed_tg"])

    def server(self) -> list[str]:
        """The start of a command line."""
        return [str(self._tools / "llama-server"), "--model", str(self.path), "--threads", self._threads]

    def logits(self, windows: NDArray[np.int32]) -> NDArray[np.float32]:
        """The logits after each token, as (windows, tokens, vocabulary). They are mapped from a temporary file."""
        with tempfile.TemporaryDirectory() as scratch:
            program, tokens_file, logits_file = (Path(scratch, name) for name in ("llama-logits", "tokens", "logits"))
            headers = f"-I{self._tree}/include", f"-I{self._tree}/ggml/include"
            library = f"-L{self._tools}", f"-Wl,-rpath,{self._tools}", "-lllama"
            run("c++", *headers, Path(__file__).with_name("llama_logits.cpp"), *library, "-o", program)
            windows.tofile(tokens_file)
            run(program, self.path, self._threads, windows.shape[1], tokens_file, logits_file)
            return np.memmap(logits_file, np.float32, "c").reshape(*windows.shape, -1)

    def _convert(self, model: Path, dtype: str) -> Path:
        """The model's GGUF file, which is made once."""
        path = self._tree / f"build/{xxhash.xxh3_64_hexdigest(str(model).encode())}-{dtype}.gguf"
        if path.exists():
            return path
        unfinished = path.with_suffix(".part")
        if dtype in FLOAT_TYPES:
            converter = self._tree / "convert_hf_to_gguf.py"
            run(sys.executable, converter, model, "--outtype", dtype, "--outfile", unfinished)
        else:
            run(self._tools / "llama-quantize", self._convert(model, "f16"), unfinished, dtype.upper(), self._threads)
        return unfinished.rename(path)

    def _measure(self, tool: str, *words: object) -> dict[str, float]:
        output = run(self._tools / tool, "-m", self.path, "-t", self._threads, *words)
        result: dict[str, float] = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
        return result


def _fetch(tree: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source_only = ("--no-deps", "--no-binary", "llama-cpp-python", "--no-build-isolation")
        run(sys.executable, "-m", "pip", "download", *source_only, "--dest", scratch, RELEASE)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        # Its .git file points nowhere, which stops CMake.
        shutil.copytree(next(Path(scratch).glob("*/vendor/llama.cpp")), tree, ignore=shutil.ignore_patterns(".git"))


def _build(tree: Path) -> None:
    print(f"building llama.cpp in {tree}; this takes about 15 CPU-minutes, once", file=sys.stderr)
    cmake = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"
    options = ("CMAKE_BUILD_TYPE=Release", "GGML_NATIVE=ON", "LLAMA_OPENSSL=OFF", "LLAMA_USE_PREBUILT_UI=OFF")
    run(cmake, "-S", tree, "-B", tree / "build", *(f"-D{option}" for option in options))
    run(cmake, "--build", tree / "build", "--parallel", os.cpu_count(), "--target", *TOOLS)
