"""Times a running decode worker through its HTTP port, so that all that a client would wait for counts."""

import itertools
import logging
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterable, Iterator
from functools import partial
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import msgspec

from pdserve.config import WorkerConfig
from pdserve.doctor.link_probe.client import probe_link
from pdserve.errors import StartupError
from pdserve.ipc.request import FAKE_BOOTSTRAP_HOST, Address
from pdserve.loadgen.client import BenchClient, BenchTarget
from pdserve.loadgen.prompts import PromptMaker
from pdserve.loadgen.results import RequestTiming
from pdserve.loadgen.routes import COMPLETIONS
from pdserve.loadgen.workload import BenchRequest, RandomTokens
from pdserve.planner.costs import AttentionSpan, TimedSteps, fit
from pdserve.planner.profile import HardwareProfile, LinkProfile, WorkerProfile, non_default_flags
from pdserve.state.layout import StateLayout
from pdserve.system.terminal import printable

log = logging.getLogger(__name__)

SHORT = 16  # tokens of a context that costs next to nothing
LONG_CHUNKS = 4
STEPS, LEAST_STEPS, MOST_STEPS = 10, 5, 640
LONGEST = 0.1  # of the time, for one probe. No larger one of its kind follows.
UNSTEADY = 0.2
BLANK = {"bootstrap_host": FAKE_BOOTSTRAP_HOST}  # a decode worker then starts from zeroed pages
ALONE = {"x-pdserve-alone": "1"}  # it then prefills too


class ProbedWorker(msgspec.Struct):
    """From /server_info."""

    disaggregation_mode: str
    model: str
    device: Literal["cpu", "cuda", "npu"]
    hardware: str
    state_layout: StateLayout
    threads: int
    weight_bytes: int
    context_length: int
    max_total_tokens: int
    max_running_requests: int
    chunked_prefill_size: int
    dp_size: int
    revision: str | None
    dtype: str
    kv_cache_dtype: str
    page_size: int
    mem_fraction_static: float | None
    transfer_protocol: str | None
    ib_device: str | None
    max_mamba_cache_size: int | None


class TimingProbe(NamedTuple):
    batch: int  # 0 for the prefill of one prompt
    length: int


async def measure(
    workers: AsyncIterable[str], seconds: float, ours: WorkerConfig, keys: tuple[bytes, ...]
) -> HardwareProfile:
    """Each worker for so long. The link is that from the first to this process."""
    sizes, links, versions = [], list[LinkProfile](), set()
    async for url in workers:
        facts = await _facts(url, ours.api_key)
        versions.add((facts.model, facts.revision, facts.device))
        links = links or await _links(url, ours, keys)
        sizes.append(await _size(url, ours.api_key, facts, seconds))
    if len(versions) > 1:
        raise StartupError("these --workers differ in their model or their kind of device")
    try:
        return HardwareProfile(
            model=facts.model,
            estimate=False,
            hardware=facts.hardware,
            device=facts.device,
            context=facts.context_length,
            flags=non_default_flags(facts.device, msgspec.structs.asdict(facts)),
            sizes=sizes,
            links=links,
        )
    except ValueError as error:
        raise StartupError(f"these --workers make no profile: {error}") from error


