"""Replays a trace in Mooncake's format through the balancer's placement, against modelled prefill workers.

Each line becomes a request body in which equal blocks have equal text. A worker computes one prompt at a time, in order
of arrival, and keeps blocks in an LRU cache. The balancer learns what real workers would tell it: that a leg has ended,
and their /health twice a second. Time is simulated, so the figures are the same on any machine.
"""

import argparse
import copy
import heapq
import math
import random
import statistics
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from pdserve.errors import StartupError
from pdserve.system.text_files import read_text
from router.http.body import parse_fields
from router.policy.placement import Placement, Placer, RoutingInput
from router.policy.policies import POLICIES
from router.settings import RouterSettings
from router.workers.models import ModelIndex
from router.workers.registry import PROBE_SECONDS
from router.workers.worker import Worker

BLOCK = 512  # tokens for each of a line's hash_ids
WORKERS = 8
CACHE_FRACTIONS = (0.1, 0.3)  # of the trace's blocks, that all the caches hold together
UTILISATION = 0.8
LEAST_HITS = 0.9  # for the cache-aware policy, over the hits of one large cache
MOST_LOAD = 1.25  # on its busiest worker, over the mean
FORMS = ("text", "chat", "ids")


class MooncakeTraceLine(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    hash_ids: list[int]


class LruBlockCache:
    def __init__(self, size: int) -> None:
        self._size = size
        self._blocks = OrderedDict[int, None]()

    def serve(self, line: MooncakeTraceLine) -> int:
        """Caches a prompt, and returns how many of its tokens were cached already."""
        held = next((at for at, block in enumerate(line.hash_ids) if block not in self._blocks), len(line.hash_ids))
        for block in reversed(line.hash_ids):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._size:
            self._blocks.popitem(last=False)
        return min(held * BLOCK, line.input_length - 1)


@dataclass
class ModelledWorker:
    cache: LruBlockCache
    open: deque[int] = field(default_factory=deque)  # the tokens of each prompt; the first is being computed
    free_at: float = 0
    requests: int = 0
    tokens: int = 0
    computed: int = 0


class ReplayResult(NamedTuple):
    hits: int
    loads: tuple[float, ...]  # the busiest worker over the mean, in requests, prompt tokens and computed tokens
    waits: list[float]  # for the first token, in order


def read_trace(path: Path) -> list[MooncakeTraceLine]:
    """Raises ValueError or StartupError."""
    lines = []
    for number, text in enumerate(read_text(path).split("\n"), 1):
        if not text.strip():
            continue
        try:
            line = msgspec.json.decode(text, type=MooncakeTraceLine)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        if len(line.hash_ids) != (blocks := math.ceil(line.input_length / BLOCK)):
            raise ValueError(
                f"{path}, line {number}: {line.input_length} tokens need {blocks} hash_ids, one for {BLOCK}"
            )
        lines.append(line)
    if len({line.timestamp for line in lines}) < 2:
        raise ValueError(f"{path} needs requests at two or more times")
    return sorted(lines, key=lambda line: line.timestamp)


def body_of(line: MooncakeTraceLine, form: str) -> bytes:
    """Text has from 3 to 6 bytes a token, by block, so the balancer's estimates are off as they would be."""
    parts = []
    for at, block in enumerate(line.hash_ids):
        tokens = min(BLOCK, line.input_length - at * BLOCK)
        if form == "ids":
            ids = [b"%d" % (block >> shift & 0xFFFF) for shift in (0, 16, 32, 48)]
            parts.append(b",".join((ids * (BLOCK // 4))[:tokens]))
        else:
            parts.append((b"block %d. " % block * BLOCK)[: tokens * (3 + block * 2654435761 // 65536 % 4)])
    if form == "ids":
        return b'{"input_ids":[%s]}' % b",".join(parts)
    if form == "chat":
        return b'{"messages":[%s]}' % b",".join(b'{"role":"user","content":"%s"}' % part for part in parts)
    return b'{"text":"%s"}' % b"".join(parts)


def routing_inputs_of(lines: list[MooncakeTraceLine], form: str) -> list[RoutingInput]:
    return [RoutingInput(parse_fields(memoryview(body_of(line, form)))) for line in lines]


class TraceReplay:
    """One run of a trace, with one policy."""

    def __init__(self, policy: str, blocks: int, rate: float, seed: int) -> None:
        self._rate = rate  # tokens a second, on each worker
        self._noise = random.Random(seed)
        self._probed = -math.inf
        self._ends: list[tuple[float, int, Placement]] = []
        known: dict[str, Worker] = {}
        models = ModelIndex(known, strict_roles=True)
        for name in [*map(str, range(WORKERS)), "decode"]:
            known[name] = Worker(
                "decode" if name == "decode" else "prefill", name, None, models.invalidate, status="ok"
            )
            known[name].pool_tokens = blocks * BLOCK
        self._workers = {
            worker: ModelledWorker(LruBlockCache(blocks)) for worker in known.values() if worker.role == "prefill"
        }
        self._placer = Placer(
            models, RouterSettings(1, 1, random_seed=seed, policies={"prefill": policy, "decode": "random"})
        )

    def run(self, lines: list[MooncakeTraceLine], inputs: list[RoutingInput]) -> ReplayResult:
        waits = sorted(self._arrive(number, line, copy.copy(inputs[number])) for number, line in enumerate(lines))
        loads = zip(*((w.requests, w.tokens, w.computed) for w in self._workers.values()), strict=True)
        hits = sum(worker.tokens - worker.computed for worker in self._workers.values())
        return ReplayResult(hits, tuple(max(load) / statistics.mean(load) for load in loads), waits)

    def _arrive(self, number: int, line: MooncakeTraceLine, routing: RoutingInput) -> float:
        now = line.timestamp / 1000
        if (probed := now - now % PROBE_SECONDS) > self._probed:
            self._pass_time(probed)
            self._probe(probed)
        self._pass_time(now)
        placement = self._placer.place(routing)
        assert placement is not None and placement.prefill is not None
        worker = self._workers[placement.prefill]
        computed = line.input_length - worker.cache.serve(line)  # in order of arrival, it will find the same later
        worker.free_at = max(now, worker.free_at) + computed / self._rate
        worker.open.append(line.input_length)
        worker.requests += 1
        worker.tokens += line.input_length
        worker.computed += computed
        heapq.heappush(self._ends, (worker.free_at, number, placement))
        return worker.free_at - now

    def _pass_time(self, until: float) -> None:
        while self._ends and self._ends[0][0] <= until:
            *_, placement = heapq.heappop(self._ends)
            assert placement.prefill is not None
            self._workers[placement.prefill].open.popleft()
            placement.prefill.prefill_rate = self._rate * self._noise.uniform(0.8, 1.2)  # as measured
            placement.close()

    def _probe(self, now: float) -> None:
        self._probed = now
        for known, worker in self._workers.items():
            held = worker.open[0] if worker.open else 0
            known.update_other_load(len(worker.open), held, sum(worker.open) - held, known.requests)


def compare(
    lines: list[MooncakeTraceLine], inputs: list[RoutingInput], cache_fraction: float, utilisation: float, seed: int = 0
) -> Iterator[tuple[str, float, ReplayResult]]:
    """Each policy, with its hits over those of one cache of the workers' total size."""
    blocks = max(1, int(len({block for line in lines for block in line.hash_ids}) * cache_fraction / WORKERS))
    ideal = sum(map(LruBlockCache(blocks * WORKERS).serve, lines))
    seconds = (lines[-1].timestamp - lines[0].timestamp) / 1000
    rate = sum(line.input_length for line in lines) / (seconds * WORKERS * utilisation)
    for policy in POLICIES:
        outcome = TraceReplay(policy, blocks, rate, seed).run(lines, inputs)
        yield policy, outcome.hits / ideal if ideal else 1, outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="lines of JSON with timestamp, input_length and hash_ids")
    text = f"how busy workers would be with no cache, which sets their speed (default: {UTILISATION})"
    parser.add_argument("--utilisation", type=float, nargs="+", default=[UTILISATION], metavar="U", help=text)
    parser.add_argument("--form", choices=FORMS, default=FORMS[0], help="how bodies give the prompt (default: text)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not all(0.001 <= utilisation <= 1000 for utilisation in arguments.utilisation):
        parser.error("--utilisation is from 0.001 to 1000")
    try:
        lines = read_trace(arguments.trace)
    except (StartupError, ValueError) as error:
        sys.exit(f"error: {error}")
    inputs = routing_inputs_of(lines, arguments.form)
    total = sum(line.input_length for line in lines)
    met = True
    print("| Utilisation | Caches | Policy | Tokens hit | Of one cache's hits | ", end="")
    print("Busiest: requests, prompt tokens, computed | First token, s: mean, median, 99% |\n" + "|---" * 7 + "|")
    for utilisation in arguments.utilisation:
        for cache_fraction in CACHE_FRACTIONS:
            for policy, hits, (tokens, loads, waits) in compare(
                lines, inputs, cache_fraction, utilisation, arguments.seed
            ):
                times = statistics.mean(waits), statistics.median(waits), waits[len(waits) * 99 // 100]
                cells = [
                    f"{utilisation:.0%}",
                    f"{cache_fraction:.0%}",
                    f"`{policy}`",
                    f"{tokens / total:.1%}",
                    f"{hits:.1%}",
                ]
                cells += [", ".join(f"{figure:.2f}" for figure in figures) for figures in (loads, times)]
                print(f"| {' | '.join(cells)} |", flush=True)
                met &= policy != "cache_aware" or (hits >= LEAST_HITS and max(loads) <= MOST_LOAD)
    if not met:
        sys.exit(f"cache_aware missed {LEAST_HITS:.0%} of one cache's hits within {MOST_LOAD} times the mean load")


if __name__ == "__main__":
    main()
