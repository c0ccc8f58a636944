"""The API key: who may call the balancer, and what it shows to workers."""

import hmac

from aiohttp import web

from router.errors import RouteError

OPEN = frozenset({"/health", "/health_generate", "/liveness", "/readiness", "/metrics"})


def admit(request: web.BaseRequest, key: str | None) -> None:
    if key is None or request.path in OPEN:
        return
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if (
        not hmac.compare_digest(token.strip().encode(errors="surrogateescape"), key.encode())
        or scheme.lower() != "bearer"
    ):
        raise RouteError(401, "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")


def credentials(key: str | None, request: web.BaseRequest) -> dict[str, str]:
    """The headers for a worker: our key for it, or else whatever the client showed."""
    value = request.headers.get("authorization", "") if key is None else f"Bearer {key}"
    return {"authorization": value} if value and value.isascii() and value.isprintable() else {}
