"""What our balancer says of a request in its headers. docs/guides/failover.md describes them."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

from pdserve.api.failover.resume_log import ResumeState
from pdserve.api.input.limits import MAX_RESUME_LOG_BYTES
from pdserve.config import Role
from pdserve.errors import RequestError

PREFIX = "x-pdserve-"
ID_HEADER = "x-request-id"
FIT_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
LEGS: dict[str, Role] = {"prefill": "prefill", "decode": "decode"}


@dataclass
class RouterHeaders:
    worker_role: Role  # of this worker, as the balancer knew it
    is_our_balancer: bool = False  # it passes on the decode worker's answer as it is
    keeps_resume_log: bool = False
    alone: bool = False
    seed: int | None = None
    local_prefill_threshold: int = 0
    resume_log_bytes: int = 0
    request_id: str = ""
    past: ResumeState = field(default_factory=ResumeState)

    @classmethod
    def of(cls, role: Role, headers: Mapping[str, str], *, switched: bool) -> "RouterHeaders":
        """A worker that has `switched` plays either role, so that it is no harm if a balancer learns of that late."""
        said = {name.removeprefix(PREFIX): value for name, value in headers.items() if name.startswith(PREFIX)}
        seed, below = (_number(name, said.get(name)) for name in ("seed", "local-below"))
        notes = resume_log_bytes(headers)
        if (leg := said.get("leg", role)) != role:
            if not (switched and leg in LEGS):
                raise RequestError(f"this {role} worker was sent a leg of another role", 409)
            role = LEGS[leg]
        name = given if FIT_ID.fullmatch(given := headers.get(ID_HEADER, "")) else secrets.token_hex(16)
        return cls(role, "whole" in said, "token-ids" in said, "alone" in said, seed, below or 0, notes, name)

    @property
    def role(self) -> Role:
        """That this worker has in this request."""
        return "colocated" if self.alone or self.past.crossing is not None else self.worker_role

    @property
    def reads_response(self) -> bool:
        """Our balancer wants only the status of a prefill leg."""
        return not (self.keeps_resume_log and self.role == "prefill")


def resume_log_bytes(headers: Mapping[str, str]) -> int:
    """How much of the body is notes."""
    size = _number("notes", headers.get(f"{PREFIX}notes")) or 0
    if size > MAX_RESUME_LOG_BYTES:
        raise RequestError(f"the notes before the body are larger than {MAX_RESUME_LOG_BYTES >> 20} MiB", 413)
    return size


def _number(name: str, text: str | None) -> int | None:
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 20):
        raise RequestError(f"the x-pdserve-{name} header must be a 63-bit number")
    return None if text is None else int(text) % 2**63
