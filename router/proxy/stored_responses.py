"""The balancer's side of stored responses (`protocol/response_store.py`): it continues, keeps and serves them."""

import asyncio
import time
from dataclasses import dataclass

import msgspec
from aiohttp import web

from router.errors import RouteError
from router.guards.refusal import RefusedError
from router.guards.uploads import Upload
from router.protocol.apis import RESPONSES_PATH, no_such_route
from router.protocol.response_store import EVICT_SECONDS, PendingTurn, StoreError
from router.state import RouterState


class _LastEvent(msgspec.Struct):
    response: msgspec.Raw


def continue_conversation(state: RouterState, fields: dict[str, msgspec.Raw], upload: Upload) -> PendingTurn | None:
    """Puts the stored items that a request refers to into its `input`. They count as a part of its body."""
    other_bytes = sum(len(name) + len(value) + len('"":,') for name, value in fields.items() if name != "input")
    given_input = fields.get("input")
    try:
        turn = state.response_store.begin(fields, state.settings.max_body_bytes - other_bytes, time.monotonic())
        if fields.get("input") is not given_input:
            upload.count_whole(other_bytes + len(fields["input"]))
    except (StoreError, RefusedError) as error:
        raise RouteError(error.status, str(error)) from None
    return turn


def keep_response(state: RouterState, turn: PendingTurn, answer: bytes, *, streamed: bool) -> None:
    """Stores the response in a whole answer, or in the last of a stream's events."""
    if streamed:
        _, _, data = answer.rpartition(b"\ndata: ")
        answer = bytes(msgspec.json.decode(data, type=_LastEvent).response)
    state.response_store.add(turn, answer, time.monotonic())


async def keep_evicting(state: RouterState) -> None:
    while True:
        await asyncio.sleep(EVICT_SECONDS)
        state.response_store.evict(time.monotonic())


@dataclass(frozen=True)
class StoredResponseRoute:
    """`/v1/responses/{id}`."""

    state: RouterState

    async def handle(self, request: web.BaseRequest) -> web.Response:
        response_id = request.path.removeprefix(f"{RESPONSES_PATH}/")
        if request.method == "POST" or "/" in response_id:
            raise RouteError(404, no_such_route(request.method, request.path))
        if request.query.get("stream") == "true":
            raise RouteError(400, "a stored response cannot be streamed")
        store = self.state.response_store
        action = store.delete if request.method == "DELETE" else store.get
        try:
            return web.Response(body=action(response_id, time.monotonic()), content_type="application/json")
        except StoreError as error:
            raise RouteError(error.status, str(error)) from None
