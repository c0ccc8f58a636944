"""Reads what our balancer says about a request in its headers, which `router/protocol/headers.py` defines."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pdserve.config import Role
from pdserve.errors import RequestError
from router.protocol import headers as names
from router.protocol.stream import MAX_RESUME_LOG_BYTES

LEG_ROLES: dict[str, Role] = {"prefill": "prefill", "decode": "decode"}


@dataclass(kw_only=True)
class RouterHeaders:
    """The balancer's instructions for one request. Other routers and clients send none, and get the defaults."""

    worker_role: Role  # as the balancer knew it
    request_id: str
    is_our_balancer: bool  # it passes on the decode worker's response as it is, and merges nothing into it
    keeps_resume_log: bool  # it wants the resume log and control events among a stream's events
    alone: bool  # there is no other leg, so this worker both prefills and decodes
    seed: int | None  # for prompts that have none
    local_prefill_threshold: int  # a decode worker computes a prompt itself if it has fewer uncached tokens
    resume_log_bytes: int  # the length of the resume log that comes before the JSON body
    num_sent_events: int = 0  # that the client has had from other workers

    # These are set from that resume log, once it has been read.
    is_resumed: bool = False  # another worker began the response
    migration_phase: Literal["precopy", "cutover"] | None = None  # that worker sends its KV cache

    @classmethod
    def parse(cls, headers: Mapping[str, str], role: Role, *, has_switched: bool) -> "RouterHeaders":
        """Reads the headers of a request to a worker that has this `role`."""
        seed = _number(headers, names.SEED_HEADER)
        local_prefill_threshold = _number(headers, names.LOCAL_PREFILL_HEADER) or 0
        log_bytes = resume_log_bytes(headers)

        # A worker that has switched roles plays either, so that it is no harm if a balancer learns of that late.
        leg = headers.get(names.LEG_HEADER, role)
        if leg != role:
            if not (has_switched and leg in LEG_ROLES):
                raise RequestError(f"this {role} worker was sent a leg of another role", 409)
            role = LEG_ROLES[leg]

        given_id = headers.get(names.REQUEST_ID_HEADER, "")
        return cls(
            worker_role=role,
            request_id=given_id if names.VALID_REQUEST_ID.fullmatch(given_id) else secrets.token_hex(16),
            is_our_balancer=names.OUR_BALANCER_HEADER in headers,
            keeps_resume_log=names.RESUME_LOG_HEADER in headers,
            alone=names.ALONE_HEADER in headers,
            seed=seed,
            local_prefill_threshold=local_prefill_threshold,
            resume_log_bytes=log_bytes,
            num_sent_events=_number(headers, names.SENT_EVENTS_HEADER) or 0,
        )

    @property
    def role_in_request(self) -> Role:
        """The worker's role, unless it has no other leg: that makes it colocated, as in a fallback or a migration."""
        return "colocated" if self.alone or self.migration_phase is not None else self.worker_role

    @property
    def reads_response(self) -> bool:
        """Whether anyone reads the response's body. Our balancer wants only the status of a prefill leg."""
        return not (self.keeps_resume_log and self.role_in_request == "prefill")


def resume_log_bytes(headers: Mapping[str, str]) -> int:
    """How many bytes at the start of the body are a resume log."""
    size = _number(headers, names.RESUME_BYTES_HEADER) or 0
    if size > MAX_RESUME_LOG_BYTES:
        raise RequestError(f"the notes before the body are larger than {MAX_RESUME_LOG_BYTES >> 20} MiB", 413)
    return size


def _number(headers: Mapping[str, str], name: str) -> int | None:
    text = headers.get(name)
    if text is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise RequestError(f"the {name} header must be a 63-bit number")
    return int(text) % 2**63
