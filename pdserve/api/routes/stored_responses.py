"""A worker's side of stored responses (`router/protocol/response_store.py`), for clients that call it directly."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import msgspec
from fastapi import Request, Response

from pdserve.api.failover.resume_log import PromptStarted
from pdserve.api.input.bodies import CommonFields, Json
from pdserve.api.input.headers import RouterHeaders
from pdserve.api.input.limits import MAX_BODY_BYTES
from pdserve.api.input.parsing import check_json_size, parse
from pdserve.api.input.processor import InputProcessor
from pdserve.api.middleware import replace_body, take_body
from pdserve.api.routes.base import MakeHandler
from pdserve.api.routes.endpoint import INLINE_BYTES
from pdserve.api.routes.response import maybe_in_thread
from pdserve.api.routes.responses import ResponsesHandler
from pdserve.api.state import ServerState
from pdserve.errors import RequestError
from router.protocol.headers import OUR_BALANCER_HEADER
from router.protocol.response_store import EVICT_SECONDS, PendingTurn, ResponseStore, StoreError


class StoredResponses:
    """The responses that this worker has given to its own clients."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._store = ResponseStore(state.config.response_store_memory << 20, state.config.response_store_timeout)
        self._evict_timer: asyncio.TimerHandle | None = None  # while anything is stored

    async def continue_conversation(self, request: Request) -> MakeHandler:
        """Puts the stored items that a request refers to into its body. The handler will store its response."""
        if OUR_BALANCER_HEADER in request.headers:  # which does both itself
            return ResponsesHandler
        self._state.require_loaded()
        body = take_body(request)
        fields = await maybe_in_thread(len(body) > INLINE_BYTES, partial(self._split_fields, body))
        given_input = fields.get("input")
        with _as_request_error():
            turn = self._store.begin(fields, MAX_BODY_BYTES, time.monotonic())
        replace_body(request, body if fields.get("input") is given_input else bytearray(msgspec.json.encode(fields)))
        return ResponsesHandler if turn is None else self._storing_handler(turn)

    def get(self, response_id: str) -> Response:
        with _as_request_error():
            return Response(self._store.get(response_id, time.monotonic()), media_type="application/json")

    def delete(self, response_id: str) -> Response:
        with _as_request_error():
            return Response(self._store.delete(response_id, time.monotonic()), media_type="application/json")

    def _split_fields(self, body: bytearray) -> dict[str, msgspec.Raw]:
        check_json_size(body, self._state.engine.info.context_length)
        return parse(body, dict[str, msgspec.Raw])

    def _add(self, turn: PendingTurn, response: bytes) -> None:
        self._store.add(turn, response, time.monotonic())
        if self._evict_timer is None:
            self._evict()

    def _evict(self) -> None:
        self._store.evict(time.monotonic())
        loop = asyncio.get_running_loop()
        self._evict_timer = loop.call_later(EVICT_SECONDS, self._evict) if self._store.num_bytes else None

    def _storing_handler(self, turn: PendingTurn) -> MakeHandler:
        loop = asyncio.get_running_loop()

        def store(response: Json) -> None:
            loop.call_soon_threadsafe(self._add, turn, msgspec.json.encode(response))

        def make_handler(
            processor: InputProcessor, common: CommonFields, headers: RouterHeaders, resumed: PromptStarted | None
        ) -> ResponsesHandler:
            handler = ResponsesHandler(processor, common, headers, resumed)
            handler.on_finished = store
            return handler

        return make_handler


@contextmanager
def _as_request_error() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise RequestError(str(error), error.status) from None
