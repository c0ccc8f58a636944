"""How an attempt went wrong."""

from enum import Enum, auto
from typing import NamedTuple

from router.errors import RouteError
from router.worker import Worker


class Harm(Enum):
    FINAL = auto()  # the request's own fault: every worker would say the same
    STALE = auto()  # a kept connection had been closed, or else its worker died before it said a word
    NONE = auto()  # the worker never ran it
    UNKNOWN = auto()  # a link between workers may be cut, or one of them may be dying
    LOSS = auto()  # the worker had it, and died or fell silent


class Failure(NamedTuple):
    error: RouteError
    worker: Worker
    harm: Harm
    down: str = ""  # the worker's status from now, if it could not be talked to
