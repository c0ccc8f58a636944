"""What two workers say to each other. An attempt's number is unique within its session."""

from array import array
from typing import Annotated, NamedTuple

import msgspec
import xxhash

from pdserve.errors import Failure
from pdserve.request import Request
from pdserve.sampling.params import Token
from pdserve.state.layout import BUFFER_BYTES, ITEM_BYTES, Layout

PROTOCOL = 1

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class Hello(msgspec.Struct, frozen=True, tag=True):
    """Opens a session. The receiver sends one, and the sender answers with its own or a Refusal."""

    protocol: int
    incarnation: str
    fingerprint: dict[str, str]
    layouts: list[Layout]  # one a rank
    tickets: dict[str, bytes]  # the receiver's, best backend first; the answer names the one that connected
    port: int = 0  # its HTTP port, by which people know it
    wire: Annotated[str, msgspec.Meta(pattern=r"^(auto|int8)\Z")] = "auto"
    verify: Annotated[str, msgspec.Meta(pattern=r"^(full|sample|off)\Z")] = "full"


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


class Claim(msgspec.Struct, frozen=True):
    """The receiver has the first `held` tokens of a component, and wants the rest in these pages."""

    rank: Count
    component: Count
    held: Count
    pages: list[int]


class Grant(msgspec.Struct, frozen=True, tag=True):
    attempt: Count
    seed: Count
    claims: list[Claim]


class Part(msgspec.Struct, frozen=True):
    """A range of tokens that has landed, and the checksum of its bytes in plan order."""

    rank: Count
    component: Count
    start: Count
    stop: Count
    checksum: int


class Commit(msgspec.Struct, frozen=True, tag=True):
    attempt: Count
    tokens: list[Token]  # the first of each choice
    parts: list[Part]
    cached_tokens: Count
    prefill_seconds: Seconds
    transfer_seconds: Seconds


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
ToReceiver = Offer | Commit | Abort | Stopped


def digest(request: Request) -> bytes:
    """Of all that decides the state and the first token, bar the seed, which the grant carries."""
    params = msgspec.structs.replace(request.params, max_new_tokens=0)  # each side caps this by its own limits
    return xxhash.xxh3_128_digest(array("i", request.prompt).tobytes() + msgspec.msgpack.encode(params))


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
    (layout,) = ours.layouts
    if [(other.components, other.dtype in ITEM_BYTES) for other in theirs.layouts] != [(layout.components, True)]:
        return "their state layouts differ"
    (other,) = theirs.layouts
    if other.page_size < 1 or other.pages < 1 or other.nbytes >= 2**62:
        return "the other worker's pool has an impossible size"
    if (wire := terms(ours, theirs).wire) is not None:
        for index in range(len(layout.components)):
            fits_pages = layout.wire_row_bytes(index, wire) <= min(layout.row_bytes(index), other.row_bytes(index))
            if not fits_pages or layout.wire_token_bytes(index, wire) > BUFFER_BYTES:
                return f"this model's state cannot cross as {wire}"
    return None


class Terms(NamedTuple):
    wire: str | None
    verify: str

    def __str__(self) -> str:
        packed = f", as {self.wire}" if self.wire else ""
        return packed if self.verify == "full" else f"{packed}, with --verify-transfer {self.verify}"


def terms(*hellos: Hello) -> Terms:
    """Either side can ask for int8, and the stricter check wins. Unequal pools meet in the narrower type."""
    dtypes = {hello.layouts[0].dtype for hello in hellos}
    narrower = min(dtypes, key=ITEM_BYTES.__getitem__) if len(dtypes) > 1 else None
    verify = min((hello.verify for hello in hellos), key=("full", "sample", "off").index)
    return Terms("int8" if any(hello.wire == "int8" for hello in hellos) else narrower, verify)
