"""What two workers say to each other. An attempt's number is unique within its session."""

from typing import Annotated, NamedTuple

import msgspec
import xxhash

from pdserve.errors import Failure
from pdserve.ipc.request import EngineRequest
from pdserve.parallel.topology import MAX_RANKS
from pdserve.sampling.params import SampledToken
from pdserve.state.layout import ITEM_BYTES, CacheGroup, Extent, StateLayout

PROTOCOL_VERSION = 7

WIRE_PREFERENCE = ("float8_e4m3fn", "bfloat16", "float16", "float32")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class Hello(msgspec.Struct, frozen=True, tag=True):
    """Opens a session. The receiver sends one, and the sender answers with its own or a Refusal."""

    protocol: int
    incarnation: str
    fingerprint: dict[str, str]
    layout: StateLayout  # of each of its replicas
    replicas: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)] = 1
    role: Annotated[str, msgspec.Meta(pattern=r"^(prefill|decode)\Z")] = "decode"
    room: int = 0  # the session is with the sender's replica that serves this room: room % replicas
    port: int = 0  # its HTTP port, by which people know it
    wire: Annotated[str, msgspec.Meta(pattern=r"^(auto|int8)\Z")] = "auto"
    verify: Annotated[str, msgspec.Meta(pattern=r"^(full|sample|off)\Z")] = "full"
    device: Annotated[str, msgspec.Meta(pattern=r"^[a-z]{1,16}\Z")] = "cpu"  # the kind that its pools are on


class LinkTicket(msgspec.Struct, frozen=True, array_like=True):
    """Lets one of the sender's ranks write to one of the receiver's, through a backend."""

    sender: Count
    receiver: Count
    backend: str
    secret: bytes


class LinkTickets(msgspec.Struct, frozen=True, tag=True):
    """The receiver sends those of each backend, best first. The sender answers with the ones that it used."""

    tickets: list[LinkTicket]


class Refusal(msgspec.Struct, frozen=True, tag=True):
    failure: Failure


class Heartbeat(msgspec.Struct, frozen=True, tag=True):
    pass


class Ask(msgspec.Struct, frozen=True, tag=True):
    attempt: Count
    room: int
    digest: bytes
    num_choices: int = 1
    num_resumed_tokens: Count = 0  # how many of the tokens an earlier worker generated
    replaces: int | None = None  # an attempt whose state arrived damaged


class Offer(msgspec.Struct, frozen=True, tag=True):
    attempt: Count


class Grant(msgspec.Struct, frozen=True, tag=True):
    attempt: Count
    seed: Count
    wanted: list[Extent]  # for each arena, the tokens that the receiver lacks, and where they go on every rank


class LandedRange(msgspec.Struct, frozen=True, array_like=True):
    """A range of tokens that has landed by one route, and the checksum of its bytes in plan order."""

    sender: Count
    receiver: Count
    component: Count
    start: Count
    stop: Count
    checksum: int

    @property
    def path_key(self) -> tuple[int, int, int]:
        return self.sender, self.receiver, self.component


class Landed(msgspec.Struct, frozen=True, tag=True):
    """Parts that the commit will name, so that they can be checked while the rest is computed."""

    attempt: Count
    ranges: list[LandedRange]


class Commit(msgspec.Struct, frozen=True, tag=True):
    attempt: Count
    tokens: list[SampledToken]  # the first of each choice, and none for a move
    ranges: list[LandedRange]
    cached_tokens: Count
    prefill_seconds: Seconds
    transfer_seconds: Seconds
    prompt_logprobs: bytes = b""  # the prompt's logprobs, where they are asked for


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


def request_digest(request: EngineRequest) -> bytes:
    """Of all that decides the state and the first token, bar the seed, which the grant carries."""
    params = msgspec.structs.replace(request.params, max_new_tokens=0)  # each side caps this by its own limits
    facts = (
        request.prompt,
        params,
        request.first_choice,
        request.resumed_tokens,
        request.migration and request.migration.is_cutover,
    )
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode(facts))


def describe_protocol_mismatch(*, decode: int, prefill: int) -> str:
    return (
        f"they differ in protocol version ({decode} on decode, {prefill} on prefill). Run one pdserve release on both"
    )


def describe_mismatch(ours: Hello, theirs: Hello) -> str | None:
    """Why two workers must not pair. Fields that only one side's transformers knows are left out."""
    if ours.protocol != theirs.protocol:
        return describe_protocol_mismatch(decode=theirs.protocol, prefill=ours.protocol)
    for field, value in ours.fingerprint.items():
        if theirs.fingerprint.get(field, value) != value:
            return (
                f"they differ in {field} ({theirs.fingerprint[field]} on decode, {value} on prefill). "
                "Start both with the same --model and --revision"
            )
    layout, other = ours.layout, theirs.layout
    if other.components != layout.components or other.dtype not in ITEM_BYTES:
        return "their state layouts differ"
    if not other.is_valid:
        return "the other worker's pool has an impossible shape"
    agreed = negotiate_terms(ours, theirs)
    for block, component in zip(layout.shards[0] + other.shards[0], layout.components * 2, strict=True):
        if (wire := agreed.wire_dtype_of(component.state.cache_group)) and block.wire_row_bytes(wire) > block.row_bytes:
            return f"this model's state cannot cross as {wire}"
    return None


class TransferTerms(NamedTuple):
    wire_dtype: str | None = None  # the type that state is packed in; None where it crosses as both pools hold it
    verify: str = "full"
    checksum: str = "xxh3"  # or "sum", which a device can take in parallel

    def wire_dtype_of(self, arena: CacheGroup) -> str | None:
        return None if arena is CacheGroup.RECURRENT else self.wire_dtype  # recurrent state is always exact

    def __str__(self) -> str:
        packed = f", as {self.wire_dtype}" if self.wire_dtype else ""
        return packed if self.verify == "full" else f"{packed}, with --verify-transfer {self.verify}"


def negotiate_terms(*hellos: Hello) -> TransferTerms:
    """Either side can ask for int8, and the stricter check wins. Unequal pools meet in the narrower type.

    FP8 is narrower than int8, which has a scale as well. bfloat16 and float16 meet in bfloat16, which has the range
    of both. A float16 receiver then checks the range as it unpacks.
    """
    dtypes = {hello.layout.dtype for hello in hellos}
    narrower = min(dtypes, key=WIRE_PREFERENCE.index) if len(dtypes) > 1 else None
    verify = min((hello.verify for hello in hellos), key=("full", "sample", "off").index)
    int8 = any(hello.wire == "int8" for hello in hellos) and "float8_e4m3fn" not in dtypes
    checksum = "xxh3" if all(hello.device == "cpu" for hello in hellos) else "sum"
    return TransferTerms("int8" if int8 else narrower, verify, checksum)
