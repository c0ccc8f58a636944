"""The messages between two workers, which cross the control channel as MessagePack.

A receiver opens a session with a sender once:

    receiver ── Hello ────────▶ sender      they compare protocol versions, fingerprints and layouts
             ◀─ Hello ─────────             or a Refusal, here or later
             ── LinkTickets ──▶             the ways in which the sender's ranks may reach the receiver's
             ◀─ LinkTickets ───             the ones that they used

The two sides of a request meet in a numbered *room*. Each try at its hand-over is an *attempt*, whose number is unique
within the session:

    receiver ── Ask ──────────▶ sender      I have this room
             ◀─ Offer ─────────             its prefill is about to start
             ── Grant ────────▶             write the KV cache to these pages
             ◀─ Landed ────────             these chunks are written (any number of times)
             ◀─ Commit ────────             all is written, and here is the first token
             ── Ack ──────────▶             the checksums match

Two workers with the same drafter hand its state over too, as far as both have pages for it. See `Grant` and `Commit`.

Either side may send Abort. The sender then says Stopped once no write of that attempt can land any more.

Class and field names are on the wire, so increment `PROTOCOL_VERSION` with any change to them. The same holds for the
fields of `SamplingParams`, which are part of an Ask's digest.
"""

from typing import Annotated, NamedTuple

import msgspec
import xxhash

from pdserve.errors import Failure
from pdserve.ipc.request import EngineRequest
from pdserve.sampling.params import SampledToken
from pdserve.state.layout import ITEM_BYTES, Extent, StateLayout, StateSpec, precise_dtype
from pdserve.system.topology import MAX_RANKS

PROTOCOL_VERSION = 8

WIRE_PREFERENCE = ("float8_e4m3fn", "bfloat16", "float16", "float32")
"""Pools of two types meet in whichever comes first here."""

VERIFY_MODES = ("full", "sample", "off")  # strictest first

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


# Opening a session.


class Hello(msgspec.Struct, frozen=True, tag=True):
    """Describes a worker. The receiver sends one, and the sender answers with its own or with a Refusal."""

    protocol: int
    incarnation: str
    fingerprint: dict[str, str]
    layout: StateLayout  # of each of its replicas
    replicas: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)] = 1
    role: Annotated[str, msgspec.Meta(pattern=r"^(prefill|decode)\Z")] = "decode"
    room: int = 0  # the session is with the sender's replica that serves this room: room % replicas
    port: int = 0  # its HTTP port, by which people know it
    wire: Annotated[str, msgspec.Meta(pattern=r"^(auto|int8)\Z")] = "auto"  # its --wire-dtype
    verify: Annotated[str, msgspec.Meta(pattern=r"^(full|sample|off)\Z")] = "full"  # its --verify-transfer
    device: Annotated[str, msgspec.Meta(pattern=r"^[a-z]{1,16}\Z")] = "cpu"  # the kind that its pools are on


class LinkTicket(msgspec.Struct, frozen=True, array_like=True):
    """Lets one of the sender's ranks write to one of the receiver's, through one transfer backend."""

    sender: Count
    receiver: Count
    backend: str
    secret: bytes


class LinkTickets(msgspec.Struct, frozen=True, tag=True):
    """The receiver sends the tickets of each backend, best first. The sender answers with the ones that it used."""

    tickets: list[LinkTicket]


class Refusal(msgspec.Struct, frozen=True, tag=True):
    """The sender will not pair, for this cause."""

    failure: Failure


class Heartbeat(msgspec.Struct, frozen=True, tag=True):
    """Shows that a channel's other end is alive."""


# One attempt.


class Ask(msgspec.Struct, frozen=True, tag=True):
    """The receiver has the request of this room, and wants its KV cache. It has reserved nothing yet."""

    attempt: Count
    room: int
    digest: bytes  # from `request_digest`
    num_choices: int = 1
    num_resumed_tokens: Count = 0  # how many of the tokens an earlier worker generated
    replaces: int | None = None  # an attempt whose state arrived damaged


class Offer(msgspec.Struct, frozen=True, tag=True):
    """The sender is about to prefill the request, so the receiver should reserve pages for it."""

    attempt: Count


class Grant(msgspec.Struct, frozen=True, tag=True):
    """The receiver has reserved pages, and the sender may write to them.

    The extents of the drafter's cache groups come last. The receiver may leave them out, and the sender fill only some.
    """

    attempt: Count
    seed: Count  # for the first token
    wanted: list[Extent]  # for each cache group, the tokens that the receiver lacks, and their pages on every rank


class LandedRange(msgspec.Struct, frozen=True, array_like=True):
    """A range of tokens that has landed by one rank path, and the checksum of its bytes in plan order."""

    sender: Count
    receiver: Count
    component: Count
    start: Count
    stop: Count
    checksum: int

    @property
    def path_key(self) -> tuple[int, int, int]:
        """The key of its path in `rank_paths`."""
        return self.sender, self.receiver, self.component


class Landed(msgspec.Struct, frozen=True, tag=True):
    """Ranges that the commit will name too. The receiver verifies them while the rest is computed."""

    attempt: Count
    ranges: list[LandedRange]


