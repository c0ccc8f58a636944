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

from pdserve.config import Address, WorkerConfig
from pdserve.doctor.link_probe.client import probe_link
from pdserve.errors import StartupError
from pdserve.ipc.request import FAKE_BOOTSTRAP_HOST
from pdserve.loadgen.client import BenchClient, BenchTarget
from pdserve.loadgen.prompts import PromptMaker
from pdserve.loadgen.results import RequestTiming
from pdserve.loadgen.routes import COMPLETIONS
from pdserve.loadgen.workload import BenchRequest, RandomTokens
from pdserve.planner.costs import AttentionSpan, TimedSteps, fit
from pdserve.planner.profile import (
    DrafterProfile,
    HardwareProfile,
    LinkProfile,
    WorkerProfile,
    non_default_flags,
    without_drafter,
)
from pdserve.state.layout import CacheGroup, StateLayout
from pdserve.system.terminal import printable
from router.protocol.headers import ALONE_HEADER

log = logging.getLogger(__name__)

SHORT = 16  # tokens of a context that costs next to nothing
LONG_CHUNKS = 4  # in the longest prompt
FIRST_STEPS = 10  # that a decode probe asks for. They double until its requests have run together for MIN_STEPS.
MIN_STEPS = 5
MAX_STEPS = 640
MAX_PROBE_FRACTION = 0.1  # of the time. After a probe that takes more, no larger one of its series follows.
POOR_FIT = 0.2
DRAFTING_PROBES = 4
FAKE_TRANSFER = {"bootstrap_host": FAKE_BOOTSTRAP_HOST}  # a decode worker then starts from zeroed pages
ALONE = {ALONE_HEADER: "1"}  # it then prefills too


class _DrafterTotals(msgspec.Struct):
    """A replica's forward passes that have drawn drafts, and their time."""

    drafter_passes: int = 0
    drafter_seconds: float = 0.0


class ProbedWorker(msgspec.Struct):
    """What a worker's /server_info says of it."""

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
    quantization: str | None = None  # a worker of an older release does not say this, or any below
    json_model_override_args: str | None = None
    model_impl: str = "auto"
    speculative_algorithm: str | None = None
    speculative_num_steps: int | None = None
    speculative_draft_model_path: str | None = None
    speculative_draft_model_revision: str | None = None
    speculative_draft_model_quantization: str | None = None
    internal_states: list[_DrafterTotals] = []

    @property
    def flags(self) -> dict[str, object]:
        return msgspec.structs.asdict(self) | {"speculative_algorithm": self.speculative_algorithm or "none"}


class TimingProbe(NamedTuple):
    """One thing to time: a decode step of `batch` sequences of this length, or a prefill."""

    batch: int  # 0 for the prefill of one prompt
    length: int


async def measure(
    workers: AsyncIterable[str], seconds: float, link_config: WorkerConfig, keys: tuple[bytes, ...]
) -> HardwareProfile:
    """Times each worker for `seconds`, and the links from the first to this process."""
    sizes: list[WorkerProfile] = []
    links: list[LinkProfile] = []
    versions = set()
    speculations = set()
    async for url in workers:
        info = await _server_info(url, link_config.api_key)
        versions.add((info.model, info.revision, info.json_model_override_args, info.quantization, info.device))
        speculations.add((info.speculative_algorithm, info.speculative_num_steps, info.speculative_draft_model_path))
        links = links or await _profile_links(url, link_config, keys)
        sizes.append(await _profile_worker(url, link_config.api_key, info, seconds))
    if len(versions) > 1:
        raise StartupError("these --workers differ in their model, their --quantization or their kind of device")
    if len(speculations) > 1:
        raise StartupError("these --workers differ in their flags for speculative decoding")
    try:
        return HardwareProfile(
            model=info.model,
            estimate=False,
            hardware=info.hardware,
            device=info.device,
            context=info.context_length,
            flags=non_default_flags(info.device, info.flags),
            sizes=sizes,
            links=links,
        )
    except ValueError as error:
        raise StartupError(f"these --workers make no profile: {error}") from error


