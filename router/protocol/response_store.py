"""The stored responses of the Responses API, which a later request can continue with `previous_response_id`.

The server that a client talks to keeps them: the balancer, or a worker that is called directly. It puts the earlier
items before the request's `input`. So generation sees a whole conversation, and no worker needs to remember one.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Raw

T = TypeVar("T")

ENTRY_OVERHEAD_BYTES = 512
EVICT_SECONDS = 10.0
MAX_TURNS = 16384  # in one conversation
MAX_OBJECTS_BESIDE_REFERENCES = 1 << 16  # in an input that has any, since each of its items is then looked at
MAX_COMMAS_BESIDE_REFERENCES = 1 << 19
MAX_ID_BYTES = 256
STRING_ITEM_START = b'{"role":"user","content":'  # of the item that an `input` which is a string stands for
NULL = Raw(b"null")


class StoreError(Exception):
    """Refuses a request, with an HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class PendingTurn(NamedTuple):
    """What a request adds to its conversation, until there is a response to store with it."""

    previous_id: str | None
    input_items: bytes  # JSON values with commas between them, as are all `_items` here


@dataclass(slots=True)
class _StoredResponse:
    turn: PendingTurn
    response: bytes  # as its client got it
    output_items: bytes
    last_used: float

    @property
    def num_bytes(self) -> int:
        return len(self.turn.input_items) + len(self.response) + len(self.output_items) + ENTRY_OVERHEAD_BYTES


class _Response(msgspec.Struct):
    id: str
    output: Raw


class _ItemHeader(msgspec.Struct):
    type: str | None = None
    id: str | None = None