class Commit(msgspec.Struct, frozen=True, tag=True):
    """Every write has landed. It brings all else that the receiver needs to start decoding."""

    attempt: Count
    tokens: list[SampledToken]  # the first of each choice, and none for a migration
    ranges: list[LandedRange]
    cached_tokens: Count
    prefill_seconds: Seconds
    transfer_seconds: Seconds
    prompt_logprobs: bytes = b""  # packed, if the request asks for them
    num_draft_tokens: Count = 0  # the granted part of the drafter's KV cache is written up to this position
    has_hidden_states: bool = False  # a draft head's page of them is written, and covers all later positions


class Ack(msgspec.Struct, frozen=True, tag=True):
    """The checksums match, and the receiver has taken the request over."""

    attempt: Count


class Abort(msgspec.Struct, frozen=True, tag=True):
    """The attempt has failed, for this cause. It names the room, since it may come without an Ask or before it."""

    attempt: Count
    room: int
    failure: Failure


class Stopped(msgspec.Struct, frozen=True, tag=True):
    """No write of this attempt can land any more, so the receiver may reuse the pages that it granted."""

    attempt: Count


ToSender = Ask | Grant | Ack | Abort
ToReceiver = Offer | Landed | Commit | Abort | Stopped


def request_digest(request: EngineRequest) -> bytes:
    """A hash of all that decides a request's KV cache and first token, except for the seed, which the grant carries.

    It shows whether the two sides of a room have the same request.
    """
    params = msgspec.structs.replace(request.params, max_new_tokens=0)  # each side caps this by its own limits
    is_cutover = None if request.migration is None else request.migration.is_cutover
    facts = (request.prompt, params, request.first_choice, request.resumed_tokens, is_cutover)
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode(facts))


# What follows from two Hellos.


class TransferTerms(NamedTuple):
    """How the KV cache crosses between two workers."""

    wire_dtype: str | None = None  # the type that it is packed in; None if it crosses as both pools hold it
    verify: str = "full"  # one of VERIFY_MODES
    checksum: str = "xxh3"  # or "sum", which a device can take in parallel
    precise_wire_dtype: str | None = None  # as `wire_dtype`, for state that needs more than 8 bits

    def wire_dtype_of(self, spec: StateSpec) -> str | None:
        """The type that one component is packed in. Recurrent state always crosses exactly."""
        if spec.recurrent:
            return None
        return self.precise_wire_dtype if spec.precise else self.wire_dtype

    def __str__(self) -> str:
        """Whatever is not the default, as the end of a line in the log."""
        packed = f", as {self.wire_dtype}" if self.wire_dtype else ""
        return packed if self.verify == "full" else f"{packed}, with --verify-transfer {self.verify}"


def negotiate_terms(*hellos: Hello) -> TransferTerms:
    """The terms of a session: either side can ask for int8, the stricter check wins, and unequal pools meet.

    They meet in the narrower type. FP8 is narrower than int8, which has a scale as well. bfloat16 and float16 meet in
    bfloat16, which has the range of both. A float16 receiver then checks the range as it unpacks.
    """
    dtypes = {hello.layout.dtype for hello in hellos}
    uses_int8 = any(hello.wire == "int8" for hello in hellos) and "float8_e4m3fn" not in dtypes
    wire_dtype = "int8" if uses_int8 else _meeting_dtype(dtypes)
    verify = min((hello.verify for hello in hellos), key=VERIFY_MODES.index)
    checksum = "xxh3" if all(hello.device == "cpu" for hello in hellos) else "sum"
    return TransferTerms(wire_dtype, verify, checksum, _meeting_dtype(set(map(precise_dtype, dtypes))))


def _meeting_dtype(dtypes: set[str]) -> str | None:
    return min(dtypes, key=WIRE_PREFERENCE.index) if len(dtypes) > 1 else None


def describe_mismatch(ours: Hello, theirs: Hello) -> str | None:
    """Why two workers must not pair, as the sender words it, or None if they may."""
    if ours.protocol != theirs.protocol:
        return describe_protocol_mismatch(decode=theirs.protocol, prefill=ours.protocol)
    # A field that only one side's transformers knows is left out.
    for field, value in ours.fingerprint.items():
        if theirs.fingerprint.get(field, value) != value:
            return (
                f"they differ in {field} ({theirs.fingerprint[field]} on decode, {value} on prefill). "
                "Start both with the same --model, --revision and --quantization"
            )
    if theirs.layout.target_components != ours.layout.target_components or theirs.layout.dtype not in ITEM_BYTES:
        return "their state layouts differ"
    if not theirs.layout.is_valid:
        return "the other worker's pool has an impossible shape"
    # Packed rows land in the receiver's pages, so they must be no longer than the rows of either pool.
    terms = negotiate_terms(ours, theirs)
    components = ours.layout.components_shared_with(theirs.layout)
    for layout in (ours.layout, theirs.layout):
        for shard, component in zip(layout.shards[0], components, strict=False):
            wire_dtype = terms.wire_dtype_of(component.state)
            if wire_dtype and shard.wire_row_bytes(wire_dtype) > shard.row_bytes:
                return f"this model's state cannot cross as {wire_dtype}"
    return None


def describe_protocol_mismatch(*, decode: int, prefill: int) -> str:
    return (
        f"they differ in protocol version ({decode} on decode, {prefill} on prefill). Run one pdserve release on both"
    )
