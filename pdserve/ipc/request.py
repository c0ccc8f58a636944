"""A request as the engine sees it, which is one tokenized prompt, and the outputs that the engine gives for it."""

from typing import Literal

import msgspec

from pdserve.config import Address
from pdserve.errors import Failure
from pdserve.grammars.interface import CompiledGrammar
from pdserve.sampling.params import SampledToken, SamplingParams

FinishReason = Literal["stop", "length"]

FAKE_BOOTSTRAP_HOST = "2.2.2.2"  # never contacted: as a bootstrap host, it means "skip the transfer"
MIGRATION_CLAIM_SECONDS = 2.0
"""How long a migration waits for a receiver's Ask."""


class Room(msgspec.Struct, frozen=True):
    """Where the two sides of a hand-over meet: SGLang's `bootstrap_host`, `bootstrap_port` and `bootstrap_room`."""

    server: Address  # the sender's bootstrap server
    number: int


class MigrationSpec(msgspec.Struct, frozen=True):
    """Marks a hand-over as the migration of a running choice. Nothing is computed, so its last token has no KV yet."""

    is_cutover: bool  # otherwise it goes on running, and only its full pages cross, into the receiver's prefix cache
    source_request_id: int | None = None  # on the worker that it leaves: the request that it runs in


class EngineRequest(msgspec.Struct, frozen=True, tag=True):
    """One prompt with its sampling parameters. An HTTP request becomes one of these for each of its prompts."""

    id: int
    prompt: list[int]
    params: SamplingParams
    seed: int
    room: Room | None = None  # None: this worker both prefills and decodes it
    fake_transfer: bool = False  # decode from a zeroed KV cache, as if it had been handed over
    cache_salt: bytes = b""  # requests share cached prefixes only if this is equal
    replica: int | None = None  # the data-parallel replica that the client asks for
    # The grammar that `params` name. It crosses to the engine apart, as a `SetGrammar`, once for many requests.
    grammar: CompiledGrammar | None = None
    priority: int = 0  # higher goes first
    local_prefill_threshold: int = 0  # with fewer uncached tokens than this, a receiver computes them itself
    first_choice: int = 0  # the index of the first of its `params.num_choices`
    resumed_tokens: list[int] = []  # that other workers have sampled for it before a failover, if it has one choice
    migration: MigrationSpec | None = None
    is_sender: bool = False  # this worker's side of the room
    first_in_group: int | None = None  # where an HTTP request has several prompts: the id of the first one's request
    num_transient_tokens: int = 0  # at the prompt's end, which the next turn of its chat may not repeat

    @property
    def group_id(self) -> int:
        """Equal for all the prompts of one HTTP request, which count as one when the worker is shared out."""
        return self.id if self.first_in_group is None else self.first_in_group

    @property
    def num_prefill_tokens(self) -> int:
        """The tokens whose KV cache is computed, or brought by a hand-over, before decoding goes on."""
        num_tokens = len(self.prompt) + len(self.resumed_tokens)
        return num_tokens if self.migration is None else num_tokens - 1


class PrefillStats(msgspec.Struct, frozen=True):
    """How a request got to its first token. Times are seconds. The resume log has these fields, so their keys stay."""

    cached_tokens: int = 0
    queue: float = 0.0
    prefill: float = 0.0
    transfer: float = 0.0  # the wait after prefill; the rest of the transfer hides behind it
    transfer_bytes: int = 0
    transfer_backend: str | None = None
    prompt_logprobs: bytes = msgspec.field(default=b"", name="scores")  # as `PACKED_LOGPROB`s


class Verification(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What came of one choice's draft tokens in one step."""

    num_drafts: int
    num_accepted: int  # the step gave the choice these and one more token


class TokenOutput(msgspec.Struct, frozen=True, tag=True, omit_defaults=True, gc=False):
    """The next token of one choice."""

    request_id: int
    choice: int
    token: SampledToken
    finish_reason: FinishReason | None = None
    prefill_stats: PrefillStats | None = None  # with the first token of the first choice, which comes before any other
    preemptions: int = 0  # of this choice so far
    replica: int = 0
    verification: Verification | None = None  # with the first token of a step that verified drafts


class RequestFailed(msgspec.Struct, frozen=True, tag=True):
    """A request has ended with an error, and all its choices with it."""

    request_id: int
    failure: Failure


class MigrationEvent(msgspec.Struct, frozen=True, tag=True):
    """The state of a request on a worker that drains or switches its role, or that takes over from such a worker.

    "queued" or "running" answers a `Drain` or a `SwitchRole`. "paused" confirms a `Pause`, and has its id. "moved" says
    that a migration's hand-over is complete.
    """

    request_id: int
    kind: Literal["queued", "running", "paused", "moved"]
    replica: int = 0


EngineOutput = TokenOutput | RequestFailed | MigrationEvent
