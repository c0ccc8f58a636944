"""What a balancer is started with."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from router.policy import Policy, Role, least_loaded

ATTEMPTS = 3
MAX_BODY_BYTES = (32 << 20) - 1024  # what a worker takes, less the fields that we add


@dataclass(frozen=True)
class Settings:
    request_timeout: float
    heartbeat_timeout: float
    api_key: str | None = field(default=None, repr=False)
    random_seed: int | None = None  # of the seeds for requests that have none
    attempts: int = ATTEMPTS
    max_body_bytes: int = MAX_BODY_BYTES
    policies: Mapping[Role, Policy] = field(default_factory=lambda: {"prefill": least_loaded, "decode": least_loaded})
