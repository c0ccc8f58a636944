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
from router.policy.policies import Role, WorkerLoad
from router.protocol.health import HealthReport

log = logging.getLogger(__name__)

UNCHECKED = "not checked yet"

Fingerprint = Mapping[str, object]


class PendingCall(Protocol):
    def fire(self, cause: RouteError) -> None: ...


@dataclass(eq=False)
class Worker(WorkerLoad):
    role: Role
    url: str
    given_port: int | None
    on_change: Callable[[], None] = field(
        repr=False
    )  # to be called when anything changes that says who pairs with whom
    reported_port: int | None = None
    status: str = UNCHECKED  # "ok", "starting", "draining", "stuck", or what is wrong
    down_count: int = 0  # how often it has gone down without draining first
    probed_at: float = 0  # when the last health check that has ended began
    calls: set[PendingCall] = field(default_factory=set)  # all that waits for it
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    model_id: str | None = None  # given when it was added, for a worker that does not say
    reported_model: str | None = None
    fingerprint: Fingerprint = field(default_factory=dict)
    cache_epoch: tuple[str | None, int] = (None, 0)  # its incarnation, and how often that has flushed
    health: HealthReport = field(default_factory=HealthReport)  # from its last check
    switches: int = 0  # of its role, as it last said
    given_role: Role | None = None  # that it was added with, and has again after a restart
    registrations: int = 0
    registered_at: float = 0
    labels: dict[str, str] = field(default_factory=dict)
    api_key: str | None = field(default=None, repr=False)
    vouched_for: bool = False  # an operator named it: on the command line, by a selector, or with the cluster key
    shown_key: str = field(default="", repr=False)  # the bearer token with which it was added over HTTP
    pid: int | None = None  # if `pdserve up` started it

    def __str__(self) -> str:
        return f"the {self.role} worker {self.url}"

    @property
    def about(self) -> dict[str, str]:
        return {"url": self.url, "role": self.role}

    @property
    def model(self) -> str | None:
        return self.reported_model or self.model_id

    @property
    def reachable(self) -> bool:
        return self.status in ("ok", "starting", "draining", "stuck")

    @property
    def loading(self) -> bool:
        return self.status in ("starting", UNCHECKED)

    @cached_property
    def _host(self) -> str:
        host = URL(self.url).raw_host or ""
        return f"[{host}]" if ":" in host else host

    @property
    def bootstrap(self) -> dict[str, str | int | None]:
        return {"bootstrap_host": self._host, "bootstrap_port": self.given_port or self.reported_port}

    def set_status(self, status: str, *, quietly: bool = False) -> None:
        if status == self.status:
            return
        if status != "starting" and not quietly:
            log.info("%s is %s", self, {"ok": "up", "draining": "draining"}.get(status, f"down: {status}"))
        self.down_count += self.status == "ok" and status != "draining"
        self.status = status
        self.on_change()

    def fail_calls(self, cause: RouteError) -> None:
        for call in list(self.calls):
            call.fire(cause)

    @contextlib.contextmanager
    def call(self, interrupt: PendingCall) -> Iterator[None]:
        """Ends the block if the worker falls silent or its connection breaks."""
        self.calls.add(interrupt)
        try:
            yield
        except aiohttp.ClientError as error:
            if isinstance(error, aiohttp.ClientConnectorError):
                self.set_status(describe_client_error(error))
            raise RouteError(502, f"lost {self}: {describe_client_error(error)}") from error
        finally:
            self.calls.discard(interrupt)


def fingerprint_differences(one: Fingerprint, other: Fingerprint) -> list[str]:
    """In the keys that both have. Workers with none may pair, but only equal ones continue each other's answers."""
    return [key for key, value in one.items() if other.get(key, value) != value]


def worker_url(text: str) -> str:
    """The one spelling of a worker's address. Raises ValueError."""
    with contextlib.suppress(ValueError):
        url = URL(text.strip())
        plain = url.user is None and url.password is None and not (url.query or url.fragment)
        host = (url.raw_host or "").encode("idna").decode()  # as a lookup would
        if url.scheme in ("http", "https") and re.fullmatch(r"[\w.:%-]+", host) and url.port and plain:
            return str(url).rstrip("/")
    raise ValueError(f"{text!r} is not a worker's URL, such as http://127.0.0.1:30000")
