"""Puts a client's question to one worker, or to all."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec
from aiohttp import web

from router.errors import RouteError
from router.interrupt import Interrupt
from router.workers.registry import WorkerRegistry
from router.workers.worker import Worker

T = TypeVar("T")

json_object = msgspec.json.Decoder(dict[str, Any]).decode


@dataclass(frozen=True)
class FanOut(Generic[T]):
    fleet: WorkerRegistry
    request: web.BaseRequest
    path: str
    decode: Callable[[bytes], T]
    method: str = "GET"
    body: bytes | None = None
    slow: bool = False  # may take as long as a request, while the worker is heard from
    failures: dict[Worker, RouteError] = field(default_factory=dict)

    async def ask(self, worker: Worker) -> T:
        if not worker.reachable:
            raise RouteError(502, f"{worker} is down: {worker.status}")
        settings, shown = self.fleet.settings, self.request.headers
        seconds = settings.request_timeout if self.slow else settings.heartbeat_timeout
        try:
            async with asyncio.timeout(seconds), Interrupt(asyncio.get_running_loop()) as interrupt:
                with worker.call(interrupt):
                    async with self.fleet.send(worker, shown, self.method, self.path, self.body) as answer:
                        content = await answer.read()
            if answer.status == 200:
                return self.decode(content)
        except TimeoutError:
            raise RouteError(504, f"{worker} did not answer {self.path} within {seconds:g} s") from None
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise RouteError(502, f"{worker} gave a malformed answer to {self.path}") from error
        status = answer.status if answer.status in (400, 401, 503) else 502
        raise RouteError(status, f"{worker} answered {answer.status}: {_reason(content)}")

    async def ask_all(self, workers: Iterable[Worker] | None = None, *, keyless: bool = False) -> dict[Worker, T]:
        """Those that fail are left in `failures`. Unless `keyless`, no answer for want of a key is a 401."""

        async def outcome(worker: Worker) -> T | RouteError:
            try:
                return await self.ask(worker)
            except RouteError as error:
                return error

        asked, answers = list(self.fleet.workers.values() if workers is None else workers), {}
        for worker, result in zip(asked, await asyncio.gather(*map(outcome, asked)), strict=True):
            if isinstance(result, RouteError):
                self.failures[worker] = result
            else:
                answers[worker] = result
        if not (answers or keyless) and any(error.status == 401 for error in self.failures.values()):
            raise RouteError(401, self.complaint())
        return answers

    def complaint(self) -> str:
        return "; ".join(map(str, self.failures.values()))

    def require_all(self) -> None:
        if self.failures:
            raise RouteError(max(error.status for error in self.failures.values()), self.complaint())


class _Message(msgspec.Struct):
    message: str


def _reason(content: bytes) -> str:
    try:
        return msgspec.json.decode(content, type=_Message).message
    except (ValueError, msgspec.DecodeError, RecursionError):
        return " ".join(content[:400].decode(errors="replace").split())
