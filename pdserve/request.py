"""One prompt on its way through an engine, and what comes out."""

from typing import Literal

import msgspec

from pdserve.errors import Failure
from pdserve.grammars.interface import Grammar
from pdserve.sampling.params import SamplingParams, Token

Finish = Literal["stop", "length"]

MARKER_HOST = "2.2.2.2"  # never contacted: as a bootstrap host, it means "skip the transfer"


class Address(msgspec.Struct, frozen=True):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Room(msgspec.Struct, frozen=True):
    """Where the two legs of a request meet: the sender's bootstrap server, and a number."""

    server: Address
    number: int


class Move(msgspec.Struct, frozen=True):
    """A hand-over of a running choice's state. Its last token has none yet, and nothing is computed."""

    whole: bool  # otherwise only its full pages cross, into the receiver's cache, while it goes on running
    source: int | None = None  # on the worker that it leaves: the request that it runs in


class Request(msgspec.Struct, frozen=True, tag=True):
    id: int
    prompt: list[int]
    params: SamplingParams
    seed: int
    room: Room | None = None  # None: this worker does it all
    blank: bool = False  # decode from zeroed state, as if it had been handed over
    salt: bytes = b""  # requests share cached prefixes only if this is equal
    replica: int | None = None  # the one that the client asks for
    grammar: Grammar | None = None  # the one that `params` name. It crosses to the engine apart, once for a batch.
    priority: int = 0  # higher goes first
    local_below: int = 0  # with fewer uncached tokens than this, a receiver computes them itself
    choice: int = 0  # the first of its choices
    resumed: list[int] = []  # the tokens that other workers have drawn for it, if it has one choice
    move: Move | None = None
    sends: bool = False  # this worker's side of the room
    batch: int | None = None  # where an HTTP body has several requests: the id of the first

    @property
    def body(self) -> int:
        """Equal for all the requests of one HTTP body, which count as one when the worker is shared out."""
        return self.id if self.batch is None else self.batch

    @property
    def length(self) -> int:
        """The tokens whose state a hand-over brings."""
        return len(self.prompt) + len(self.resumed) - (self.move is not None)


class Receipt(msgspec.Struct, frozen=True):
    """How a request got to its first token. Times are seconds."""

    cached_tokens: int = 0
    queue: float = 0.0
    prefill: float = 0.0
    transfer: float = 0.0  # the wait after prefill; the rest of the transfer hides behind it
    transfer_bytes: int = 0
    transfer_backend: str | None = None
    scores: bytes = b""  # of the prompt, as `SCORE`s


class Output(msgspec.Struct, frozen=True, tag=True, omit_defaults=True, gc=False):
    request: int
    choice: int
    token: Token
    finish: Finish | None = None
    receipt: Receipt | None = None  # with the first token of the first choice, which comes before any other
    preemptions: int = 0  # of this choice so far
    replica: int = 0


class Failed(msgspec.Struct, frozen=True, tag=True):
    request: int
    failure: Failure


class Cue(msgspec.Struct, frozen=True, tag=True):
    """News of a request on a worker that is leaving, or that takes over from one."""

    request: int
    kind: Literal["queued", "running", "held", "moved"]
    replica: int = 0


News = Output | Failed | Cue
