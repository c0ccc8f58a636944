"""What a request passes before any route sees it: the checks of its origin and keys, and the memory budget for bodies.

The rules are those of `router/guards/`, which the balancer applies too.
"""

import asyncio
import contextlib
from collections.abc import Mapping

from fastapi import Request, Response
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdserve.api.error_responses import error_response
from pdserve.api.input.headers import resume_log_bytes
from pdserve.api.input.limits import MAX_BODY_BYTES
from pdserve.config import WorkerConfig
from pdserve.errors import Failure, RequestError
from pdserve.system.cluster_key import accepted_tokens
from router.guards.access import KeyRules
from router.guards.origins import OriginRules, preflight_headers
from router.guards.refusal import RefusedError
from router.guards.uploads import BodyBudget, Upload
from router.protocol.apis import PROMPT_ROUTES, RESPONSES_PATH, api_of

BODY_KEY = "pdserve.body"  # the keys in a request's scope
UPLOAD_KEY = "pdserve.upload"
MAX_CONTROL_BODY_BYTES = 1 << 20  # on the routes that take no prompt
LINGER_SECONDS = 10.0  # for the rest of a refused body. To close before would reset the connection, and lose the error.


def take_body(request: Request) -> bytearray:
    """The body that the middleware has read. It can be taken once, so that it is freed when its reader is done."""
    body: bytearray = request.scope.pop(BODY_KEY)
    return body


def replace_body(request: Request, body: bytearray) -> None:
    """Has `take_body` give this one, which counts against the memory budget in place of the client's."""
    upload: Upload = request.scope[UPLOAD_KEY]
    try:
        upload.count_whole(len(body))
    except RefusedError as error:
        raise RequestError(str(error), error.status) from None
    request.scope[BODY_KEY] = body


class AccessMiddleware:
    """ASGI middleware that refuses a request, or else reads its whole body for `take_body` and passes it on."""

    def __init__(self, app: ASGIApp, config: WorkerConfig, cluster_keys: tuple[bytes, ...], loopback: bool) -> None:
        self._app = app
        self._origins = OriginRules(
            local_only=loopback and config.api_key is None,
            allowed_hosts=config.allowed_hosts,
            allowed_origins=config.cors_allowed_origins,
            own_names=(config.host, config.advertise_host or config.host),
        )
        self._keys = KeyRules(
            config.api_key, accepted_tokens(cluster_keys), trusts_callers=loopback or config.trust_network
        )
        self._budget = BodyBudget(config.max_body_memory << 20, config.request_timeout)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"]
        path = scope["path"]
        headers = Headers(scope=scope)
        body = _BodyReader(receive)
        takes_prompt = method in ("POST", "PUT") and path in PROMPT_ROUTES
        with Upload(self._budget, control=not takes_prompt) as upload:
            try:
                cors_headers = self._origins.check(method, path, headers)
                if cors_headers:
                    send = _with_headers(send, cors_headers)
                    if method == "OPTIONS":
                        return await body.respond_and_close(Response(None, 204, preflight_headers(headers)), send)
                self._keys.check(method, path, headers)
                limit = MAX_BODY_BYTES + resume_log_bytes(headers) if takes_prompt else MAX_CONTROL_BODY_BYTES
                scope[BODY_KEY] = await upload.receive(body.read, int(headers.get("content-length", 0)), limit)
            except RefusedError as error:
                failure = Failure(error.status, str(error))
            except RequestError as error:
                failure = error.failure
            except ClientDisconnect:
                return None
            else:
                scope[UPLOAD_KEY] = upload
                try:
                    if upload.is_counted or path == RESPONSES_PATH:  # whose body may grow by stored items
                        return await self._serve_evictable(scope, receive, send, upload)
                    return await self._app(scope, receive, send)
                finally:
                    scope.pop(BODY_KEY, None)  # an idle connection keeps its last scope
        challenge = {"www-authenticate": "Bearer"} if failure.status == 401 else None
        return await body.respond_and_close(error_response(api_of(path), failure, challenge), send)

    async def _serve_evictable(self, scope: Scope, receive: Receive, send: Send, upload: Upload) -> None:
        """Serves a request whose body counts against the budget until its end, for what was parsed from it.

        If its client stops reading, the budget may evict it to make room, and uvicorn then closes its connection.
        """
        timeout = asyncio.timeout(None)

        def evict() -> None:
            timeout.reschedule(0)

        async def send_unless_evicted(message: Message) -> None:
            with upload.waiting_for_client(evict):
                await send(message)

        try:
            async with timeout:
                await self._app(scope, receive, send_unless_evicted)
        except TimeoutError:
            if not timeout.expired():
                raise


class _BodyReader:
    """Reads a request's body from ASGI messages."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._has_more = True

    async def read(self) -> bytes:
        """The next chunk, or nothing at the end."""
        chunk = b""
        while self._has_more and not chunk:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk = message["body"]
            self._has_more = message["more_body"]
        return chunk

    async def respond_and_close(self, response: Response, send: Send) -> None:
        """Sends the response, and closes the connection once the rest of the body has come or the time is up."""
        response.headers["connection"] = "close"
        await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
        await send({"type": "http.response.body", "body": response.body, "more_body": True})
        with contextlib.suppress(TimeoutError, ClientDisconnect):
            async with asyncio.timeout(LINGER_SECONDS):
                while await self.read():
                    pass
        await send({"type": "http.response.body"})


def _with_headers(send: Send, headers: Mapping[str, str]) -> Send:
    """Wraps `send`, to add these headers to the response."""

    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update(headers)
        await send(message)

    return send_with_headers
