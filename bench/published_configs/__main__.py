"""Serves each config in a folder at a small size, and compares its logprobs with those of transformers in float32.

Each subfolder holds a model's config.json, and any hf_quant_config.json. These are first checked as they are published.
The weights are random and not quantized. It exits with an error if an accepted config is wrong or not compared.
"""

import argparse
import random
import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from enum import StrEnum
from pathlib import Path

import torch
import transformers

from bench.published_configs.oracle import Oracle
from bench.published_configs.shrink import TEXT_TOKENS, shrink
from pdserve.config import WorkerConfig
from pdserve.engine.offline import OfflineEngine
from pdserve.errors import StartupError, one_line
from pdserve.ipc.request import EngineRequest, TokenOutput
from pdserve.models.loading.config import read_config
from pdserve.models.loading.folder import check_supported
from pdserve.sampling.params import SampledToken, SamplingParams
from pdserve.system.text_files import read_json

TOLERANCE = 1e-3
PROMPT_LENGTHS = (3, 40, 270)  # the last is past two of DeepSeek-V4's blocks of 128
NEW_TOKENS = 6
SEEDS = range(3)
"""Now and then two experts or two sparse keys tie, and either choice is right. A mistake shows with every seed."""


class Verdict(StrEnum):
    RIGHT = "accepted and right"
    WRONG = "accepted and WRONG"
    UNCHECKED = "accepted, but NOT COMPARED"
    REFUSED = "refused"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="those with this in their name")
    args = parser.parse_args()
    folders = [path.parent for path in sorted(args.folder.glob("*/config.json"))]
    folders = [folder for folder in folders if any(text.lower() in folder.name.lower() for text in args.only)]
    if not folders:
        parser.error(f"no chosen subfolder of {args.folder} has a config.json")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    counts = Counter[Verdict]()
    print("| Config | Result | |\n|---|---|---|")
    for folder in folders:
        verdict, detail = judge(folder)
        counts[verdict] += 1
        print(f"| {folder.name} | {verdict} | {detail} |", flush=True)
    print(f"\nOf {len(folders)}:", "; ".join(f"{counts[verdict]} {verdict.lower()}" for verdict in Verdict))
    sys.exit(bool(counts[Verdict.WRONG] or counts[Verdict.UNCHECKED]))


def judge(published: Path) -> tuple[Verdict, str]:
    """The verdict on one config, and the largest error of a logprob or the reason."""
    try:
        check_supported(published.name, published)
        read_config(published)
    except StartupError as error:
        return Verdict.REFUSED, str(error)

    config = shrink(read_json(published / "config.json"))
    errors: list[float] = []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder:
            try:
                oracle = Oracle(config, Path(folder), seed)
            except Exception as error:  # each family's classes raise errors of their own
                return Verdict.UNCHECKED, f"transformers cannot build it at a small size: {one_line(error)}"
            try:
                errors.append(largest_error(oracle, Path(folder), seed))
            except StartupError as error:
                return Verdict.REFUSED, str(error)
            except Exception as error:  # so that the other configs still get their verdicts
                traceback.print_exc()
                return Verdict.UNCHECKED, f"the comparison failed: {one_line(error)}"
        if errors[-1] <= TOLERANCE:
            break
    verdict = Verdict.RIGHT if errors[-1] <= TOLERANCE else Verdict.WRONG
    return verdict, ", then ".join(f"{error:.1e}" for error in errors)


def largest_error(oracle: Oracle, folder: Path, seed: int) -> float:
    """Samples from several prompts in one batch, which are prefilled in chunks, and has the oracle score the tokens."""
    settings = {"context_length": 512, "max_total_tokens": 1024, "max_running_requests": 4, "chunked_prefill_size": 100}
    config = WorkerConfig("colocated", str(folder), dtype="float32", threads=1, **settings)  # type: ignore[arg-type]
    engine = OfflineEngine(config, folder, read_config(folder))
    prompts = [random.Random(length).choices(range(TEXT_TOKENS), k=length) for length in PROMPT_LENGTHS]
    # A token of the upper ids could stand for an image, so those are never drawn.
    text_only = tuple((token, 100.0) for token in range(TEXT_TOKENS))
    params = SamplingParams(NEW_TOKENS, temperature=1, top_logprobs=0, logit_bias=text_only)
    for index, prompt in enumerate(prompts):
        engine.core.handle_command(EngineRequest(index, prompt, params, seed), 0.0)

    answers: defaultdict[int, list[SampledToken]] = defaultdict(list)
    while (actions := engine.step()) is not None:
        for action in actions:
            if not isinstance(action, TokenOutput):
                return torch.inf  # the request failed
            answers[action.request_id].append(action.token)
    ours = torch.tensor([token.logprob for index in range(len(prompts)) for token in answers[index]])
    theirs = [oracle.logprobs(prompt, [token.id for token in answers[index]]) for index, prompt in enumerate(prompts)]
    return float((ours - torch.cat(theirs)).abs().max())


if __name__ == "__main__":
    main()
