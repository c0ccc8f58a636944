"""Sends requests when they are due, whether or not earlier ones have been answered, and times what comes back."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp
import msgspec

from pdserve.errors import StartupError, one_line
from pdserve.loadgen.results import BenchRun, RequestTiming
from pdserve.loadgen.routes import BenchRoute, BodyParams, TokenCounts
from pdserve.loadgen.workload import BenchRequest, rate_of
from pdserve.system.terminal import printable

CALL_SECONDS = 60
MAX_EVENT_BYTES = 64 << 20
MAX_ERROR_BYTES = 4096
CONNECTION_ERRORS = (aiohttp.ClientError, OSError, ValueError)


class _AnswerError(Exception):
    """The server refused a request, or broke its answer off."""


@dataclass(frozen=True)
class BenchTarget:
    """The server and route that are measured, and what every request to them has in common."""

    url: str
    route: BenchRoute
    model: str = ""
    api_key: str | None = field(default=None, repr=False)
    stream: bool = True
    ignore_eos: bool = True
    extra: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = 1800

    def body(self, prompt: str | list[int], tokens: int) -> bytes:
        """One request's JSON. An extra field that is an object, such as `sampling_params`, is merged into ours."""
        body = self.route.make_body(BodyParams(self.model, prompt, tokens, self.stream, self.ignore_eos))
        for name, value in self.extra.items():
            body[name] = body[name] | value if isinstance(body.get(name), dict) and isinstance(value, dict) else value
        return msgspec.json.encode(body)


@dataclass
class RunProgress:
    """The counts of a run so far."""

    sent: int = 0
    ended: int = 0
    failed: int = 0
    max_send_delay: float = 0.0  # the longest that this process itself kept a request waiting


