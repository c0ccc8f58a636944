"""One prompt on its way through an engine, and what comes out."""

from typing import Literal

import msgspec

from pdserve.errors import Failure
from pdserve.sampling.params import SamplingParams, Token


class Address(msgspec.Struct, frozen=True):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Room(msgspec.Struct, frozen=True):
    """Where the two legs of a request meet: the sender's bootstrap server, and a number."""

    server: Address
    number: int


class Request(msgspec.Struct, frozen=True, tag=True):
    id: int
    prompt: list[int]
    params: SamplingParams
    seed: int
    room: Room | None = None  # None: this worker does it all
    blank: bool = False  # decode from zeroed state, as if it had been handed over


class Receipt(msgspec.Struct, frozen=True):
    """How a request got to its first token. Times are seconds."""

    cached_tokens: int = 0
    queue: float = 0.0
    prefill: float = 0.0
    transfer: float = 0.0  # the wait after prefill; the rest of the transfer hides behind it
    transfer_bytes: int = 0
    transfer_backend: str | None = None


class Output(msgspec.Struct, frozen=True, tag=True):
    request: int
    choice: int
    token: Token
    finish: Literal["stop", "length"] | None = None
    receipt: Receipt | None = None  # with a request's first token


class Failed(msgspec.Struct, frozen=True, tag=True):
    request: int
    failure: Failure
