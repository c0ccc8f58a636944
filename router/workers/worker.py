"""One worker, as the balancer knows it."""

import contextlib
import logging
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import aiohttp
from yarl import URL

from router.errors import RouteError, describe_client_error
from router.guards.access import any_equal, bearer_token, client_authorization
from router.protocol.health import DRAINING, OK, STARTING, STUCK, HealthReport, Role
from router.settings import RouterSettings
from router.workers.load import WorkerLoad

log = logging.getLogger(__name__)

UNCHECKED = "not checked yet"

Fingerprint = Mapping[str, object]


class PendingCall(Protocol):
    """An HTTP call that waits for a worker, and must be ended if that falls silent."""

    def fail(self, cause: RouteError) -> None: ...


@dataclass(eq=False)
class Worker(WorkerLoad):
    """A worker's address, role and health. It is compared and hashed by identity."""

    role: Role
    url: str
    given_port: int | None  # its bootstrap port, if that was given when it was added
    on_change: Callable[[], None] = field(repr=False)  # to be called after a change that affects who pairs with whom

    # From whoever added it.
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    given_role: Role | None = None  # which it has again after a restart
    model_id: str | None = None  # for a worker that does not say
    labels: dict[str, str] = field(default_factory=dict)
    api_key: str | None = field(default=None, repr=False)
    vouched_for: bool = False  # an operator named it: on the command line, by a selector, or with the cluster key
    shown_key: str = field(default="", repr=False)  # the bearer token with which it was added over HTTP
    registrations: int = 0  # its calls of /register
    registered_at: float = 0
    pid: int | None = None  # if `pdserve up` started it

    # From its health checks.
    status: str = UNCHECKED  # one that `protocol/health.py` names, or what is wrong
    down_count: int = 0  # how often it has gone down without draining first
    probed_at: float = 0  # when the last check that has ended began
    health: HealthReport = field(default_factory=HealthReport)
    reported_port: int | None = None
    reported_model: str | None = None
    fingerprint: Fingerprint = field(default_factory=dict)
    cache_epoch: tuple[str | None, int] = (None, 0)  # its incarnation, and how often that has flushed its prefix cache
    switches: int = 0  # of its role

    calls: set[PendingCall] = field(default_factory=set)

    def __str__(self) -> str:
        return f"the {self.role} worker {self.url}"

    @property
    def url_and_role(self) -> dict[str, str]:
        """The fields that name it in the answers of the admin routes."""
        return {"url": self.url, "role": self.role}

    @property
    def model(self) -> str | None:
        return self.reported_model or self.model_id

    @property
    def healthy(self) -> bool:
        """Whether it takes new requests."""
        return self.status == OK

    @property
    def reachable(self) -> bool:
        """Whether it answers HTTP calls, even if it takes no request."""
        return self.status in (OK, STARTING, DRAINING, STUCK)

    @property
    def loading(self) -> bool:
        """Whether it may be about to become healthy."""
        return self.status in (STARTING, UNCHECKED)

    @property
    def bootstrap(self) -> dict[str, str | int | None]:
        """The fields of a body that tell a receiver where this worker's bootstrap server is."""
        return {"bootstrap_host": self._host, "bootstrap_port": self.given_port or self.reported_port}

    @cached_property
    def _host(self) -> str:
        host = URL(self.url).raw_host or ""
        return f"[{host}]" if ":" in host else host

    def set_status(self, status: str, *, quietly: bool = False) -> None:
        if status == self.status:
            return
        if status != STARTING and not quietly:
            log.info("%s is %s", self, {OK: "up", DRAINING: "draining"}.get(status, f"down: {status}"))
        if self.healthy and status != DRAINING:
            self.down_count += 1
        self.status = status
        self.on_change()

    def authorization(self, client_headers: Mapping[str, str], settings: RouterSettings) -> str:
        """The `Authorization` to send it, or "" for none: its own key, else the balancer's, else the client's.

        The last two are the clients' credentials. A worker that no operator has vouched for gets them only if it has
        shown that it knows them already.
        """
        if self.api_key is not None:
            return f"Bearer {self.api_key}"
        if settings.api_key is not None:
            key = settings.api_key
            value = f"Bearer {key}"
        else:
            value = client_authorization(client_headers)
            if not (value and value.isascii() and value.isprintable()):
                return ""
            if any_equal(value.split()[-1:], settings.cluster_tokens):  # the cluster key never travels
                return ""
            key = bearer_token({"authorization": value})
        if self.vouched_for or (key and any_equal([key], [self.shown_key])):
            return value
        return ""

    def fail_calls(self, cause: RouteError) -> None:
        for call in list(self.calls):
            call.fail(cause)

    @contextlib.contextmanager
    def tracking(self, call: PendingCall) -> Iterator[None]:
        """For a block that calls it with aiohttp. `call` fails if it falls silent, and a broken connection is a 502."""
        self.calls.add(call)
        try:
            yield
        except aiohttp.ClientError as error:
            reason = describe_client_error(error)
            if isinstance(error, aiohttp.ClientConnectorError):
                self.set_status(reason)
            raise RouteError(502, f"lost {self}: {reason}") from error
        finally:
            self.calls.discard(call)


def fingerprint_differences(one: Fingerprint, other: Fingerprint) -> list[str]:
    """The keys that both have, with different values.

    Workers with no such key may pair. To continue each other's answers, their fingerprints must be equal.
    """
    return [key for key, value in one.items() if other.get(key, value) != value]


def worker_url(text: str) -> str:
    """The one spelling of a worker's address. Raises ValueError."""
    with contextlib.suppress(ValueError):
        url = URL(text.strip())
        is_plain = url.user is None and url.password is None and not (url.query or url.fragment)
        host = (url.raw_host or "").encode("idna").decode()  # as a lookup would
        if url.scheme in ("http", "https") and re.fullmatch(r"[\w.:%-]+", host) and url.port and is_plain:
            return str(url).rstrip("/")
    raise ValueError(f"{text!r} is not a worker's URL, such as http://127.0.0.1:30000")
