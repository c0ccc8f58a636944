"""What a worker's /health says. Pure."""

from typing import Annotated

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


class LastRoleSwitch(msgspec.Struct):
    """A worker's last change of role."""

    age: Seconds
    reason: Annotated[str, msgspec.Meta(max_length=1000)]


class HealthReport(msgspec.Struct):
    status: str = "ok"
    role: str | None = None
    bootstrap_port: int | None = None
    incarnation: str | None = None
    model: str | None = None
    fingerprint: dict[str, object] | None = None
    max_running: Count | None = None
    pool_tokens: Count | None = None
    max_request_tokens: Count | None = None
    flushes: int = 0
    requests: Count = 0
    waiting_tokens: Count = 0
    held_tokens: Count = 0
    quarantined_tokens: Count = 0
    pool_use: Fraction = 0
    prefill_rate: Annotated[float, msgspec.Meta(ge=0)] | None = None
    running: Count = 0
    blocked_tokens: Count = 0  # of those that wait: for room on a decode worker
    busy: Fraction = 0
    seconds_per_token: Seconds = 0
    switches: Count | None = None  # None: its role is fixed
    switch: LastRoleSwitch | None = None

    @property
    def usage(self) -> dict[str, float]:
        queue = {"requests": self.requests, "waiting_tokens": self.waiting_tokens}
        return queue | {"pool_use": self.pool_use, "quarantined_tokens": self.quarantined_tokens}


def parse_health(body: bytes) -> HealthReport:
    """A plain 200 says all that is needed. But to overlook a fingerprint would be to mix versions."""
    try:
        return msgspec.json.decode(body, type=HealthReport)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        return HealthReport(f"its /health is malformed ({error})" if b'"fingerprint"' in body else "ok")
