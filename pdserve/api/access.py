"""The API key."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from pdserve.api.exchange import error_response
from pdserve.errors import Failure

OPEN_ROUTES = ("/health", "/health_generate", "/readiness", "/metrics")  # for probes and scrapers
REFUSED = Failure(401, "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        holds_key = scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self._key)
        admitted = holds_key or scope["path"] in OPEN_ROUTES
        await (self._app if admitted else error_response(REFUSED, {"www-authenticate": "Bearer"}))(scope, receive, send)
