"""The API key, and the cluster key on the routes that act on a worker."""

import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from pdserve.api.dialect import error_response
from pdserve.cluster_key import HEADER, accepted
from pdserve.errors import Failure

OPEN_ROUTES = ("/health", "/health_generate", "/readiness", "/metrics")  # for probes and scrapers
GUARDED_ROUTES = ("/drain", "/role", "/flush_cache", "/abort_request", "/start_profile", "/stop_profile")
NO_API_KEY = Failure(401, "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
NO_CLUSTER_KEY = Failure(401, "this route needs the cluster key. Send it as `Authorization: Bearer KEY`.")


class RequireKey:
    def __init__(self, app: ASGIApp, api_key: str | None, cluster_keys: tuple[bytes, ...]) -> None:
        self._app, self._api_key, self._admins = app, api_key, accepted(cluster_keys)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure = self._refusal(scope["path"], Headers(scope=scope))
        app = self._app if failure is None else error_response(failure, {"www-authenticate": "Bearer"})
        await app(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> Failure | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        shown = [token] if scheme.lower() == "bearer" else []
        if self._admins and path.rstrip("\n") in GUARDED_ROUTES:  # older Starlettes route a path with one
            return None if _among([*shown, *headers.get(HEADER, "").split(",")], self._admins) else NO_CLUSTER_KEY
        return None if self._api_key is None or path in OPEN_ROUTES or _among(shown, [self._api_key]) else NO_API_KEY


def _among(shown: Sequence[str], keys: Sequence[str]) -> bool:
    return any(hmac.compare_digest(each.strip().encode("latin-1"), key.encode()) for each in shown for key in keys)