def item_id(prefix: str, response_id: str, index: int) -> str:
    """The id of an output item. It spells where the item is stored, for an `item_reference`."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class ResponseStore:
    """Responses by id. Each holds only its own turn, and names the one before.

    A response is dropped `seconds` after its last use, or sooner if it is the least recently used and the memory is
    full. To continue a conversation is to use all its responses, so that it loses its end before its beginning.
    """

    def __init__(self, memory_bytes: int, seconds: float) -> None:
        self.num_bytes = 0
        self._memory_bytes = memory_bytes
        self._seconds = seconds
        self._responses: OrderedDict[str, _StoredResponse] = OrderedDict()  # the least recently used first

    def begin(self, fields: dict[str, Raw], max_bytes: int, now: float) -> PendingTurn | None:
        """Makes the `input` among a request's fields its whole conversation, of at most `max_bytes`.

        Returns what `add` needs, or None if the response is not to be stored.
        """
        self.evict(now)
        previous_id = _decode_field(fields, "previous_response_id", str)
        is_stored = _decode_field(fields, "store", bool) is not False
        input_items = _items_of(bytes(fields.get("input", NULL)))
        if input_items is None:
            return None  # the worker names the fault
        has_references = b'"item_reference"' in input_items
        if has_references:
            input_items = _joined(self._resolve_references(input_items, now), max_bytes)
        if previous_id is not None or has_references:
            earlier = self._earlier_items(previous_id, now)
            fields["input"] = Raw(b"[%b]" % _joined(iter([*earlier, input_items]), max_bytes))
        return PendingTurn(previous_id, input_items) if is_stored else None

    def add(self, turn: PendingTurn, response: bytes, now: float) -> None:
        """Stores a finished response, given as JSON."""
        parsed = msgspec.json.decode(response, type=_Response)
        stored = _StoredResponse(turn, response, bytes(parsed.output)[1:-1], now)
        if stored.num_bytes > self._memory_bytes:
            return
        self._remove(parsed.id)
        self._responses[parsed.id] = stored
        self.num_bytes += stored.num_bytes
        self._use_conversation(parsed.id, now)
        self.evict(now)

    def get(self, response_id: str, now: float) -> bytes:
        """A response's JSON. Raises a 404."""
        self.evict(now)
        if response_id not in self._responses:
            raise StoreError(404, self._not_found("Response", response_id))
        return self._responses[response_id].response

    def delete(self, response_id: str, now: float) -> bytes:
        """Drops a response, and returns the JSON that says so. Raises a 404."""
        self.get(response_id, now)
        self._remove(response_id)
        return msgspec.json.encode({"id": response_id, "object": "response", "deleted": True})

    def _earlier_items(self, previous_id: str | None, now: float) -> list[bytes]:
        """The inputs and outputs of a conversation up to this response, in order."""
        conversation, missing_id = self._use_conversation(previous_id, now)
        if len(conversation) >= MAX_TURNS:
            raise StoreError(400, f"a conversation can have at most {MAX_TURNS} responses")
        if missing_id is not None:
            raise StoreError(400, self._not_found("Previous response", missing_id))
        return [items for stored in reversed(conversation) for items in (stored.turn.input_items, stored.output_items)]

    def _use_conversation(self, response_id: str | None, now: float) -> tuple[list[_StoredResponse], str | None]:
        """Marks a response and those before it as used. Returns them, newest first, and the first id that is gone."""
        conversation: list[_StoredResponse] = []
        while response_id is not None and response_id in self._responses and len(conversation) < MAX_TURNS:
            stored = self._responses[response_id]
            stored.last_used = now
            self._responses.move_to_end(response_id)
            conversation.append(stored)
            response_id = stored.turn.previous_id
        return conversation, response_id

    def _resolve_references(self, items: bytes, now: float) -> Iterator[bytes]:
        """Each of these items, with a stored output item in place of an `item_reference`."""
        if items.count(b"{") > MAX_OBJECTS_BESIDE_REFERENCES or items.count(b",") > MAX_COMMAS_BESIDE_REFERENCES:
            raise StoreError(413, "the input is too large to have item references: send the items themselves")
        outputs: dict[str, list[Raw]] = {}  # by response
        for item in _decode(b"[%b]" % items, list[Raw], "input"):
            header = _decode(item, _ItemHeader, "input")
            if header.type != "item_reference":
                yield bytes(item)
                continue
            reference = header.id or ""
            middle, _, index = reference.partition("_")[2].partition("_")
            response_id = f"resp_{middle}"
            if response_id in self._responses and response_id not in outputs:
                stored = self._responses[response_id]
                stored.last_used = now
                self._responses.move_to_end(response_id)
                outputs[response_id] = _decode(b"[%b]" % stored.output_items, list[Raw], "output")
            output = outputs.get(response_id, [])
            if not (index.isascii() and index.isdigit() and len(index) < 10 and int(index) < len(output)):
                raise StoreError(400, self._not_found("Item", reference))
            yield bytes(output[int(index)])

    def evict(self, now: float) -> None:
        """Drops what is past its time or the memory. Call it every `EVICT_SECONDS`, or an idle server keeps that."""
        while self._responses:
            oldest_id, oldest = next(iter(self._responses.items()))
            if self.num_bytes <= self._memory_bytes and now - oldest.last_used < self._seconds:
                return
            self._remove(oldest_id)

    def _remove(self, response_id: str) -> None:
        stored = self._responses.pop(response_id, None)
        if stored is not None:
            self.num_bytes -= stored.num_bytes

    def _not_found(self, what: str, missing_id: str) -> str:
        return (
            f"{what} with id {missing_id[:100]!r} not found. A server keeps its own responses for {self._seconds:g} s "
            f"after their last use, within {self._memory_bytes >> 20} MiB, and not if `store` was false. "
            "Send the whole conversation as `input`."
        )


def _items_of(given_input: bytes) -> bytes | None:
    """The items of a request's `input`. None if it has the wrong type."""
    if given_input.startswith(b"["):
        return given_input[1:-1].strip()
    if given_input.startswith(b'"'):
        return STRING_ITEM_START + given_input + b"}"
    return b"" if given_input == b"null" else None


def _joined(parts: Iterator[bytes], max_bytes: int) -> bytes:
    """Joins runs of items, and gives up before it has copied more than `max_bytes`."""
    taken = []
    num_bytes = 0
    for part in filter(None, parts):
        num_bytes += len(part) + 1
        if num_bytes > max_bytes:
            raise StoreError(413, "with its stored items, the conversation is larger than the limit on a body")
        taken.append(part)
    return b",".join(taken)


def _decode_field(fields: dict[str, Raw], name: str, value_type: type[T]) -> T | None:
    raw = fields.get(name, NULL)
    if len(raw) > MAX_ID_BYTES:
        raise StoreError(400, f"invalid request: `{name}` is too long")
    return None if raw == NULL else _decode(raw, value_type, name)


def _decode(raw: bytes | Raw, value_type: type[T], name: str) -> T:
    try:
        return msgspec.json.decode(raw, type=value_type)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise StoreError(400, f"invalid request: {error}, in `{name}`") from error
