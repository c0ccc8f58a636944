"""What a balancer is started with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from router.autobalance.rules import AutoBalanceSettings
from router.policy.policies import Role

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

DEFAULT_ATTEMPTS = 3
MAX_BODY_BYTES = (32 << 20) - 1024  # what a worker takes, less the fields that we add
MAX_BODY_MEMORY = 512  # MiB
DEFAULT_QUEUE_SIZE = 1024
DEFAULT_POLICY = "cache_aware"


@dataclass(frozen=True)
class RouterSettings:
    request_timeout: float
    heartbeat_timeout: float
    api_key: str | None = field(default=None, repr=False)
    random_seed: int | None = None  # of the seeds for requests that have none, and of the policies
    attempts: int = DEFAULT_ATTEMPTS
    max_body_bytes: int = MAX_BODY_BYTES
    max_body_memory: int = MAX_BODY_MEMORY
    policies: Mapping[Role, str] = field(default_factory=lambda: {"prefill": DEFAULT_POLICY, "decode": DEFAULT_POLICY})
    strict_roles: bool = False
    local_prefill_below: int = 0
    max_concurrent_requests: int | None = None
    queue_size: int = DEFAULT_QUEUE_SIZE
    queue_timeout: float | None = None
    drain_timeout: float = 1800
    balance: AutoBalanceSettings | None = None  # with --auto-balance
    log_requests: bool = False
    tracer: "Tracer | None" = None
    cluster_tokens: tuple[str, ...] = field(default=(), repr=False)  # each admits to the guarded routes
    cluster_proof: str = field(default="", repr=False)  # what we show at a worker's guarded routes
    registration_token: str | None = field(default=None, repr=False)  # that the workers of `up` show
    trust_network: bool = False
    allowed_hosts: tuple[str, ...] = ()
    cors_allowed_origins: tuple[str, ...] = ()
    own_names: tuple[str, ...] = ()  # --host and --prometheus-host, as they were given
