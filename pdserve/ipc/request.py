"""One prompt on its way through an engine, and what comes out."""

from typing import Literal

import msgspec

from pdserve.errors import Failure
from pdserve.grammars.interface import CompiledGrammar
from pdserve.sampling.params import SampledToken, SamplingParams

FinishReason = Literal["stop", "length"]

FAKE_BOOTSTRAP_HOST = "2.2.2.2"  # never contacted: as a bootstrap host, it means "skip the transfer"


class Address(msgspec.Struct, frozen=True):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Room(msgspec.Struct, frozen=True):
    """Where the two legs of a request meet: the sender's bootstrap server, and a number."""

    server: Address
    number: int


class MigrationSpec(msgspec.Struct, frozen=True):
    """A hand-over of a running choice's state. Its last token has none yet, and nothing is computed."""

    is_cutover: bool  # otherwise only its full pages cross, into the receiver's cache, while it goes on running
    source_request_id: int | None = None  # on the worker that it leaves: the request that it runs in


class EngineRequest(msgspec.Struct, frozen=True, tag=True):
    id: int
    prompt: list[int]
    params: SamplingParams
    seed: int
    room: Room | None = None  # None: this worker does it all
    fake_transfer: bool = False  # decode from zeroed state, as if it had been handed over
    cache_salt: bytes = b""  # requests share cached prefixes only if this is equal
    replica: int | None = None  # the one that the client asks for
    grammar: CompiledGrammar | None = (
        None  # the one that `params` name. It crosses to the engine apart, once for a batch.
    )
    priority: int = 0  # higher goes first
    local_prefill_threshold: int = 0  # with fewer uncached tokens than this, a receiver computes them itself
    first_choice: int = 0  # the first of its choices
    resumed_tokens: list[int] = []  # the tokens that other workers have drawn for it, if it has one choice
    migration: MigrationSpec | None = None
    is_sender: bool = False  # this worker's side of the room
    first_in_group: int | None = None  # where an HTTP body has several requests: the id of the first

    @property
    def group_id(self) -> int:
        """Equal for all the requests of one HTTP body, which count as one when the worker is shared out."""
        return self.id if self.first_in_group is None else self.first_in_group

    @property
    def num_prefill_tokens(self) -> int:
        """The tokens whose state a hand-over brings."""
        return len(self.prompt) + len(self.resumed_tokens) - (self.migration is not None)


class PrefillStats(msgspec.Struct, frozen=True):
    """How a request got to its first token. Times are seconds."""

    cached_tokens: int = 0
    queue: float = 0.0
    prefill: float = 0.0
    transfer: float = 0.0  # the wait after prefill; the rest of the transfer hides behind it
    transfer_bytes: int = 0
    transfer_backend: str | None = None
    scores: bytes = b""  # of the prompt, as `SCORE`s


class TokenOutput(msgspec.Struct, frozen=True, tag=True, omit_defaults=True, gc=False):
    request_id: int
    choice: int
    token: SampledToken
    finish_reason: FinishReason | None = None
    prefill_stats: PrefillStats | None = None  # with the first token of the first choice, which comes before any other
    preemptions: int = 0  # of this choice so far
    replica: int = 0


class RequestFailed(msgspec.Struct, frozen=True, tag=True):
    request_id: int
    failure: Failure


class MigrationEvent(msgspec.Struct, frozen=True, tag=True):
    """News of a request on a worker that is leaving, or that takes over from one."""

    request_id: int
    kind: Literal["queued", "running", "held", "moved"]
    replica: int = 0


EngineOutput = TokenOutput | RequestFailed | MigrationEvent