async def keep_busy(url: str, api_key: str | None) -> None:
    """Has a worker prefill and decode by turns until this is cancelled. Decoding alone takes far more bandwidth."""
    item, words, error = BenchRequest((RandomTokens(0, 3 * SHORT),), SHORT // 2), PromptMaker.from_common_words(), None
    async with BenchClient.open(BenchTarget(url, COMPLETIONS, api_key=api_key, stream=False), ALONE) as client:
        while not error:
            run = await client.run([item], partial(words.prompt, seed=time.time_ns(), salt=None))
            error = run.requests[0].error
    log.warning("the other cores have fallen idle, so this size will look too fast: %s", error)


async def _links(url: str, ours: WorkerConfig, keys: tuple[bytes, ...]) -> list[LinkProfile]:
    _, found = await probe_link(Address(urlsplit(url).hostname or "", urlsplit(url).port or 80), ours, keys)
    if links := [
        LinkProfile(name, each.bytes_per_second, each.round_trip) for name, each in found.items() if not each.problem
    ]:
        return links
    raise StartupError(
        printable("; ".join(f"no state crosses over {name}: {each.problem}" for name, each in found.items()))
    )


async def _facts(url: str, api_key: str | None) -> ProbedWorker:
    async with BenchClient.open(BenchTarget(url, COMPLETIONS, api_key=api_key)) as client:
        try:
            facts = msgspec.json.decode(await client.call("GET", f"{url}/server_info"), type=ProbedWorker)
        except msgspec.DecodeError as error:
            raise StartupError(f"{url} is not a pdserve worker: {error}") from error
    if facts.disaggregation_mode != "decode" or facts.dp_size > 1:
        raise StartupError(f"{url} must be a decode worker of one replica, since only that decodes without a prefill")
    if min(facts.context_length, facts.max_total_tokens) < 8 * SHORT:
        raise StartupError(f"{url} has a context or pool of under {8 * SHORT} tokens, which is too small to time")
    return facts


async def _size(url: str, api_key: str | None, facts: ProbedWorker, seconds: float) -> WorkerProfile:
    """In rounds of probes, of which the first is as large as `seconds` allow."""
    stop, times = time.monotonic() + seconds, defaultdict[TimingProbe, list[float]](list)
    target = BenchTarget(url, COMPLETIONS, api_key=api_key, extra=BLANK)
    async with BenchClient.open(target) as blank, BenchClient.open(target, ALONE) as alone:
        prober = _Prober(blank, alone, facts)
        await prober.time(TimingProbe(0, SHORT))
        for series in _series(facts):
            for probe in series:
                began = time.monotonic()
                times[probe].append(await prober.time(probe))
                if time.monotonic() - began > LONGEST * seconds:
                    break
        for probe in itertools.takewhile(lambda _: time.monotonic() < stop, itertools.cycle(list(times))):
            times[probe].append(await prober.time(probe))
    reach, chunk = AttentionSpan(facts.state_layout.components), min(facts.chunked_prefill_size, facts.max_total_tokens)

    def timing(probe: TimingProbe, taken: float) -> TimedSteps:
        if probe.batch:
            return TimedSteps([reach.decoding([probe.length + STEPS / 2] * probe.batch)], 0, taken)
        return TimedSteps(reach.prefill(probe.length, chunk), 1, taken)

    # Of three or more, the slowest is left out.
    costs, error = fit(
        [timing(probe, statistics.fmean(sorted(own)[: max(2, len(own) - 1)])) for probe, own in times.items()]
    )
    log.info("%d timings of %d kinds fit within %.0f%%", sum(map(len, times.values())), len(times), 100 * error)
    if error > UNSTEADY:
        log.warning("that is a poor fit. Was the worker or its machine busy? More --seconds would also help.")
    threads = facts.threads if facts.device == "cpu" else None
    return WorkerProfile(facts.state_layout, threads, chunk, facts.max_running_requests, facts.weight_bytes, costs)


def _series(facts: ProbedWorker) -> Iterator[list[TimingProbe]]:
    """Each from small to large."""
    pool, chunk, most = facts.max_total_tokens // 2, facts.chunked_prefill_size, facts.max_running_requests
    long = min(facts.context_length // 2, pool, LONG_CHUNKS * chunk)
    yield [TimingProbe(0, length) for length in _doubling(long) if length <= chunk or length == long]
    yield [TimingProbe(batch, SHORT) for batch in _doubling(min(most, max(1, pool // (4 * SHORT))))]
    yield [
        TimingProbe(batch, max(1, long // fewer))
        for batch, fewer in ((1, 1), (4, 2), (8, 1), (16, 4), (16, 2))
        if batch <= min(most, pool * fewer // long)
    ]


def _doubling(last: int) -> list[int]:
    return [*(2**power for power in range((last - 1).bit_length())), last]


class _Prober:
    def __init__(self, blank: BenchClient, alone: BenchClient, facts: ProbedWorker) -> None:
        self._blank, self._alone, self._context = blank, alone, facts.context_length
        self._seeds, self._words = itertools.count(time.time_ns()), PromptMaker.from_common_words()
        self._steps: dict[TimingProbe, int] = {}

    async def time(self, probe: TimingProbe) -> float:
        if not probe.batch:
            (sample,) = await self._send(self._alone, 1, probe.length, 1)
            return sample.first_token or sample.end
        while (steps := self._steps.setdefault(probe, STEPS)) <= min(MOST_STEPS, self._context - probe.length):
            if (seconds := _step(await self._send(self._blank, probe.batch, probe.length, steps))) is not None:
                return seconds
            self._steps[probe] *= 2
        raise StartupError(f"{self._blank.target.url} never ran {probe.batch} requests at a steady pace. Is it idle?")

    async def _send(self, client: BenchClient, count: int, length: int, tokens: int) -> list[RequestTiming]:
        items = [BenchRequest((RandomTokens(key, length),), tokens) for key in range(count)]
        run = await client.run(items, partial(self._words.prompt, seed=next(self._seeds), salt=None))
        for error in filter(None, (sample.error for sample in run.requests)):
            raise StartupError(f"{client.target.url} fails a request: {error}")
        return run.requests


def _step(samples: list[RequestTiming]) -> float | None:
    """The mean gap while all of them ran, if that was for long enough. Tokens that were read at once have gaps of 0."""
    times = [list(itertools.accumulate(s.gaps, initial=s.start + (s.first_token or 0))) for s in samples]
    start, stop = max(own[0] for own in times), min(own[-1] for own in times)
    gaps = [
        later - earlier
        for own in times
        for earlier, later in itertools.pairwise(own)
        if start <= earlier and later <= stop
    ]
    enough = len(gaps) >= LEAST_STEPS * len(samples) and sum(map(bool, gaps)) >= LEAST_STEPS
    return statistics.fmean(gaps) if enough else None
