"""What a worker's HTTP process and its engine process say to each other, over a socket pair."""

from typing import Any

import msgspec

from pdserve.config import WorkerConfig
from pdserve.errors import Failure
from pdserve.request import Failed, Output, Request, Room


class Start(msgspec.Struct, frozen=True, tag=True):
    config: WorkerConfig
    folder: str
    model_config: dict[str, Any]
    keys: tuple[bytes, ...]


class Cancel(msgspec.Struct, frozen=True, tag=True):
    request: int
    choice: int | None = None  # None: all of them


class Reject(msgspec.Struct, frozen=True, tag=True):
    """The HTTP process refused a request whose other leg is waiting in this room."""

    room: Room
    failure: Failure


class Ready(msgspec.Struct, frozen=True, tag=True):
    vocab_size: int
    context_length: int
    pool_tokens: int
    moves_bytes: bool


class Fatal(msgspec.Struct, frozen=True, tag=True):
    message: str


class Restart(msgspec.Struct, frozen=True, tag=True):
    """The engine has drained, and needs a new pool."""


class Load(msgspec.Struct, frozen=True):
    requests: int = 0
    waiting: int = 0
    waiting_tokens: int = 0
    held_tokens: int = 0
    cached_tokens: int = 0
    quarantined_tokens: int = 0
    staging_bytes: int = 0
    draining: bool = False
    counts: dict[str, int] = {}


class Update(msgspec.Struct, frozen=True, tag=True):
    """Sent after every step, and a few times a second as a heartbeat."""

    outputs: list[Output | Failed]
    load: Load


Command = Request | Cancel | Reject
Report = Ready | Fatal | Restart | Update
