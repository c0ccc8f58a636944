"""What another worker needs to continue an answer. Our balancer keeps these lines unread, and sends them back."""

import base64
import io
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from pdserve.api.input.bodies import Count, Name, RoomNumber
from pdserve.api.input.limits import MAX_RESUME_LOG_LINES, MAX_SEQUENCES
from pdserve.errors import RequestError
from pdserve.ipc.request import PrefillStats
from pdserve.sampling.params import PACKED_LOGPROB, SampledToken, SamplingParams

Time = Annotated[float, msgspec.Meta(ge=0, le=1e12)]  # since 1970

# Any client can send notes, so they are bounded before they are parsed. No worker's own come near these limits.
MAX_LINE_BYTES = 16 << 20  # the longest has a prompt's logprobs
MAX_JSON_ENTRIES = 4 * MAX_SEQUENCES
MAX_VALUES_IN_ENTRY = 2 * MAX_SEQUENCES


class ResumeLogEntry(msgspec.Struct, frozen=True, tag=True):
    def line(self) -> bytes:
        return b":%b\n" % msgspec.json.encode(self)


class Begun(ResumeLogEntry, frozen=True):
    """Comes before the first token of a prompt."""

    prompt: Count
    rid: Name
    created: Count
    started: Time
    first_token: Time | None
    replica: Count
    receipt: PrefillStats
    repeats: bool  # each event holds all that came before, whatever the flags of the worker that goes on


class Ended(ResumeLogEntry, frozen=True):
    choice: Count
    finish: Annotated[dict[str, str | int | None], msgspec.Meta(max_length=8)]


class Closed(ResumeLogEntry, frozen=True):
    """The events that follow the last choice's have been sent."""


class Crossing(ResumeLogEntry, frozen=True):
    """The state waits in these rooms, by choice, on a draining worker."""

    name: Name  # the same for a copy and its move
    whole: bool
    rooms: dict[Count, RoomNumber]

    def order(self) -> bytes:
        return b":!%b %b\n" % (b"move" if self.whole else b"copy", self.line()[1:])


_decode = msgspec.json.Decoder(Begun | Ended | Closed | Crossing).decode


@dataclass
class ResumeState:
    """All the notes of one answer."""

    prompts: dict[int, Begun] = field(default_factory=dict)
    tokens: defaultdict[int, list[tuple[int, bytes]]] = field(default_factory=lambda: defaultdict(list))  # by choice
    finishes: dict[int, dict[str, Any]] = field(default_factory=dict)
    closed: bool = False
    crossing: Crossing | None = None

    @classmethod
    def read(cls, notes: bytes) -> "ResumeState":
        if notes.count(b"\n") > MAX_RESUME_LOG_LINES:
            raise RequestError(
                f"an answer of over {MAX_RESUME_LOG_LINES} tokens cannot be continued on another worker", 413
            )
        past, num_json_notes = cls(), 0
        lines = io.BytesIO(notes)
        try:
            while line := lines.readline(MAX_LINE_BYTES):
                if len(line) == MAX_LINE_BYTES:
                    raise malformed("a line is too long")
                line = line.removesuffix(b"\n")
                if line[1:2].isdigit():
                    choice, token, *scores = line[1:].split(b" ", 2)
                    past.tokens[int(choice)].append((int(token), base64.b64decode(scores[0]) if scores else b""))
                elif line:
                    num_json_notes += 1
                    if num_json_notes > MAX_JSON_ENTRIES or line.count(b",") > MAX_VALUES_IN_ENTRY:
                        raise malformed("they have more entries than any answer needs")
                    past._add(_decode(line[line.index(b"{") :]))
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise malformed(str(error)) from error
        return past

    def _add(self, note: ResumeLogEntry) -> None:
        match note:
            case Begun():
                self.prompts[note.prompt] = note
            case Ended():
                self.finishes[note.choice] = note.finish
            case Closed():
                self.closed = True
            case Crossing():
                self.crossing = note


def token_line(choice: int, token: SampledToken, *, scored: bool) -> bytes:
    if not scored or token.logprob is None:
        return b":%d %d\n" % (choice, token.id)
    row = PACKED_LOGPROB.pack(token.id, token.logprob) + token.packed_top_logprobs + token.packed_requested_logprobs
    return b":%d %d %b\n" % (choice, token.id, base64.b64encode(row))


def noted_token(number: int, scores: bytes, params: SamplingParams, vocab: int) -> SampledToken:
    if len(scores) not in (0, params.logprobs_per_token * PACKED_LOGPROB.size):
        raise malformed("a token has other logprobs than the request asks for")
    token = SampledToken.unpack(scores, params) if scores else SampledToken(number)
    if not token.is_within(vocab):
        raise malformed("a token is outside the vocabulary")
    return token


def malformed(cause: str) -> RequestError:
    return RequestError(f"the notes before the body are malformed: {cause}")
