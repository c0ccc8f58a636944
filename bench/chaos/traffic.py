"""Waves of requests, whose answers are compared with those of an undisturbed server."""

import asyncio
import contextlib
import json
import random
import re
import time
import zlib
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable

import aiohttp
import msgspec

from bench.chaos.answers import BadAnswerError, differences, fetch_answer
from bench.chaos.cluster import RunAbortedError
from bench.chaos.request_mix import ChaosRequest, seeded_request

CLIENTS = 16
LONG_AT_FIRST = 8  # of each wave
LEAVERS, LEAVE_SECONDS = 2, 0.6  # further clients in each wave, who hang up and must leave nothing behind
ENDING = re.compile(rb'"finish_reason":(?:\[|\{"type":)?"(\w+)"')


class CheckedTraffic:
    def __init__(self, client: aiohttp.ClientSession, seed: int, requests: int, waves: int) -> None:
        self.waves = [range(requests * wave // waves, requests * (wave + 1) // waves) for wave in range(waves)]
        self.sent, self.slowest = 0, 0.0
        self.problems: list[str] = []
        self.endings = Counter[str]()
        self._client, self._seed = client, seed
        self._long = {number for wave in self.waves for number in wave[:LONG_AT_FIRST]}
        self._expected: dict[int, bytes] = {}

    async def record_expected(self, url: str) -> None:
        async def record(number: int) -> None:
            try:
                packed = msgspec.json.encode(await fetch_answer(self._client, url, self._request(number)))
            except BadAnswerError as error:
                raise RunAbortedError(f"undisturbed, {self._describe(number)} gave {error}") from error
            self._expected[number] = zlib.compress(packed, 1)
            self.endings.update({ending.decode() for ending in ENDING.findall(packed)})

        await _run_concurrently(record, (number for wave in self.waves for number in wave), 2 * CLIENTS)

    async def send(self, url: str, wave: range, *, pause: float = 0) -> None:
        async def check(number: int) -> None:
            began = time.monotonic()
            try:
                answer = await fetch_answer(self._client, url, self._request(number))
                problem = next(differences(answer, msgspec.json.decode(zlib.decompress(self._expected[number]))), None)
            except BadAnswerError as error:
                problem = f"it failed: {error}"
            self.sent, self.slowest = self.sent + 1, max(self.slowest, time.monotonic() - began)
            if problem is not None:
                self.problems.append(f"{time.strftime('%X')} {problem}\n    {self._describe(number)}")

        async def leave(number: int) -> None:
            with contextlib.suppress(TimeoutError, BadAnswerError):
                async with asyncio.timeout(random.Random(number).uniform(0, LEAVE_SECONDS)):
                    await fetch_answer(self._client, url, seeded_request(self._seed, -1 - number, long=True))

        await asyncio.gather(
            _run_concurrently(check, wave, CLIENTS, pause), _run_concurrently(leave, wave[:LEAVERS], LEAVERS)
        )

    def _request(self, number: int) -> ChaosRequest:
        return seeded_request(self._seed, number, long=number in self._long)

    def _describe(self, number: int) -> str:
        path, body = self._request(number)
        return f"request {number} to {path}, {json.dumps(body, ensure_ascii=False):.1500}"


async def _run_concurrently(
    job: Callable[[int], Coroutine[None, None, None]], numbers: Iterable[int], clients: int, pause: float = 0
) -> None:
    free_clients = asyncio.Semaphore(clients)
    async with asyncio.TaskGroup() as group:
        for number in numbers:
            await free_clients.acquire()
            group.create_task(job(number)).add_done_callback(lambda _: free_clients.release())
            await asyncio.sleep(pause)
