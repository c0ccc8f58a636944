"""How an attempt went wrong."""

from enum import Enum, auto
from typing import NamedTuple

from router.errors import RouteError
from router.workers.worker import Worker

CAUSES = {409: "incompatible", 429: "overloaded", 502: "transfer", 503: "unavailable", 504: "deadline"}
ALL_CAUSES = ("lost", "unreachable", "invalid", "internal", *CAUSES.values())


class FailureKind(Enum):
    FINAL = auto()  # the request's own fault: every worker would say the same
    STALE_CONNECTION = auto()  # a kept connection had been closed, or else its worker died before it said a word
    NOT_RUN = auto()  # the worker never ran it
    UNKNOWN = auto()  # a link between workers may be cut, or one of them may be dying
    WORKER_LOST = auto()  # the worker had it, and died or fell silent


class LegFailure(NamedTuple):
    error: RouteError
    worker: Worker
    kind: FailureKind
    down_status: str = ""  # the worker's status from now, if it could not be talked to

    @property
    def cause(self) -> str:
        if self.kind in (FailureKind.WORKER_LOST, FailureKind.STALE_CONNECTION):
            return "lost"
        return (
            "unreachable"
            if self.down_status
            else CAUSES.get(self.error.status, "invalid" if self.error.status < 500 else "internal")
        )
