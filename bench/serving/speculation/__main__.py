"""Tokens a second with each proposer, relative to the same server without one, for `pdserve up` and llama.cpp.

The servers take turns at each prompt. A speed counts the tokens after each answer's first, over the time after it. No
request can use the cache or the answers of an earlier one. pdserve's answers must equal those that it gives without.
"""

import argparse
import asyncio
import itertools
import json
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import aiohttp
import uvloop

from bench.harness.figures import Figure, conclude
from bench.harness.serving import SMOL
from bench.peers import contenders
from bench.peers.contenders import BenchmarkedServer, ServerSpec
from bench.peers.llama_cpp import QUANTIZED_PEERS, LlamaCpp
from bench.serving.speculation import workloads
from bench.serving.speculation.workloads import Workload
from pdserve.models.loading.hub import locate_model
from pdserve.system import machine

TARGET_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
OURS, LLAMA = "pdserve", "llama.cpp"
PLAIN = "none"

# For each workload, the proposers that are measured, and the speed that each of ours must reach.
TARGETS: dict[Workload, dict[str, float | None]] = {
    workloads.EDITING: {"NGRAM": 2.5},
    workloads.GREEDY_CHAT: {"NGRAM": None, "STANDALONE": 1.3},
    workloads.SAMPLED_CHAT: {"NGRAM": None, "STANDALONE": 1.3},
    workloads.UNPREDICTABLE: {"NGRAM": 0.97, "STANDALONE": 0.97},
    workloads.UNPREDICTABLE_BATCH: {"NGRAM": 0.97, "STANDALONE": 0.97},
}

_salts = itertools.count()


class Answer(NamedTuple):
    text: str
    num_tokens: int
    first_token_at: float
    ended_at: float


class Turn(NamedTuple):
    """The decoding of some answers that ran at once."""

    num_tokens: int
    seconds: float


def server_specs(arguments: argparse.Namespace, model: Path, draft: Path) -> dict[tuple[str, str], ServerSpec]:
    """The servers, by engine and proposer."""
    quantization = arguments.draft_quantization
    standalone = [f"--speculative-draft-model-path={draft}"]
    standalone += [f"--speculative-draft-model-quantization={quantization}"] if quantization else []
    narrow = [f"--quantization={arguments.quantization}"] if arguments.quantization else []
    specs = {}
    for proposer, words in {PLAIN: [], "NGRAM": [], "STANDALONE": standalone}.items():
        algorithm = f"--speculative-algorithm={proposer}"
        specs[OURS, proposer] = contenders.pdserve(model, arguments.command, algorithm, *narrow, *words)
    if not arguments.llama:
        return specs

    threads = machine.default_threads()
    plain = contenders.llama_cpp(arguments.peers, model, threads, "f16-flash-unified")
    drafter = LlamaCpp(arguments.peers / "llama.cpp", draft, QUANTIZED_PEERS.get(quantization, "f16"), threads)
    llama_words = {
        PLAIN: [],
        "NGRAM": ["--spec-type", "ngram-simple"],
        "STANDALONE": ["--spec-type", "draft-simple", "--spec-draft-model", str(drafter.path)],
    }
    for proposer, words in llama_words.items():
        specs[LLAMA, proposer] = plain._replace(settings=proposer, command=[*plain.command, *words])
    return specs


async def ask(session: aiohttp.ClientSession, prompt: str, workload: Workload, seed: int) -> Answer:
    body = {
        "model": contenders.NAME,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": workload.max_tokens,
        "ignore_eos": workload.ignore_eos,
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": workload.temperature,
        "seed": seed,
        # No filter on either server, and nothing from earlier requests.
        "top_k": -1,
        "top_p": 1.0,
        "min_p": 0.0,
        "cache_salt": str(next(_salts)),
        "cache_prompt": False,
    }
    pieces, times, num_tokens = [], [], 0
    async with session.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            num_tokens = (event.get("usage") or {}).get("completion_tokens", num_tokens)
            if event.get("choices") and (piece := event["choices"][0]["delta"].get("content")):
                pieces.append(piece)
                times.append(time.perf_counter())
    return Answer("".join(pieces), num_tokens, times[0], time.perf_counter())


