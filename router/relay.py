"""One request, as one operation over two legs."""

import asyncio
import contextlib
import logging
import re
import secrets
from collections.abc import AsyncIterator

import aiohttp
import msgspec
from aiohttp import web

from router.body import fields_of, lead_of, read
from router.errors import RouteError
from router.fleet import Fleet, Worker
from router.interrupt import Interrupt
from router.metrics import Metrics

log = logging.getLogger(__name__)

RETRIED = (409, 502, 503)  # 409: these two cannot pair, but others may
PREFILL_LINGER_SECONDS = 1.0  # its answer comes with the first token; hanging up on it would cost a connection
LAST_WORD_SECONDS = 10.0  # for a client to read the error that ends its stream
DONE = b"data: [DONE]\n\n"
TOKEN_LINE = re.compile(rb"\n:[^\n]*")  # a literal start is found many times faster than ^


async def relay(fleet: Fleet, metrics: Metrics, request: web.BaseRequest) -> web.StreamResponse:
    status = 499  # unless something else happens before the client leaves
    try:
        operation = Relay(fleet, metrics, request, fields_of(await read(request, fleet.settings.max_body_bytes)))
        response = await operation.run()
        status = operation.status
    except RouteError as error:
        status = error.status
        raise
    finally:
        metrics.requests.labels(status).inc()
    return response


class Relay:
    def __init__(
        self, fleet: Fleet, metrics: Metrics, request: web.BaseRequest, fields: dict[str, msgspec.Raw]
    ) -> None:
        self._fleet, self._metrics, self._request, self._fields = fleet, metrics, request, fields
        # One seed for every attempt, used where the body has none. Decode gives the prompt's logprobs too.
        self._headers = {"x-pdserve-seed": str(fleet.seeds.getrandbits(63)), "x-pdserve-whole": "1"}
        self._stream: web.StreamResponse | None = None
        self.status = 200  # of the outcome, even where the stream's header had to say 200

    async def run(self) -> web.StreamResponse:
        seconds = self._fleet.settings.request_timeout
        try:
            async with asyncio.timeout(seconds):
                return await self._try_pairs()
        except TimeoutError:
            error = RouteError(504, f"the request did not finish within its deadline of {seconds:g} s")
        except RouteError as caught:
            error = caught
        self.status = error.status
        if self._stream is None:
            return error.response()
        await self._end_stream(self._stream, error)
        return self._stream

    async def _end_stream(self, stream: web.StreamResponse, error: RouteError) -> None:
        if (transport := self._request.transport) is None:
            return
        try:
            async with asyncio.timeout(LAST_WORD_SECONDS):
                while transport.get_write_buffer_size():  # aiohttp cannot wait again after a write was interrupted
                    await asyncio.sleep(0.05)
                await stream.write_eof(b"data: " + error.body + b"\n\n" + DONE)
        except (ConnectionError, TimeoutError):
            transport.abort()

    async def _try_pairs(self) -> web.StreamResponse:
        """While the client has seen nothing, a fault means another try: elsewhere, or once more on a lone pair."""
        fleet, lead = self._fleet, lead_of(self._fields)
        await fleet.wait_for_pair()
        errors: dict[tuple[Worker, Worker], RouteError] = {}
        for attempt in range(fleet.settings.attempts):
            failed = [worker for both in errors for worker in both]
            pair = (fleet.pick("prefill", failed, lead), fleet.pick("decode", failed, lead))
            self._metrics.retries.inc(attempt > 0)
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
                with worker.call(own, leg=True):
                    async with self._post(worker, body, self._headers) as answer:
                        _check(worker, answer, await answer.read())
        except RouteError as error:
            if self._stream is None:  # otherwise the state has crossed, or decode will say that it did not
                decoding.fire(error)

    async def _decode(self, worker: Worker, body: bytes, interrupt: Interrupt) -> web.StreamResponse:
        with worker.call(interrupt, leg=True):
            async with self._post(worker, body, self._headers | {"x-pdserve-token-ids": "1"}) as answer:
                if answer.status == 200 and answer.content_type == "text/event-stream":
                    return await self._relay_events(worker, answer)
                content = await answer.read()
                _check(worker, answer, content)
                return web.Response(body=content, content_type="application/json")

    async def _relay_events(self, worker: Worker, answer: aiohttp.ClientResponse) -> web.StreamResponse:
        """Pass on whole events only, so that an error event can always follow."""
        ended = False
        async for whole in whole_events(answer.content.iter_any()):
            lines, count = TOKEN_LINE.subn(b"", b"\n" + whole)
            events = lines[1:]
            self._metrics.tokens.inc(count)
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
        return self._fleet.send(worker, self._request, "POST", self._request.path, body, headers)


async def whole_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytearray]:
    """Runs of whole events. Each byte is searched once, however long its event."""
    pending = bytearray()
    async for chunk in chunks:
        searched = max(0, len(pending) - 1)
        pending += chunk
        if (end := pending.rfind(b"\n\n", searched)) >= 0:
            whole, pending = pending, pending[end + 2 :]
            del whole[end + 2 :]
            yield whole


def _check(worker: Worker, answer: aiohttp.ClientResponse, content: bytes) -> None:
    if answer.status in (404, 405) or 300 <= answer.status < 400:
        raise RouteError(502, f"{worker} has no route {answer.url.path}, so it is not a worker")
    if answer.status != 200:
        passed_on = content if answer.content_type == "application/json" else None
        raise RouteError(answer.status, f"{worker} answered {answer.status} {answer.reason}", passed_on)
