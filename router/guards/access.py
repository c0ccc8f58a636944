"""Who may call which route of a balancer or a worker. Pure. `headers` must answer to names in lower case."""

import hmac
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from router.guards.origins import may_be_from_any_page
from router.guards.refusal import RefusedError

# For probes, scrapers and the live page's files, which need no API key.
OPEN_ROUTES = frozenset(
    {"/health", "/health_generate", "/liveness", "/readiness", "/metrics", "/", "/page.css", "/page.js"}
)
# These act on the cluster, as do all but reads under /workers.
CLUSTER_ROUTES = frozenset(
    {"/register", "/flush_cache", "/abort_request", "/drain", "/role", "/start_profile", "/stop_profile"}
)
CLUSTER_KEY_HEADER = "x-pdserve-key"
MAX_CLUSTER_TOKENS = 8
CLOSED = (
    "this route acts on the cluster, and is closed because the server listens beyond loopback without a cluster key. "
    "To open it, start the server with a cluster key (PDSERVE_CLUSTER_KEY or --cluster-key-file), or with "
    "--trust-network. The API key does not open it."
)


@dataclass(frozen=True)
class KeyRules:
    api_key: str | None = field(default=None, repr=False)
    cluster_tokens: tuple[str, ...] = field(default=(), repr=False)  # each admits to the guarded routes
    trusts_callers: bool = True  # on loopback or with --trust-network: without a cluster key, those routes are open
    registration_token: str | None = field(default=None, repr=False)  # admits the workers of `up` to /register

    def check(self, method: str, path: str, headers: Mapping[str, str]) -> None:
        """Raises a 401 or a 403."""
        if not _acts_on_cluster(method, path):
            if self.api_key is not None and path not in OPEN_ROUTES:
                self._require_api_key(headers)
            return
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
            raise RefusedError(403, CLOSED)

    def _require_api_key(self, headers: Mapping[str, str]) -> None:
        if self.api_key is not None and not any_equal([bearer_token(headers)], [self.api_key]):
            raise RefusedError(401, "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")


def bearer_token(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def any_equal(shown: list[str], secrets: Iterable[str]) -> bool:
    """In constant time."""
    return any(
        hmac.compare_digest(token.strip().encode(errors="surrogateescape"), secret.encode(errors="surrogateescape"))
        for secret in secrets
        for token in shown
    )


def _acts_on_cluster(method: str, path: str) -> bool:
    if path.startswith("/workers"):
        return method not in ("GET", "HEAD")
    return path.rstrip("\n") in CLUSTER_ROUTES  # older Starlettes route a path that ends with one