class BenchClient:
    """An open-loop HTTP client: a slow server does not lower the rate of its requests."""

    def __init__(self, session: aiohttp.ClientSession, target: BenchTarget) -> None:
        self._session = session
        self.target = target

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, target: BenchTarget, extra_headers: Mapping[str, str] | None = None
    ) -> AsyncIterator["BenchClient"]:
        headers = {"content-type": "application/json", "accept-encoding": "identity", **(extra_headers or {})}
        headers |= {"authorization": f"Bearer {target.api_key}"} if target.api_key else {}
        # A kept connection that the server closes at the wrong moment would count as its failure.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
        timeout = aiohttp.ClientTimeout(target.timeout)
        async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as session:
            yield cls(session, target)

    async def call(self, method: str, url: str, headers: dict[str, str] | None = None) -> bytes:
        """The body of an untimed call, such as one for /v1/models. Raises StartupError if it fails."""
        timeout = aiohttp.ClientTimeout(CALL_SECONDS)
        try:
            async with self._session.request(
                method, url, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise StartupError(f"{url} answers {printable(await _describe_error(response))}")
                return await response.read()
        except CONNECTION_ERRORS as error:
            raise StartupError(f"cannot reach {url}: {one_line(error)}") from error

    async def run(
        self,
        items: list[BenchRequest],
        prompt: Callable[[BenchRequest], str | list[int]],
        max_concurrency: int | None = None,
        progress: RunProgress | None = None,
    ) -> BenchRun:
        """Sends each request when it is due, and returns their timings.

        A request's times count from when it was due, so a wait under `max_concurrency` is not hidden. Where all are
        due at once, they count from when each is sent.
        """
        rate = rate_of(items)
        progress = progress or RunProgress()
        semaphore = asyncio.Semaphore(max_concurrency or len(items))
        timings: list[RequestTiming] = []
        started_at = 0.0
        async with asyncio.TaskGroup() as group:
            for item in items:
                body = self.target.body(prompt(item), item.output_tokens)
                started_at = started_at or time.perf_counter()
                while (early := started_at + item.due - time.perf_counter()) > 0:  # the loop's clock is coarser
                    await asyncio.sleep(early)
                await semaphore.acquire()
                now = time.perf_counter() - started_at
                timing = RequestTiming(now if rate is None else item.due)
                timings.append(timing)
                progress.sent += 1
                progress.max_send_delay = max(progress.max_send_delay, 0 if max_concurrency else now - timing.start)
                task = group.create_task(self._measure(item, body, timing, started_at + timing.start, progress))
                task.add_done_callback(lambda _: semaphore.release())
                await asyncio.sleep(0)  # it goes out before the next is made
        return BenchRun(rate, max(timing.start + timing.end for timing in timings), timings)

    async def _measure(
        self, item: BenchRequest, body: bytes, timing: RequestTiming, start: float, progress: RunProgress
    ) -> None:
        """Sends one request, and fills in its `timing`."""
        target = self.target
        try:
            url = target.url + target.route.path
            async with self._session.post(url, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    raise _AnswerError(await _describe_error(response))
                times, counts, timing.num_steps = await self._read_answer(response)
        except TimeoutError:
            timing.error = f"no whole answer within {target.timeout:g} s"
        except msgspec.DecodeError as error:
            timing.error = f"its answer is not of this --backend: {one_line(error)}"
        except (_AnswerError, *CONNECTION_ERRORS) as error:
            timing.error = printable(one_line(error))
        else:
            if target.stream:
                times = times or [time.perf_counter()]
                timing.first_token = round(times[0] - start, 6)
                timing.gaps = [round(later - earlier, 6) for earlier, later in pairwise(times)]
            timing.input_tokens = item.input_tokens if counts.prompt_tokens is None else counts.prompt_tokens
            timing.output_tokens = len(times) if counts.completion_tokens is None else counts.completion_tokens
            timing.cached_tokens = counts.cached_tokens
        timing.end = round(time.perf_counter() - start, 6)
        progress.ended += 1
        if timing.error is not None:
            progress.failed += 1

    async def _read_answer(self, response: aiohttp.ClientResponse) -> tuple[list[float], TokenCounts, int | None]:
        """Reads an answer. Returns when each token came, the server's last counts, and any count of its steps."""
        times: list[float] = []
        counts = TokenCounts()
        num_steps = None
        finished = False
        async for now, data in _events(response) if self.target.stream else _whole_body(response):
            event = self.target.route.parse_event(data)
            if event.error:
                raise _AnswerError(_message(event.error))
            # A last event of /generate may only repeat the count.
            if event.has_token and not (event.finished and event.counts and _repeats(event.counts, counts)):
                times.append(now)
            counts = event.counts or counts
            if event.num_steps:  # each choice has its own
                num_steps = (num_steps or 0) + event.num_steps
            finished = finished or event.finished
        if not finished:
            raise _AnswerError("its answer broke off with no reason to finish")
        return times, counts, num_steps


def _repeats(new: TokenCounts, old: TokenCounts) -> bool:
    return new.completion_tokens is not None and new.completion_tokens == old.completion_tokens


async def _whole_body(response: aiohttp.ClientResponse) -> AsyncIterator[tuple[float, bytes]]:
    data = await response.read()
    yield time.perf_counter(), data


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[tuple[float, bytes]]:
    """The data of each server-sent event, with the time at which its chunk was read."""
    rest = b""
    async for chunk in response.content.iter_any():
        now = time.perf_counter()
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                yield now, data
        if len(rest) > MAX_EVENT_BYTES:
            raise _AnswerError("its answer is not a stream of events")


async def _describe_error(response: aiohttp.ClientResponse) -> str:
    """The status of an error response, and the start of its message."""
    try:
        body = await response.content.readexactly(MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as shorter:
        body = shorter.partial
    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return f"{response.status}: {_message(msgspec.json.decode(body))}"
    return f"{response.status}: {body.decode(errors='replace')[:200] or response.reason}"


def _message(error: object) -> str:
    """The text of an error, however a server nests it."""
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
        error = inner
    return str(error)
