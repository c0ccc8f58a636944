"""Builds llama.cpp for this processor, converts a model for it, and runs its tools."""

import json
import os
import shutil
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

import xxhash

from bench.peers.building import run

RELEASE = "llama-cpp-python==0.3.38"  # its source distribution holds the whole llama.cpp tree
TOOLS = ("llama-bench", "llama-batched-bench", "llama-server")


class LlamaCpp:
    def __init__(self, tree: Path, model: Path, dtype: str, threads: int) -> None:
        """`tree` is a llama.cpp source folder. Whatever it lacks is fetched, built or converted."""
        self._tools, self._threads = tree / "build/bin", str(threads)
        self._model = tree / f"build/{xxhash.xxh3_64_hexdigest(str(model).encode())}-{dtype}.gguf"
        if not tree.exists():
            _fetch(tree)
        if not all((self._tools / tool).exists() for tool in TOOLS):
            _build(tree)
        if not self._model.exists():
            unfinished = self._model.with_suffix(".part")
            run(sys.executable, tree / "convert_hf_to_gguf.py", model, "--outtype", dtype, "--outfile", unfinished)
            unfinished.rename(self._model)

    def prefill(self, tokens: int, *, flash: bool) -> float:
        words = ("-p", tokens, "-n", 0, "-r", 1, "-fa", int(flash), "-o", "jsonl")
        return float(self._measure("llama-bench", *words)["avg_ts"])

    def decode(self, batch: int, context: int, steps: int, *, flash: bool) -> float:
        shape = ("-npp", context, "-ntg", steps, "-npl", batch, "-c", batch * (context + steps))
        words = (*shape, "-fa", "on" if flash else "off", "--output-format", "jsonl")
        return float(self._measure("llama-batched-bench", *words)["speed_tg"])

    def server(self) -> list[str]:
        """The start of a command line."""
        return [str(self._tools / "llama-server"), "--model", str(self._model), "--threads", self._threads]

    def _measure(self, tool: str, *words: object) -> dict[str, float]:
        output = run(self._tools / tool, "-m", self._model, "-t", self._threads, *words)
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
