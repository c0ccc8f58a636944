"""The API key and the cluster key: who may call the balancer, and what it shows to workers."""

import hmac
from collections.abc import Iterable, Mapping

from router.errors import RouteError
from router.settings import Settings

OPEN = frozenset({"/health", "/health_generate", "/liveness", "/readiness", "/metrics", "/", "/page.css", "/page.js"})
GUARDED = frozenset({"/register", "/flush_cache", "/abort_request", "/drain", "/role"})  # here or on workers
CLUSTER_HEADER = "x-pdserve-key"
MOST_TOKENS = 8


def admit(path: str, method: str, headers: Mapping[str, str], settings: Settings) -> None:
    """`headers` must answer to names in lower case."""
    if settings.cluster_tokens and (path in GUARDED or (path.startswith("/workers") and method not in ("GET", "HEAD"))):
        shown = [*headers.get(CLUSTER_HEADER, "").split(",", MOST_TOKENS), _bearer(headers)]
        if not _any_equal(shown, settings.cluster_tokens):
            raise RouteError(401, "the cluster key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
    elif settings.api_key is not None and path not in OPEN and not _any_equal([_bearer(headers)], [settings.api_key]):
        raise RouteError(401, "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")


def authorization(key: str | None, headers: Mapping[str, str], withheld: Iterable[str] = ()) -> str:
    """For a worker: our key for it, or else what the client showed, unless that is `withheld`. Always one line."""
    value = headers.get("authorization", "") if key is None else f"Bearer {key}"
    if not (value and value.isascii() and value.isprintable()):
        return ""
    return "" if key is None and _any_equal(value.split()[-1:], withheld) else value


def credentials(key: str | None, headers: Mapping[str, str], withheld: Iterable[str] = ()) -> dict[str, str]:
    return {"authorization": value} if (value := authorization(key, headers, withheld)) else {}


def _bearer(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def _any_equal(shown: list[str], secrets: Iterable[str]) -> bool:
    return any(
        hmac.compare_digest(token.strip().encode(errors="surrogateescape"), secret.encode())
        for secret in secrets
        for token in shown
    )
