"""Calls an admin route of one worker, or of many at once, on behalf of a client."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec
from aiohttp import web

from router.errors import MALFORMED_JSON, RouteError, error_message
from router.interrupt import Interrupt
from router.protocol.apis import TOKENIZER_ROUTES
from router.state import RouterState
from router.workers.worker import Worker

T = TypeVar("T")

PASSED_ON_STATUSES = (400, 401, 413, 429, 503)  # any other error of a worker's becomes a 502


@dataclass(frozen=True)
class FanOut(Generic[T]):
    """One call, to be made to any number of workers. `decode` reads the body of each answer."""

    state: RouterState
    request: web.BaseRequest  # the client's, for its credentials
    path: str
    decode: Callable[[bytes], T]
    method: str = "GET"
    body: bytes | None = None
    slow: bool = False  # it may take as long as a request, while the worker passes its health checks
    failures: dict[Worker, RouteError] = field(default_factory=dict)

    async def ask(self, worker: Worker) -> T:
        """Returns one worker's answer, or raises."""
        if not worker.reachable:
            raise RouteError(502, f"{worker} is down: {worker.status}")
        settings = self.state.settings
        timeout = settings.request_timeout if self.slow else settings.heartbeat_timeout
        try:
            async with asyncio.timeout(timeout), Interrupt(asyncio.get_running_loop()) as interrupt:
                with worker.tracking(interrupt):
                    call = self.state.registry.send(worker, self.request.headers, self.method, self.path, self.body)
                    async with call as response:
                        content = await response.read()
            if response.status == 200:
                return self.decode(content)
        except TimeoutError:
            raise RouteError(504, f"{worker} did not answer {self.path} within {timeout:g} s") from None
        except MALFORMED_JSON as error:
            raise RouteError(502, f"{worker} gave a malformed answer to {self.path}") from error
        status = response.status if response.status in PASSED_ON_STATUSES else 502
        is_about_request = status == 400 and self.path in TOKENIZER_ROUTES and error_message(content)
        message = f"{worker} answered {response.status}: {_reason(content)}"
        raise RouteError(status, message, content if is_about_request else None)

    async def ask_all(self, workers: Iterable[Worker], *, ignore_unauthorized: bool = False) -> dict[Worker, T]:
        """Returns the answers of those that give one, and leaves the others in `failures`.

        If none answers and some want a key, that is a 401, unless it is to be ignored.
        """
        workers = list(workers)
        results = await asyncio.gather(*map(self._answer_or_error, workers))
        answers = {}
        for worker, result in zip(workers, results, strict=True):
            if isinstance(result, RouteError):
                self.failures[worker] = result
            else:
                answers[worker] = result
        if not answers and not ignore_unauthorized and any(error.status == 401 for error in self.failures.values()):
            raise RouteError(401, "; ".join(self.failure_messages()))
        return answers

    def failure_messages(self) -> list[str]:
        return [str(error) for error in self.failures.values()]

    def raise_if_any_failed(self) -> None:
        if self.failures:
            status = max(error.status for error in self.failures.values())
            raise RouteError(status, "; ".join(self.failure_messages()))

    async def _answer_or_error(self, worker: Worker) -> T | RouteError:
        try:
            return await self.ask(worker)
        except RouteError as error:
            return error


class _MessageBody(msgspec.Struct):
    message: str


def _reason(content: bytes) -> str:
    """The message in an error's body, which may be JSON or text."""
    if message := error_message(content):
        return message
    try:
        return msgspec.json.decode(content, type=_MessageBody).message
    except MALFORMED_JSON:
        return " ".join(content[:400].decode(errors="replace").split())
