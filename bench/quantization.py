"""The bytes and KL divergence of `--quantization int8` and `int4`, beside those of llama.cpp's Q8_0 and Q4_0.

Each engine runs its own kernels with its default settings, on the same tokens. Every position's prediction is compared
with that of transformers, which computes the 16-bit model in float32.
"""

import argparse
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from bench.harness.figures import Figure, conclude
from bench.harness.natural_text import add_text_flags, text_windows
from bench.harness.serving import SMOL, SMOL_360M
from bench.peers.llama_cpp import QUANTIZED_PEERS, LlamaCpp
from pdserve.config import WorkerConfig
from pdserve.engine.offline import OfflineEngine
from pdserve.ipc.request import EngineRequest
from pdserve.models.loading.config import read_config
from pdserve.models.loading.hub import locate_model
from pdserve.sampling.params import SamplingParams
from pdserve.system import machine

WINDOW = 512
MOST_BYTES = 1.05  # times the peer's


class Accuracy(NamedTuple):
    """A quantized model's size, and how near its predictions are. The tensors are (windows, positions)."""

    weight_bytes: int
    divergences: Tensor
    same_best_token: Tensor

    def cells(self) -> str:
        divergence = f"{self.divergences.mean():.5f} | {self.divergences.median():.5f}"
        return f"{self.weight_bytes / 1e6:.1f} | {divergence} | {self.same_best_token.float().mean():.1%}"


@torch.inference_mode()
def exact_logprobs(folder: Path, windows: list[list[int]]) -> list[Tensor]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return [model(torch.tensor([window]), use_cache=False).logits[0].log_softmax(-1) for window in windows]


def pdserve_logits(engine: OfflineEngine, window: list[int]) -> Tensor:
    """The logits after each token, from a request for the prompt's logprobs."""
    core = engine.sizing.make_core()  # with an empty prefix cache
    core.handle_command(EngineRequest(0, window, SamplingParams(1, prompt_logprobs_from=1), 0), 0.0)
    rows = []
    while scheduled := core.schedule(0.0):
        step = engine.step_builder.build(scheduled)
        logits = engine.runner.forward(step)
        rows.append(logits.to("cpu", torch.float32, copy=True))
        output = engine.runner.sample(step, logits)()
        core.update_from_output(scheduled, output.tokens, 0.0, output.prompt_logprobs)
        core.take_actions(0.0)
    return torch.cat(rows)


def accuracy(weight_bytes: int, logits: Iterable[Tensor], exact: list[Tensor]) -> Accuracy:
    """`logits` and the `exact` logprobs have a matrix for each window."""
    divergences, same_best_token = [], []
    for own, wanted in zip(logits, exact, strict=True):
        divergences.append((wanted.exp() * (wanted - own.log_softmax(-1))).sum(-1))
        same_best_token.append(own.argmax(-1) == wanted.argmax(-1))
    return Accuracy(weight_bytes, torch.stack(divergences), torch.stack(same_best_token))


def figures(name: str, ours: Accuracy, theirs: Accuracy) -> Iterator[Figure]:
    yield Figure(f"Bytes, {name}", ours.weight_bytes / theirs.weight_bytes, at_most=MOST_BYTES)
    differences = (ours.divergences - theirs.divergences).mean(1) / theirs.divergences.mean()
    error = float(differences.std()) / math.sqrt(len(differences))
    detail = f"± {error:.2f}, the standard error over windows"
    yield Figure(f"KL divergence, {name}", 1 + float(differences.mean()), at_most=1, detail=detail)


def compare(model: str, arguments: argparse.Namespace) -> Iterator[Figure]:
    """Prints the table's rows for one model."""
    folder, name = locate_model(model), Path(model).name
    windows = text_windows(arguments, folder, WINDOW)
    torch.set_num_threads(arguments.threads)
    exact = exact_logprobs(folder, windows)
    for method in arguments.quantization:
        config = WorkerConfig("colocated", model, quantization=method, threads=arguments.threads)
        engine = OfflineEngine(config, folder, read_config(folder))
        ours = accuracy(engine.model.nbytes, (pdserve_logits(engine, window) for window in windows), exact)
        print(f"| {name} | pdserve, {method}, {engine.model.decoder.kernels.name} | {ours.cells()} |", flush=True)
        if peer := QUANTIZED_PEERS.get(method):
            llama = LlamaCpp(arguments.peers / "llama.cpp", folder, peer, arguments.threads)
            theirs = accuracy(llama.weight_bytes, torch.from_numpy(llama.logits(np.array(windows, np.int32))), exact)
            print(f"| {name} | llama.cpp, {peer.upper()} | {theirs.cells()} |", flush=True)
            yield from figures(f"{name}, {method} / {peer.upper()}", ours, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=[SMOL, SMOL_360M])
    parser.add_argument("--quantization", nargs="+", choices=("int8", "int4", "fp8"), default=list(QUANTIZED_PEERS))
    parser.add_argument("--peers", type=Path, default=Path("build"), help="where llama.cpp is built, if absent")
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    add_text_flags(parser, windows=8)
    arguments = parser.parse_args()
    print("| Model | Weights | MB | Mean KL divergence | Median | Same best token |\n" + "|---" * 6 + "|")
    conclude([figure for model in arguments.model for figure in compare(model, arguments)])


if __name__ == "__main__":
    main()
