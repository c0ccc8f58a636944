"""One `pdserve bench`: the warm-up, and then a run, or the runs of a sweep."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import msgspec

from pdserve import __version__
from pdserve.config import Address
from pdserve.errors import StartupError
from pdserve.loadgen import results, sweep
from pdserve.loadgen.client import BenchClient, BenchTarget, RunProgress
from pdserve.loadgen.datasets import TEXT_DATASETS, Dataset
from pdserve.loadgen.progress import show_progress
from pdserve.loadgen.prompts import PromptMaker, load_tokenizer
from pdserve.loadgen.results import BenchReport, BenchRun, Slo
from pdserve.loadgen.routes import CHAT, ROUTES
from pdserve.loadgen.settings import BenchSettings
from pdserve.loadgen.workload import BenchRequest, paced, rate_of
from pdserve.system import cluster_key
from pdserve.system.terminal import format_number
from router.protocol.headers import CLUSTER_KEY_HEADER

log = logging.getLogger(__name__)

WARM_UP_TOKENS = 32
LATE_SECONDS = 0.1
FLUSH_SECONDS = 30  # for a worker to finish with the last request, which may outlast its answer
TOLERANCE = 0.1  # of the lengths that a server counts, beside those that were meant
TEMPLATE_TOKENS = 64  # that a server may add to a chat
SPECIAL_TOKENS = 2  # and to any other prompt


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


async def benchmark(settings: BenchSettings, dataset: Dataset) -> BenchReport:
    """Runs the benchmark. It saves after each run, so that an interrupted sweep keeps what it has."""
    if settings.output_file is not None:
        results.check_writable(Path(settings.output_file))
    target = BenchTarget(
        (settings.base_url or f"http://{Address(settings.host, settings.port)}").removesuffix("/v1"),
        ROUTES[settings.backend],
        api_key=settings.api_key,
        stream=not settings.disable_stream,
        ignore_eos=not settings.disable_ignore_eos,
        extra=settings.extra_request_body or {},
        timeout=settings.request_timeout,
    )
    async with BenchClient.open(target) as client:
        client.target = dataclasses.replace(target, model=settings.model or await _first_model(client))
        return await _Benchmark(client, settings, dataset).measure()


class _Benchmark:
    """One workload, and the server that it is sent to."""

    def __init__(self, client: BenchClient, settings: BenchSettings, dataset: Dataset) -> None:
        self._client = client
        self._settings = settings
        self._dataset = dataset
        keys = cluster_key.read_keys(settings.cluster_key_file) if settings.cluster_key_file else ()
        self._key_header = {CLUSTER_KEY_HEADER: cluster_key.header_value(keys)} if keys else {}
        if name := settings.tokenizer or (client.target.model if dataset.dataset_name in TEXT_DATASETS else None):
            tokenizer = load_tokenizer(name)
            self._prompt_maker = PromptMaker.from_tokenizer(tokenizer)
            self._items = dataset.items(lambda text: tokenizer.encode(text, add_special_tokens=False).ids)
        else:
            self._prompt_maker = PromptMaker.from_common_words()
            self._items = dataset.items()

    async def measure(self) -> BenchReport:
        settings = self._settings
        report = self._empty_report()
        has_own_rate = self._dataset.dataset_name == "mooncake" or settings.sweep
        rate = settings.request_rate or (rate_of(self._items) if has_own_rate else None) or math.inf
        if settings.sweep and rate_of(self._items) is None:
            raise StartupError("--sweep needs several requests, with different times")
        await self._warm_up()
        while True:
            run = await self._run(paced(self._items, rate), report.limits)
            report.runs.append(run)
            report.highest_rate = sweep.bounds(report.runs)[0] if settings.sweep else None
            if settings.output_file is not None:
                results.save(report, Path(settings.output_file))
            if not run.summary["completed"]:
                raise StartupError(f"every request failed, the first with {run.requests[0].error}")
            if not settings.sweep:
                return report
            met = 100 * run.summary["slo_attainment"]
            log.info("at %s requests a second, %.0f%% met the limits", format_number(rate), met)
            if (following := sweep.next_rate(report.runs)) is None:
                return report
            rate = following

    def _empty_report(self) -> BenchReport:
        settings = self._settings
        target = self._client.target
        given = dataclasses.asdict(settings) | dataclasses.asdict(self._dataset)
        kept = {name: value for name, value in given.items() if name not in ("api_key", "host", "port")}
        return BenchReport(
            label=settings.label or Path(settings.output_file or "run").stem,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            pdserve=__version__,
            settings=kept | {"base_url": target.url, "model": target.model},
            limits=Slo(settings.slo_ttft_ms, settings.slo_tpot_ms),
            runs=[],
        )

    async def _warm_up(self) -> None:
        first = self._items[0]
        short = first._replace(output_tokens=min(first.output_tokens, WARM_UP_TOKENS), due=0.0)
        if count := self._settings.warmup_requests:
            run = await self._client.run([short] * count, self._prompts(salted=True), self._settings.max_concurrency)
            if all(timing.error for timing in run.requests):
                raise StartupError(f"the warm-up at {self._client.target.url} failed with {run.requests[0].error}")

    async def _run(self, items: list[BenchRequest], limits: Slo) -> BenchRun:
        settings = self._settings
        client = self._client
        progress = RunProgress()
        if settings.flush_cache:
            await client.call("POST", f"{client.target.url}/flush_cache?timeout={FLUSH_SECONDS}", self._key_header)
        async with self._profiling(), show_progress(progress, len(items)):
            prompts = self._prompts(salted=not settings.flush_cache)
            run = await client.run(items, prompts, settings.max_concurrency, progress)
        run.summary = run.summarize(limits)
        self._warn(items, run, progress)
        return run

    def _prompts(self, *, salted: bool) -> Callable[[BenchRequest], str | list[int]]:
        """What makes each request's prompt. Salted ones miss whatever an earlier run left in the prefix cache."""
        ids = partial(self._prompt_maker.prompt, seed=self._dataset.seed, salt=secrets.randbits(63) if salted else None)
        return ids if self._settings.tokenize_prompt else lambda item: self._prompt_maker.text(ids(item))

    @contextlib.asynccontextmanager
    async def _profiling(self) -> AsyncIterator[None]:
        """Has the workers record a trace meanwhile, if --profile is given."""
        urls = (self._settings.profiled or [self._client.target.url]) if self._settings.profile else []
        async with contextlib.AsyncExitStack() as stack:
            for url in urls:
                await self._client.call("POST", f"{url}/start_profile", self._key_header)
                stack.push_async_callback(self._stop_profile, url)
            yield

    async def _stop_profile(self, url: str) -> None:
        """A failure must not cost the run. A long profile may have ended by itself."""
        try:
            await asyncio.shield(self._client.call("POST", f"{url}/stop_profile", self._key_header))
        except StartupError as error:
            log.warning("%s", error)

    def _warn(self, items: list[BenchRequest], run: BenchRun, progress: RunProgress) -> None:
        """Logs whatever makes the figures mean less than they seem to."""
        for error, count in Counter(timing.error for timing in run.requests if timing.error).most_common(5):
            log.warning("%d failed with %s", count, error)
        if progress.max_send_delay > LATE_SECONDS:
            log.warning(
                "this process sent a request %.2f s late, which counts as latency. Give it a core.",
                progress.max_send_delay,
            )
        done = [item for item, timing in zip(items, run.requests, strict=True) if timing.error is None]
        meant = sum(item.input_tokens for item in done)
        counted = run.summary["total_input_tokens"]
        added = TEMPLATE_TOKENS if self._client.target.route is CHAT else SPECIAL_TOKENS
        if not -TOLERANCE * meant <= counted - meant <= TOLERANCE * meant + added * len(done):
            log.warning("the server counted %d prompt tokens, not %d. Give its --tokenizer.", counted, meant)
        meant = sum(item.output_tokens for item in done)
        counted = run.summary["total_output_tokens"]
        if self._client.target.ignore_eos and counted < (1 - TOLERANCE) * meant:
            log.warning("the answers had %d tokens, not %d. Does the server know ignore_eos?", counted, meant)


async def _first_model(client: BenchClient) -> str:
    url = f"{client.target.url}/v1/models"
    try:
        return msgspec.json.decode(await client.call("GET", url), type=_Models).data[0].id
    except (msgspec.DecodeError, IndexError):
        raise StartupError(f"{url} lists no model. Name one with --model.") from None