def take_turn(server: BenchmarkedServer, prompts: tuple[str, ...], workload: Workload, seed: int) -> list[Answer]:
    async def ask_all() -> list[Answer]:
        async with aiohttp.ClientSession(server.url, timeout=aiohttp.ClientTimeout(total=900)) as session:
            return await asyncio.gather(*(ask(session, each, workload, seed + at) for at, each in enumerate(prompts)))

    with server.turn():
        return uvloop.run(ask_all())


def measure(
    servers: dict[tuple[str, str], BenchmarkedServer], workload: Workload, rounds: int
) -> dict[tuple[str, str], float]:
    """Each server's tokens a second, over all its turns."""
    turns = defaultdict(list)
    starts = range(0, len(workload.prompts), workload.concurrency)
    for number, start in enumerate([*starts] * rounds):
        prompts = workload.prompts[start : start + workload.concurrency]
        our_texts = set()
        for key in list(servers)[:: -1 if number % 2 else 1]:
            answers = take_turn(servers[key], prompts, workload, seed=100 * number)
            seconds = max(each.ended_at for each in answers) - min(each.first_token_at for each in answers)
            turns[key].append(turn := Turn(sum(each.num_tokens - 1 for each in answers), seconds))
            print(
                f"{workload.name}: {key}: {turn.num_tokens} tokens at {turn.num_tokens / seconds:.1f}", file=sys.stderr
            )
            if key[0] == OURS:
                our_texts.add(tuple(each.text for each in answers))
        if len(our_texts) > 1:
            raise RuntimeError(f"speculation has changed an answer: {our_texts}")
    return {key: sum(t.num_tokens for t in own) / sum(t.seconds for t in own) for key, own in turns.items()}


def compare(speeds: dict[tuple[str, str], float], engine: str, proposer: str) -> str:
    with_proposer, without = speeds[engine, proposer], speeds[engine, PLAIN]
    return f"{engine} {with_proposer / without:.2f} ({with_proposer:.1f} / {without:.1f})"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=TARGET_MODEL)
    add("--draft-model", default=SMOL)
    add("--quantization", choices=QUANTIZED_PEERS, help="of our target model, with --no-llama")
    add("--draft-quantization", choices=QUANTIZED_PEERS, help="of the draft model, on both servers")
    add("--command", choices=("up", "serve"), default="up")
    add("--rounds", type=int, default=1)
    add("--only", type=str.lower, default="", help="the workloads whose name has this, such as 'chat'")
    add("--proposers", nargs="+", choices=("NGRAM", "STANDALONE"), default=["NGRAM", "STANDALONE"])
    add("--llama", action=argparse.BooleanOptionalAction, default=True, help="measure llama.cpp too")
    add("--peers", type=Path, default=Path("build"), help="where llama.cpp is built, if absent")
    arguments = parser.parse_args()
    if arguments.quantization and arguments.llama:
        parser.error("--quantization needs --no-llama, since llama.cpp would run the model in 16 bits")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    specs = server_specs(arguments, locate_model(arguments.model), locate_model(arguments.draft_model))
    specs = {key: spec for key, spec in specs.items() if key[1] in (PLAIN, *arguments.proposers)}
    figures = []
    with contenders.started(list(specs.values())) as started:
        servers = dict(zip(specs, started, strict=True))
        for server in started:
            take_turn(server, ("Hello!",), workloads.GREEDY_CHAT._replace(max_tokens=16), seed=0)
        for workload, targets in TARGETS.items():
            proposers = [proposer for proposer in targets if proposer in arguments.proposers]
            if arguments.only not in workload.name.lower() or not proposers:
                continue
            chosen = {key: server for key, server in servers.items() if key[1] in (PLAIN, *proposers)}
            speeds = measure(chosen, workload, arguments.rounds)
            for proposer in proposers:
                detail = "; ".join(compare(speeds, engine, each) for engine, each in chosen if each == proposer)
                ratio = speeds[OURS, proposer] / speeds[OURS, PLAIN]
                figures.append(Figure(f"{workload.name}: {proposer}", ratio, targets[proposer], detail=detail))
                print(figures[-1], file=sys.stderr)
    conclude(figures)


if __name__ == "__main__":
    main()
