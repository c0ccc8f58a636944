"""What became of one request, and when. Times are those of the monotonic clock."""

import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

import msgspec
from aiohttp import web

from router.protocol.health import Count, Seconds
from router.workers.worker import Worker

if TYPE_CHECKING:
    from router.telemetry.tracing import RouterSpans

ID_HEADER = "x-request-id"
FIT_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)


def _ids() -> Iterator[str]:
    while True:
        digits = os.urandom(4096).hex()
        yield from (digits[start : start + 32] for start in range(0, len(digits), 32))


_IDS = _ids()


class StageTimes(msgspec.Struct, frozen=True):
    """As a decode worker gives them when its answer begins."""

    first_token: Seconds
    prefill: Seconds
    transfer: Seconds
    transfer_bytes: Count
    transfer_backend: str | None
    prompt_tokens: Count
    cached_tokens: Count
    tokens: Count
    choices: Annotated[int, msgspec.Meta(ge=1)]


_decode_stages = msgspec.json.Decoder(StageTimes).decode


@dataclass(slots=True)
class AttemptRecord:
    """With one pair of workers, or with one worker alone."""

    began: float
    prefill: str | None
    decode: str
    ended: float = 0.0
    outcome: str = ""  # unless it gave the end of the answer
    stages: bytes = b""  # what the decode worker said of them, unread until somebody looks

    def read_stages(self) -> StageTimes | None:
        try:
            return _decode_stages(self.stages)
        except (ValueError, msgspec.DecodeError):
            return None


@dataclass(slots=True)
class RequestRecord:
    id: str
    path: str
    began: float
    headers: str  # that say to a worker which request this is
    attempts: list[AttemptRecord] = field(default_factory=list)
    first_event: float = 0.0
    ended: float = 0.0
    status: int = 0
    tokens: int = 0  # that were streamed
    trace: "RouterSpans | None" = None

    @classmethod
    def of(cls, request: web.BaseRequest) -> "RequestRecord":
        given = request.headers.get(ID_HEADER)
        own = given if given and FIT_ID.fullmatch(given) else next(_IDS)
        return cls(own, request.path, time.monotonic(), f"{ID_HEADER}: {own}\r\n")

    def address(self, prefill: Worker | None, decode: Worker) -> None:
        """Comes before anything is sent to them."""
        if self.trace is not None:
            self.headers = f"{ID_HEADER}: {self.id}\r\n{self.trace.begin(prefill.url if prefill else None, decode.url)}"

    def sent(self, prefill: Worker | None, decode: Worker) -> None:
        self.attempts.append(AttemptRecord(time.monotonic(), prefill.url if prefill else None, decode.url))
        if self.trace is not None:
            self.trace.took_over()

    def last_stages(self) -> StageTimes | None:
        return next(filter(None, (stay.read_stages() for stay in reversed(self.attempts))), None)

    def left(self, outcome: str) -> None:
        stay = self.attempts[-1]
        stay.ended, stay.outcome = time.monotonic(), outcome
