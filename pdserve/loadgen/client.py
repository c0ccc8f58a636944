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
MOST_EVENT_BYTES, MOST_ERROR_BYTES = 64 << 20, 4096
BROKEN = (aiohttp.ClientError, OSError, ValueError)


class _FailedError(Exception):
    pass


@dataclass(frozen=True)
class BenchTarget:
    url: str
    route: BenchRoute
    model: str = ""
    api_key: str | None = field(default=None, repr=False)
    stream: bool = True
    ignore_eos: bool = True
    extra: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = 1800

    def body(self, prompt: str | list[int], tokens: int) -> bytes:
        """An extra field that is an object, such as `sampling_params`, is merged into ours."""
        body = self.route.make_body(BodyParams(self.model, prompt, tokens, self.stream, self.ignore_eos))
        for name, value in self.extra.items():
            body[name] = body[name] | value if isinstance(body.get(name), dict) and isinstance(value, dict) else value
        return msgspec.json.encode(body)


@dataclass
class RunProgress:
    """Of a run so far."""

    sent: int = 0
    ended: int = 0
    failed: int = 0
    max_send_delay: float = 0.0  # the longest that this process itself kept a request waiting


class BenchClient:
    def __init__(self, session: aiohttp.ClientSession, target: BenchTarget) -> None:
        self._session, self.target = session, target

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, target: BenchTarget, more: Mapping[str, str] | None = None) -> AsyncIterator["BenchClient"]:
        headers = {"content-type": "application/json", "accept-encoding": "identity", **(more or {})}
        headers |= {"authorization": f"Bearer {target.api_key}"} if target.api_key else {}
        # A kept connection that the server closes at the wrong moment would count as its failure.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
        timeout = aiohttp.ClientTimeout(target.timeout)
        async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as session:
            yield cls(session, target)

    async def call(self, method: str, url: str, headers: dict[str, str] | None = None) -> bytes:
        """Outside any run."""
        timeout = aiohttp.ClientTimeout(CALL_SECONDS)
        try:
            async with self._session.request(
                method, url, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise StartupError(f"{url} answers {printable(await _refusal(response))}")
                return await response.read()
        except BROKEN as error:
            raise StartupError(f"cannot reach {url}: {one_line(error)}") from error

    async def run(
        self,
        items: list[BenchRequest],
        prompt: Callable[[BenchRequest], str | list[int]],
        most: int | None = None,
        tally: RunProgress | None = None,
    ) -> BenchRun:
        """A request's times count from when it was due, so a wait for one of `most` places is not hidden.

        Where all are due at once, they count from when each is sent.
        """
        rate, tally, places = rate_of(items), tally or RunProgress(), asyncio.Semaphore(most or len(items))
        samples: list[RequestTiming] = []
        began = 0.0
        async with asyncio.TaskGroup() as group:
            for item in items:
                body = self.target.body(prompt(item), item.output_tokens)
                began = began or time.perf_counter()
                while (early := began + item.due - time.perf_counter()) > 0:  # the loop's clock is coarser
                    await asyncio.sleep(early)
                await places.acquire()
                now = time.perf_counter() - began
                samples.append(sample := RequestTiming(now if rate is None else item.due))
                tally.sent += 1
                tally.max_send_delay = max(tally.max_send_delay, 0 if most else now - sample.start)
                task = group.create_task(self._measure(item, body, sample, began + sample.start, tally))
                task.add_done_callback(lambda _: places.release())
                await asyncio.sleep(0)  # it goes out before the next is made
        return BenchRun(rate, max(sample.start + sample.end for sample in samples), samples)

    async def _measure(
        self, item: BenchRequest, body: bytes, sample: RequestTiming, start: float, tally: RunProgress
    ) -> None:
        target = self.target
        try:
            url = target.url + target.route.path
            async with self._session.post(url, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    raise _FailedError(await _refusal(response))
                times, counts = await self._listen(response)
        except TimeoutError:
            sample.error = f"no whole answer within {target.timeout:g} s"
        except msgspec.DecodeError as error:
            sample.error = f"its answer is not of this --backend: {one_line(error)}"
        except (_FailedError, *BROKEN) as error:
            sample.error = printable(one_line(error))
        else:
            if target.stream:
                times = times or [time.perf_counter()]
                sample.first_token = round(times[0] - start, 6)
                sample.gaps = [round(later - earlier, 6) for earlier, later in pairwise(times)]
            sample.input_tokens = item.input_tokens if counts.prompt_tokens is None else counts.prompt_tokens
            sample.output_tokens = len(times) if counts.completion_tokens is None else counts.completion_tokens
            sample.cached_tokens = counts.cached_tokens
        sample.end = round(time.perf_counter() - start, 6)
        tally.ended += 1
        tally.failed += sample.error is not None

    async def _listen(self, response: aiohttp.ClientResponse) -> tuple[list[float], TokenCounts]:
        """When each token came, and the server's last counts."""
        times, counts, finished = list[float](), TokenCounts(), False
        async for now, data in _events(response) if self.target.stream else _whole(response):
            heard = self.target.route.parse_event(data)
            if heard.error:
                raise _FailedError(_message(heard.error))
            # A last event of /generate may only repeat the count.
            if heard.has_token and not (heard.finished and heard.counts and _repeats(heard.counts, counts)):
                times.append(now)
            counts, finished = heard.counts or counts, finished or heard.finished
        if not finished:
            raise _FailedError("its answer broke off with no reason to finish")
        return times, counts


def _repeats(new: TokenCounts, old: TokenCounts) -> bool:
    return new.completion_tokens is not None and new.completion_tokens == old.completion_tokens


async def _whole(response: aiohttp.ClientResponse) -> AsyncIterator[tuple[float, bytes]]:
    data = await response.read()
    yield time.perf_counter(), data


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[tuple[float, bytes]]:
    """The data of each, with when it was read."""
    rest = b""
    async for chunk in response.content.iter_any():
        now = time.perf_counter()
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                yield now, data
        if len(rest) > MOST_EVENT_BYTES:
            raise _FailedError("its answer is not a stream of events")


async def _refusal(response: aiohttp.ClientResponse) -> str:
    try:
        said = await response.content.readexactly(MOST_ERROR_BYTES)
    except asyncio.IncompleteReadError as shorter:
        said = shorter.partial
    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return f"{response.status}: {_message(msgspec.json.decode(said))}"
    return f"{response.status}: {said.decode(errors='replace')[:200] or response.reason}"


def _message(error: object) -> str:
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
        error = inner
    return str(error)
