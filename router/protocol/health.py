"""The report that a worker gives at `GET /health`, which the balancer reads twice a second."""

from typing import Annotated, Literal

import msgspec

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, ...] = ("prefill", "decode")

# The values of `HealthReport.status`. Any other value says what is wrong. Only `OK` comes with the HTTP status 200.
OK = "ok"
STARTING = "starting"  # it is loading its model, or restarting its engine
DRAINING = "draining"  # it takes no new request, and migrates or finishes those that it has
STUCK = "stuck"  # its engine makes no progress, so its requests are taken from it

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


class LastRoleSwitch(msgspec.Struct):
    """How long ago a worker last switched roles, and why."""

    age: Seconds
    reason: Annotated[str, msgspec.Meta(max_length=1000)]


class HealthReport(msgspec.Struct):
    """A worker's state. Every field is optional, and totals are over all its replicas."""

    status: str = OK

    # What it is.
    role: str | None = None
    bootstrap_port: int | None = None
    incarnation: str | None = None  # differs after a restart, which empties its prefix cache
    model: str | None = None
    fingerprint: dict[str, object] | None = None  # all that changes an answer: weights, tokenizer, template and so on

    # Its size.
    max_running: Count | None = None  # sequences in a batch
    pool_tokens: Count | None = None  # the size of its KV cache
    max_request_tokens: Count | None = None  # the longest prompt and answer together

    # Its load, from all the balancers in front of it.
    flushes: int = 0  # how often its prefix cache has been emptied
    requests: Count = 0
    waiting_tokens: Count = 0  # of prompts that are yet to be computed
    held_tokens: Count = 0  # in the KV cache, of running requests
    quarantined_tokens: Count = 0
    pool_use: Fraction = 0
    prefill_rate: Annotated[float, msgspec.Meta(ge=0)] | None = None  # tokens a second, as measured
    spec_accept_length: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None  # lately, if it speculates

    # What --auto-balance needs besides.
    running: Count = 0  # of its requests
    blocked_tokens: Count = 0  # of the waiting tokens, those that wait for room on a decode worker
    busy: Fraction = 0  # of its time, spent in steps
    seconds_per_token: Seconds = 0
    switches: Count | None = None  # how often it has switched roles, or None if it cannot
    switch: LastRoleSwitch | None = None


def parse_health(body: bytes) -> HealthReport:
    """Reads the body of /health.

    A body that is no report counts as healthy, since a plain 200 says all that is needed. But one with a fingerprint
    must be readable: to overlook that would be to mix versions.
    """
    try:
        return msgspec.json.decode(body, type=HealthReport)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        if b'"fingerprint"' in body:
            return HealthReport(f"its /health is malformed ({error})")
        return HealthReport(OK)
