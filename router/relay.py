"""One request, as one operation over two legs."""

import asyncio
import contextlib
import io
import logging
import re
import secrets
from dataclasses import dataclass

import aiohttp
import msgspec
from aiohttp import web
from prometheus_client import Counter

from router.errors import RouteError
from router.fleet import Fleet, Worker
from router.interrupt import Interrupt

log = logging.getLogger(__name__)

ATTEMPTS = 3
RETRIED = (409, 502, 503)  # 409: these two cannot pair, but others may
PREFILL_LINGER_SECONDS = 1.0  # its answer comes with the first token; hanging up on it would cost a connection
DONE = b"data: [DONE]\n\n"
TOKEN_LINE = re.compile(rb"^:[^\n]*\n", re.MULTILINE)

_fields = msgspec.json.Decoder(dict[str, msgspec.Raw])


@dataclass(frozen=True)
class Upstream:
    fleet: Fleet
    client: aiohttp.ClientSession
    timeout: float
    retries: Counter
    tokens: Counter


class Relay:
    def __init__(self, upstream: Upstream, request: web.Request, body: bytes) -> None:
        self._upstream, self._request = upstream, request
        try:
            fields = _fields.decode(body.removeprefix(b"\xef\xbb\xbf"))
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise RouteError(400, f"the body is not a valid JSON object: {error}") from error
        self._fields = {name: value for name, value in fields.items() if not name.startswith("bootstrap_")}
        # One seed for every attempt, used where the body has none.
        self._headers = {"content-type": "application/json", "x-pdserve-seed": str(secrets.randbits(63))}
        self._stream: web.StreamResponse | None = None
        self.status = 200  # of the outcome, even where the stream's header had to say 200

    async def run(self) -> web.StreamResponse:
        try:
            async with asyncio.timeout(self._upstream.timeout):
                return await self._try_pairs()
        except TimeoutError:
            error = RouteError(504, f"the request did not finish within its deadline of {self._upstream.timeout:g} s")
        except RouteError as caught:
            error = caught
        self.status = error.status
        if self._stream is None:
            return error.response()
        with contextlib.suppress(ConnectionError):
            await self._stream.write_eof(b"data: " + error.body + b"\n\n" + DONE)
        return self._stream

    async def _try_pairs(self) -> web.StreamResponse:
        """While the client has seen nothing, a fault means another try: elsewhere, or once more on a lone pair."""
        fleet = self._upstream.fleet
        await fleet.wait_for_pair()
        errors: dict[tuple[Worker, Worker], RouteError] = {}
        for attempt in range(ATTEMPTS):
            failed = [worker for both in errors for worker in both]
            pair = (fleet.pick("prefill", failed), fleet.pick("decode", failed))
            self._upstream.retries.inc(attempt > 0)
            try:
                return await self._attempt(*pair)
            except RouteError as error:
                if self._stream is not None or error.status not in RETRIED:
                    raise
                log.warning("%s and %s failed a request: %s", *pair, error)
                if pair in errors or fleet.shortage():
                    raise errors.get(pair, error) from None  # a pair's first error is nearest to the cause
                errors[pair] = error
        raise errors[pair]

    async def _attempt(self, prefill: Worker, decode: Worker) -> web.StreamResponse:
        body = msgspec.json.encode(self._fields | prefill.bootstrap | {"bootstrap_room": secrets.randbits(63)})
        async with Interrupt() as interrupt:
            prefill.legs.add(own := Interrupt())  # at once, so that the next pick sees it
            prefilling = asyncio.create_task(self._prefill(prefill, body, own, interrupt))
            prefilling.add_done_callback(lambda _: prefill.legs.discard(own))
            try:
                response = await self._decode(decode, body, interrupt)
            except BaseException:
                prefilling.cancel()
                raise
        if not prefilling.done():
            asyncio.get_running_loop().call_later(PREFILL_LINGER_SECONDS, prefilling.cancel)
        return response

    async def _prefill(self, worker: Worker, body: bytes, own: Interrupt, decoding: Interrupt) -> None:
        try:
            async with own:
                with worker.leg(own):
                    async with self._post(worker, body, self._headers) as answer:
                        _check(worker, answer, await answer.read())
        except RouteError as error:
            if self._stream is None:  # otherwise the state has crossed, or decode will say that it did not
                decoding.fire(error)

    async def _decode(self, worker: Worker, body: bytes, interrupt: Interrupt) -> web.StreamResponse:
        with worker.leg(interrupt):
            async with self._post(worker, body, self._headers | {"x-pdserve-token-ids": "1"}) as answer:
                if answer.status == 200 and answer.content_type == "text/event-stream":
                    return await self._relay_events(worker, answer)
                content = await answer.read()
                _check(worker, answer, content)
                return web.Response(body=content, content_type="application/json")

    async def _relay_events(self, worker: Worker, answer: aiohttp.ClientResponse) -> web.StreamResponse:
        """Pass on whole events only, so that an error event can always follow."""
        partial, ended = b"", False
        async for chunk in answer.content.iter_any():
            events, separator, partial = (partial + chunk).rpartition(b"\n\n")
            if not separator:
                continue
            events, count = TOKEN_LINE.subn(b"", events + separator)
            self._upstream.tokens.inc(count)
            ended = events.endswith(DONE)
            try:
                if self._stream is None:
                    headers = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
                    self._stream = web.StreamResponse(headers=headers)
                    await self._stream.prepare(self._request)
                await self._stream.write(events)
            except ConnectionError as error:
                raise RouteError(499, "the client left") from error
        if not ended or self._stream is None:
            raise RouteError(502, f"{worker} ended its stream early")
        return self._stream

    def _post(
        self, worker: Worker, body: bytes, headers: dict[str, str]
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        payload = aiohttp.BytesIOPayload(io.BytesIO(body)) if len(body) > 1 << 20 else body
        return self._upstream.client.post(worker.url + self._request.path, data=payload, headers=headers)


def _check(worker: Worker, answer: aiohttp.ClientResponse, content: bytes) -> None:
    if answer.status in (404, 405):
        raise RouteError(502, f"{worker} has no route {answer.url.path}, so it is not a worker")
    if answer.status != 200:
        passed_on = content if answer.content_type == "application/json" else None
        raise RouteError(answer.status, f"{worker} answered {answer.status} {answer.reason}", passed_on)
