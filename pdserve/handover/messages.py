"""What two workers say to each other. An attempt's number is unique within its session."""

from typing import Annotated, NamedTuple

import msgspec
import xxhash

from pdserve.errors import Failure
from pdserve.parallel.shape import MOST_RANKS
from pdserve.request import Request
from pdserve.sampling.params import Token
from pdserve.state.layout import ITEM_BYTES, Arena, Extent, Layout

PROTOCOL = 7

WIRE_PREFERENCE = ("float8_e4m3fn", "bfloat16", "float16", "float32")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class Hello(msgspec.Struct, frozen=True, tag=True):
    """Opens a session. The receiver sends one, and the sender answers with its own or a Refusal."""

    protocol: int
    incarnation: str
    fingerprint: dict[str, str]
    layout: Layout  # of each of its replicas
    replicas: Annotated[int, msgspec.Meta(ge=1, le=MOST_RANKS)] = 1
    role: Annotated[str, msgspec.Meta(pattern=r"^(prefill|decode)\Z")] = "decode"
    room: int = 0  # the session is with the sender's replica that serves this room: room % replicas
    port: int = 0  # its HTTP port, by which people know it
    wire: Annotated[str, msgspec.Meta(pattern=r"^(auto|int8)\Z")] = "auto"
    verify: Annotated[str, msgspec.Meta(pattern=r"^(full|sample|off)\Z")] = "full"
    device: Annotated[str, msgspec.Meta(pattern=r"^[a-z]{1,16}\Z")] = "cpu"  # the kind that its pools are on


class Ticket(msgspec.Struct, frozen=True, array_like=True):
    """Lets one of the sender's ranks write to one of the receiver's, through a backend."""

    sender: Count
    receiver: Count
    backend: str
    secret: bytes


class Tickets(msgspec.Struct, frozen=True, tag=True):
    """The receiver sends those of each backend, best first. The sender answers with the ones that it used."""

    tickets: list[Ticket]


class Refusal(msgspec.Struct, frozen=True, tag=True):
    failure: Failure


class Heartbeat(msgspec.Struct, frozen=True, tag=True):
    pass


class Ask(msgspec.Struct, frozen=True, tag=True):
    attempt: Count
    room: int
    digest: bytes
    choices: int = 1
    resumed: Count = 0  # how many of the tokens an earlier worker generated
    replaces: int | None = None  # an attempt whose state arrived damaged


class Offer(msgspec.Struct, frozen=True, tag=True):
    attempt: Count


class Grant(msgspec.Struct, frozen=True, tag=True):
    attempt: Count
    seed: Count
    wanted: list[Extent]  # for each arena, the tokens that the receiver lacks, and where they go on every rank


class Part(msgspec.Struct, frozen=True, array_like=True):
    """A range of tokens that has landed by one route, and the checksum of its bytes in plan order."""

    sender: Count
    receiver: Count
    component: Count
    start: Count
    stop: Count
    checksum: int

    @property
    def route(self) -> tuple[int, int, int]:
        return self.sender, self.receiver, self.component


class Landed(msgspec.Struct, frozen=True, tag=True):
    """Parts that the commit will name, so that they can be checked while the rest is computed."""

    attempt: Count
    parts: list[Part]


class Commit(msgspec.Struct, frozen=True, tag=True):
    attempt: Count
    tokens: list[Token]  # the first of each choice, and none for a move
    parts: list[Part]
    cached_tokens: Count
    prefill_seconds: Seconds
    transfer_seconds: Seconds
    scores: bytes = b""  # the prompt's logprobs, where they are asked for


class Ack(msgspec.Struct, frozen=True, tag=True):
    attempt: Count


class Abort(msgspec.Struct, frozen=True, tag=True):
    attempt: Count
    room: int
    failure: Failure


class Stopped(msgspec.Struct, frozen=True, tag=True):
    """No write of this attempt can land any more."""

    attempt: Count


ToSender = Ask | Grant | Ack | Abort
ToReceiver = Offer | Landed | Commit | Abort | Stopped


def digest(request: Request) -> bytes:
    """Of all that decides the state and the first token, bar the seed, which the grant carries."""
    params = msgspec.structs.replace(request.params, max_new_tokens=0)  # each side caps this by its own limits
    facts = request.prompt, params, request.choice, request.resumed, request.move and request.move.whole
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode(facts))


def protocol_mismatch(*, decode: int, prefill: int) -> str:
    return (
        f"they differ in protocol version ({decode} on decode, {prefill} on prefill). Run one pdserve release on both"
    )


def mismatch(ours: Hello, theirs: Hello) -> str | None:
    """Why two workers must not pair. Fields that only one side's transformers knows are left out."""
    if ours.protocol != theirs.protocol:
        return protocol_mismatch(decode=theirs.protocol, prefill=ours.protocol)
    for field, value in ours.fingerprint.items():
        if theirs.fingerprint.get(field, value) != value:
            return (
                f"they differ in {field} ({theirs.fingerprint[field]} on decode, {value} on prefill). "
                "Start both with the same --model and --revision"
            )
    layout, other = ours.layout, theirs.layout
    if other.components != layout.components or other.dtype not in ITEM_BYTES:
        return "their state layouts differ"
    if not other.is_possible:
        return "the other worker's pool has an impossible shape"
    agreed = terms(ours, theirs)
    for block, component in zip(layout.blocks[0] + other.blocks[0], layout.components * 2, strict=True):
        if (wire := agreed.wire_of(component.state.arena)) and block.wire_row_bytes(wire) > block.row_bytes:
            return f"this model's state cannot cross as {wire}"
    return None


class Terms(NamedTuple):
    wire: str | None = None  # the type that state is packed in; None where it crosses as both pools hold it
    verify: str = "full"
    checksum: str = "xxh3"  # or "sum", which a device can take in parallel

    def wire_of(self, arena: Arena) -> str | None:
        return None if arena is Arena.SLOT else self.wire  # recurrent state is always exact

    def __str__(self) -> str:
        packed = f", as {self.wire}" if self.wire else ""
        return packed if self.verify == "full" else f"{packed}, with --verify-transfer {self.verify}"


def terms(*hellos: Hello) -> Terms:
    """Either side can ask for int8, and the stricter check wins. Unequal pools meet in the narrower type.

    FP8 is narrower than int8, which has a scale as well. bfloat16 and float16 meet in bfloat16, which has the range
    of both. A float16 receiver then checks the range as it unpacks.
    """
    dtypes = {hello.layout.dtype for hello in hellos}
    narrower = min(dtypes, key=WIRE_PREFERENCE.index) if len(dtypes) > 1 else None
    verify = min((hello.verify for hello in hellos), key=("full", "sample", "off").index)
    int8 = any(hello.wire == "int8" for hello in hellos) and "float8_e4m3fn" not in dtypes
    checksum = "xxh3" if all(hello.device == "cpu" for hello in hellos) else "sum"
    return Terms("int8" if int8 else narrower, verify, checksum)
