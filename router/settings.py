"""The settings that a balancer is started with. Most are flags of `pdserve lb`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from router.protocol.health import Role

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

DEFAULT_ATTEMPTS = 3
DEFAULT_POLICY = "cache_aware"
DEFAULT_QUEUE_SIZE = 1024
MAX_BODY_BYTES = (32 << 20) - 1024  # what a worker takes, less the fields that we add
MAX_BODY_MEMORY = 512  # MiB


@dataclass(frozen=True)
class AutoBalanceSettings:
    """The limits within which --auto-balance switches the roles of workers."""

    min_prefill: int = 1
    min_decode: int = 1
    interval: float = 10.0  # the least seconds between two switches
    seconds_per_token: float | None = None  # at which a decode worker counts as full


@dataclass(frozen=True)
class RouterSettings:
    request_timeout: float
    heartbeat_timeout: float
    random_seed: int | None = None  # of the seeds for requests that have none, and of the policies
    drain_timeout: float = 1800

    # Placement and retries.
    policies: Mapping[Role, str] = field(default_factory=lambda: {"prefill": DEFAULT_POLICY, "decode": DEFAULT_POLICY})
    strict_roles: bool = False
    local_prefill_below: int = 0
    attempts: int = DEFAULT_ATTEMPTS
    balance: AutoBalanceSettings | None = None  # with --auto-balance

    # Overload.
    max_concurrent_requests: int | None = None
    queue_size: int = DEFAULT_QUEUE_SIZE
    queue_timeout: float | None = None
    max_body_bytes: int = MAX_BODY_BYTES
    max_body_memory: int = MAX_BODY_MEMORY

    # The stored responses of the Responses API.
    response_store_memory: int = 256  # MiB
    response_store_timeout: float = 3600

    # Telemetry.
    log_requests: bool = False
    tracer: "Tracer | None" = None

    # Access.
    api_key: str | None = field(default=None, repr=False)
    cluster_tokens: tuple[str, ...] = field(default=(), repr=False)  # each admits to the routes that act on the cluster
    cluster_proof: str = field(default="", repr=False)  # what we show at such routes of a worker
    registration_token: str | None = field(default=None, repr=False)  # that the workers of `up` show
    trust_network: bool = False
    allowed_hosts: tuple[str, ...] = ()
    cors_allowed_origins: tuple[str, ...] = ()
    own_names: tuple[str, ...] = ()  # --host and --prometheus-host, as they were given