async def keep_busy(url: str, api_key: str | None) -> None:
    """Has a worker prefill and decode by turns until this is cancelled. Decoding alone takes far more bandwidth."""
    item = BenchRequest((RandomTokens(0, 3 * SHORT),), SHORT // 2)
    prompts = PromptMaker.from_common_words()
    error = None
    async with BenchClient.open(BenchTarget(url, COMPLETIONS, api_key=api_key, stream=False), ALONE) as client:
        while not error:
            run = await client.run([item], partial(prompts.prompt, seed=time.time_ns(), salt=None))
            error = run.requests[0].error
    log.warning("the other cores have fallen idle, so this size will look too fast: %s", error)


async def _profile_links(url: str, link_config: WorkerConfig, keys: tuple[bytes, ...]) -> list[LinkProfile]:
    _, found = await probe_link(Address(urlsplit(url).hostname or "", urlsplit(url).port or 80), link_config, keys)
    if links := [
        LinkProfile(name, each.bytes_per_second, each.round_trip) for name, each in found.items() if not each.problem
    ]:
        return links
    raise StartupError(
        printable("; ".join(f"no state crosses over {name}: {each.problem}" for name, each in found.items()))
    )


async def _server_info(url: str, api_key: str | None) -> ProbedWorker:
    async with BenchClient.open(BenchTarget(url, COMPLETIONS, api_key=api_key)) as client:
        try:
            info = msgspec.json.decode(await client.call("GET", f"{url}/server_info"), type=ProbedWorker)
        except msgspec.DecodeError as error:
            raise StartupError(f"{url} is not a pdserve worker: {error}") from error
    if info.disaggregation_mode != "decode" or info.dp_size > 1:
        raise StartupError(f"{url} must be a decode worker of one replica, since only that decodes without a prefill")
    if min(info.context_length, info.max_total_tokens) < 8 * SHORT:
        raise StartupError(f"{url} has a context or pool of under {8 * SHORT} tokens, which is too small to time")
    return info


async def _profile_worker(url: str, api_key: str | None, info: ProbedWorker, seconds: float) -> WorkerProfile:
    """Fits a worker's costs to rounds of probes. The first round has as large ones as `seconds` allow.

    The costs are those without drafts: a request with a fake transfer gets none, and a prefill probe ends before any.
    """
    deadline = time.monotonic() + seconds
    times: dict[TimingProbe, list[float]] = defaultdict(list)
    target = BenchTarget(url, COMPLETIONS, api_key=api_key, extra=FAKE_TRANSFER)
    async with BenchClient.open(target) as decode_client, BenchClient.open(target, ALONE) as prefill_client:
        prober = _Prober(decode_client, prefill_client, info)
        await prober.time(TimingProbe(0, SHORT))  # to warm up
        pass_seconds = None if info.state_layout.drafter is None else await prober.time_drafter_pass()
        for series in _series(info):
            for probe in series:
                began = time.monotonic()
                times[probe].append(await prober.time(probe))
                if time.monotonic() - began > MAX_PROBE_FRACTION * seconds:
                    break
        for probe in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.cycle(list(times))):
            times[probe].append(await prober.time(probe))

    layout = without_drafter(info.state_layout)
    span = AttentionSpan(layout.components, layout.tp_size)
    chunk = min(info.chunked_prefill_size, info.max_total_tokens)

    def timing(probe: TimingProbe, taken: float) -> TimedSteps:
        if probe.batch:
            return TimedSteps([span.decoding([probe.length + FIRST_STEPS / 2] * probe.batch)], 0, taken)
        return TimedSteps(span.prefill(probe.length, chunk), 1, taken)

    # Of three or more, the slowest is left out.
    costs, error = fit(
        [
            timing(probe, statistics.fmean(sorted(measured)[: max(2, len(measured) - 1)]))
            for probe, measured in times.items()
        ]
    )
    log.info("%d timings of %d kinds fit within %.0f%%", sum(map(len, times.values())), len(times), 100 * error)
    if error > POOR_FIT:
        log.warning("that is a poor fit. Was the worker or its machine busy? More --seconds would also help.")
    threads = info.threads if info.device == "cpu" else None
    drafter = None
    if pass_seconds is not None:
        pass_cost = pass_seconds / costs.seconds(span.decoding([SHORT]))
        # A head computes a prompt along with the target, so the prefill probes have timed that already.
        is_head = CacheGroup.HIDDEN in info.state_layout.draft_cache_groups
        drafter = DrafterProfile.of(info.state_layout, pass_cost, 0.0 if is_head else pass_cost)
    return WorkerProfile(layout, threads, chunk, info.max_running_requests, info.weight_bytes, costs, drafter)


