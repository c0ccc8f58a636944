"""Which key each route of a balancer or a worker needs. Pure. `headers` must answer to names in lower case."""

import hmac
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from router.guards.origins import may_be_from_any_page
from router.guards.refusal import RefusedError
from router.protocol.headers import CLUSTER_KEY_HEADER

OPEN_ROUTES = frozenset(
    {"/health", "/health_generate", "/liveness", "/readiness", "/metrics", "/", "/page.css", "/page.js"}
)
"""For probes, scrapers and the live page's files, which need no API key."""

CLUSTER_ROUTES = frozenset(
    {"/register", "/flush_cache", "/abort_request", "/drain", "/role", "/start_profile", "/stop_profile"}
)
"""These act on the cluster, as do all but reads under /workers. The API key does not stand in for the cluster key."""

API_KEY_HEADER = "x-api-key"  # where Anthropic's clients send it
MAX_CLUSTER_TOKENS = 8
CLOSED_MESSAGE = (
    "this route acts on the cluster, and is closed because the server listens beyond loopback without a cluster key. "
    "To open it, start the server with a cluster key (PDSERVE_CLUSTER_KEY or --cluster-key-file), or with "
    "--trust-network. The API key does not open it."
)


@dataclass(frozen=True)
class KeyRules:
    """The keys that one server accepts."""

    api_key: str | None = field(default=None, repr=False)
    cluster_tokens: tuple[str, ...] = field(default=(), repr=False)  # each admits to the routes that act on the cluster
    trusts_callers: bool = True  # on loopback or with --trust-network: without a cluster key, those routes are open
    registration_token: str | None = field(default=None, repr=False)  # admits the workers of `up` to /register

    def check(self, method: str, path: str, headers: Mapping[str, str]) -> None:
        """Raises a 401 or a 403 unless the request may call this route."""
        if _acts_on_cluster(method, path):
            self._require_cluster_key(method, path, headers)
        elif self.api_key is not None and path not in OPEN_ROUTES:
            self._require_api_key(headers)

    def _require_api_key(self, headers: Mapping[str, str]) -> None:
        shown = [bearer_token(headers), headers.get(API_KEY_HEADER, "")]
        if self.api_key is not None and not any_equal(shown, [self.api_key]):
            raise RefusedError(
                401, "the API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            )

    def _require_cluster_key(self, method: str, path: str, headers: Mapping[str, str]) -> None:
        if may_be_from_any_page(method, headers):
            raise RefusedError(403, "any web page could make a browser send this GET. Use POST.")
        shown = [*headers.get(CLUSTER_KEY_HEADER, "").split(",", MAX_CLUSTER_TOKENS), bearer_token(headers)]
        if path == "/register" and self.registration_token and any_equal(shown, [self.registration_token]):
            return
        if self.cluster_tokens:
            if not any_equal(shown, self.cluster_tokens):
                raise RefusedError(401, "this route needs the cluster key. Send it as `Authorization: Bearer KEY`.")
        elif self.trusts_callers:
            self._require_api_key(headers)
        else:
            raise RefusedError(403, CLOSED_MESSAGE)


def bearer_token(headers: Mapping[str, str]) -> str:
    """The token in `Authorization: Bearer TOKEN`, or "" if there is none."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def client_authorization(headers: Mapping[str, str]) -> str:
    """A client's credentials as the value of `Authorization`, whichever header they came in. Empty if it has none."""
    if "authorization" not in headers and headers.get(API_KEY_HEADER):
        return f"Bearer {headers[API_KEY_HEADER]}"
    return headers.get("authorization", "")


def any_equal(shown: list[str], secrets: Iterable[str]) -> bool:
    """Whether any token that was shown is one of the secrets. Each comparison takes constant time."""
    return any(
        hmac.compare_digest(token.strip().encode(errors="surrogateescape"), secret.encode(errors="surrogateescape"))
        for secret in secrets
        for token in shown
    )


def _acts_on_cluster(method: str, path: str) -> bool:
    if path.startswith("/workers"):
        return method not in ("GET", "HEAD")
    return path.rstrip("\n") in CLUSTER_ROUTES  # older Starlettes route a path that ends with a line break