def _series(info: ProbedWorker) -> Iterator[list[TimingProbe]]:
    """The probes, each series from small to large: prefills, short decode batches, and long decode batches."""
    pool = info.max_total_tokens // 2
    chunk = info.chunked_prefill_size
    max_batch = info.max_running_requests
    long = min(info.context_length // 2, pool, LONG_CHUNKS * chunk)
    yield [TimingProbe(0, length) for length in _doubling(long) if length <= chunk or length == long]
    yield [TimingProbe(batch, SHORT) for batch in _doubling(min(max_batch, max(1, pool // (4 * SHORT))))]
    yield [
        TimingProbe(batch, max(1, long // divisor))
        for batch, divisor in ((1, 1), (4, 2), (8, 1), (16, 4), (16, 2))
        if batch <= min(max_batch, pool * divisor // long)
    ]


def _doubling(last: int) -> list[int]:
    return [*(2**power for power in range((last - 1).bit_length())), last]


class _Prober:
    """Times probes on one worker. Every prompt is new, so that none is cached."""

    def __init__(self, decode_client: BenchClient, prefill_client: BenchClient, info: ProbedWorker) -> None:
        self._decode_client = decode_client
        self._prefill_client = prefill_client
        self._context = info.context_length
        self._seeds = itertools.count(time.time_ns())
        self._prompts = PromptMaker.from_common_words()
        self._steps: dict[TimingProbe, int] = {}

    async def time(self, probe: TimingProbe) -> float:
        """The time to the first token of a prefill, or that of one step of a batch."""
        if not probe.batch:
            (timing,) = await self._send(self._prefill_client, 1, probe.length, 1)
            return timing.first_token or timing.end
        while (steps := self._steps.setdefault(probe, FIRST_STEPS)) <= min(MAX_STEPS, self._context - probe.length):
            seconds = _step_seconds(await self._send(self._decode_client, probe.batch, probe.length, steps))
            if seconds is not None:
                return seconds
            self._steps[probe] *= 2
        raise StartupError(
            f"{self._decode_client.target.url} never ran {probe.batch} requests at a steady pace. Is it idle?"
        )

    async def time_drafter_pass(self) -> float:
        """The seconds in which the drafter draws a draft for one sequence, by the worker's own count.

        It is the least over several requests, since a drafter's first passes are slow.
        """
        target = self._prefill_client.target
        totals = [*(await _server_info(target.url, target.api_key)).internal_states]
        for _ in range(DRAFTING_PROBES):
            await self._send(self._prefill_client, 1, 1, SHORT)
            totals += (await _server_info(target.url, target.api_key)).internal_states
        times = [
            (after.drafter_seconds - before.drafter_seconds) / (after.drafter_passes - before.drafter_passes)
            for before, after in itertools.pairwise(totals)
            if after.drafter_passes > before.drafter_passes
        ]
        if not times:
            raise StartupError(
                f"{target.url} drew no drafts, so its drafter cannot be timed. "
                "Start it with --disable-adaptive-speculation."
            )
        return min(times)

    async def _send(self, client: BenchClient, count: int, length: int, tokens: int) -> list[RequestTiming]:
        items = [BenchRequest((RandomTokens(key, length),), tokens) for key in range(count)]
        run = await client.run(items, partial(self._prompts.prompt, seed=next(self._seeds), salt=None))
        for error in filter(None, (timing.error for timing in run.requests)):
            raise StartupError(f"{client.target.url} fails a request: {error}")
        return run.requests


def _step_seconds(timings: list[RequestTiming]) -> float | None:
    """The mean gap while all of them ran, if that was for long enough. Tokens that were read at once have gaps of 0."""
    times = [list(itertools.accumulate(s.gaps, initial=s.start + (s.first_token or 0))) for s in timings]
    start = max(measured[0] for measured in times)
    stop = min(measured[-1] for measured in times)
    gaps = [
        later - earlier
        for measured in times
        for earlier, later in itertools.pairwise(measured)
        if start <= earlier and later <= stop
    ]
    enough = len(gaps) >= MIN_STEPS * len(timings) and sum(map(bool, gaps)) >= MIN_STEPS
    return statistics.fmean(gaps) if enough else None
