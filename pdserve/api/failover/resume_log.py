"""The resume log: what another worker needs to continue a response.

A worker writes it as comment lines among a stream's events. Our balancer keeps them unread, and puts them before the
body when it sends the request to another worker. A line is a token or an entry in JSON (`router/protocol/stream.py`).
Workers of different versions read each other's logs, so the entries' tags and field names are fixed.
"""

import base64
import io
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from pdserve.api.input.bodies import Count, Name, RoomNumber
from pdserve.api.input.limits import MAX_RESUME_LOG_LINES, MAX_SEQUENCES
from pdserve.api.output.choice import Choice
from pdserve.errors import RequestError
from pdserve.ipc.request import PrefillStats
from pdserve.sampling.params import PACKED_LOGPROB, SampledToken, SamplingParams
from router.protocol import stream

UnixTime = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
LoggedToken = tuple[int, bytes]
"""A token's id, and its packed logprobs if they were logged."""

# Any client can send a log, so it is bounded before it is parsed. No worker's own comes near these limits.
MAX_LINE_BYTES = 16 << 20  # the longest has a prompt's logprobs
MAX_JSON_ENTRIES = 4 * MAX_SEQUENCES
MAX_VALUES_IN_ENTRY = 2 * MAX_SEQUENCES


class ResumeLogEntry(msgspec.Struct, frozen=True, tag=True):
    """A line of the log that is JSON."""

    def line(self) -> bytes:
        return stream.entry_line(msgspec.json.encode(self))


class PromptStarted(ResumeLogEntry, frozen=True, tag="Begun"):
    """Comes before the first token of a prompt, with all that the response says about that prompt."""

    prompt_index: Count = msgspec.field(name="prompt")
    rid: Name
    created: Count
    arrival_time: UnixTime = msgspec.field(name="started")
    first_token_time: UnixTime | None = msgspec.field(name="first_token")
    replica: Count
    prefill_stats: PrefillStats = msgspec.field(name="receipt")
    # The stream's format. It overrides the flags of the worker that resumes, unless the log does not give it.
    is_cumulative: bool | None = msgspec.field(default=None, name="repeats")


class ChoiceFinished(ResumeLogEntry, frozen=True, tag="Ended"):
    """Comes after the last token of a choice."""

    choice: Count
    finish_reason: Annotated[dict[str, str | int | None], msgspec.Meta(max_length=8)] = msgspec.field(name="finish")


class ClosingEventsSent(ResumeLogEntry, frozen=True, tag="Closed"):
    """The events that follow the last choice's, such as the usage, have been sent."""


class MigrationTicket(ResumeLogEntry, frozen=True, tag="Crossing"):
    """Tells the worker that takes a request over in which rooms its KV cache waits."""

    migration_id: Name = msgspec.field(name="name")  # the same for a pre-copy and its cutover
    is_cutover: bool = msgspec.field(name="whole")
    rooms: dict[Count, RoomNumber]  # by choice

    def control_event(self) -> bytes:
        """The event that asks the balancer to take this ticket to another worker."""
        return stream.control_event(stream.CUTOVER if self.is_cutover else stream.PRECOPY, msgspec.json.encode(self))


_decode_entry = msgspec.json.Decoder(PromptStarted | ChoiceFinished | ClosingEventsSent | MigrationTicket).decode


@dataclass
class ResumeState:
    """All that a resume log says about one response. It is empty for a new request."""

    prompts: dict[int, PromptStarted] = field(default_factory=dict)  # by index
    tokens: defaultdict[int, list[LoggedToken]] = field(default_factory=lambda: defaultdict(list))  # by choice
    finish_reasons: dict[int, dict[str, Any]] = field(default_factory=dict)  # by choice
    closing_events_sent: bool = False
    migration_ticket: MigrationTicket | None = None

    @classmethod
    def parse(cls, log: bytes) -> "ResumeState":
        if log.count(b"\n") > MAX_RESUME_LOG_LINES:
            raise RequestError(
                f"an answer of over {MAX_RESUME_LOG_LINES} tokens cannot be continued on another worker", 413
            )
        state = cls()
        num_entries = 0
        lines = io.BytesIO(log)
        try:
            while line := lines.readline(MAX_LINE_BYTES):
                if len(line) == MAX_LINE_BYTES:
                    raise malformed_log("a line is too long")
                line = line.removesuffix(b"\n")
                if line[1:2].isdigit():
                    choice, token, *logprobs = line[1:].split(b" ", 2)
                    state.tokens[int(choice)].append((int(token), base64.b64decode(logprobs[0]) if logprobs else b""))
                elif line:
                    num_entries += 1
                    if num_entries > MAX_JSON_ENTRIES or line.count(b",") > MAX_VALUES_IN_ENTRY:
                        raise malformed_log("they have more entries than any answer needs")
                    state._add(_decode_entry(line[line.index(b"{") :]))  # a ticket keeps its control event's name
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise malformed_log(str(error)) from error
        return state

    @property
    def first_prompt(self) -> PromptStarted | None:
        """The entry that came first, which has the id and the format with which the response began."""
        return next(iter(self.prompts.values()), None)

    def _add(self, entry: ResumeLogEntry) -> None:
        match entry:
            case PromptStarted():
                self.prompts[entry.prompt_index] = entry
            case ChoiceFinished():
                self.finish_reasons[entry.choice] = entry.finish_reason
            case ClosingEventsSent():
                self.closing_events_sent = True
            case MigrationTicket():
                self.migration_ticket = entry


class ResumeLogWriter:
    """Writes one response's resume log, as its choices grow."""

    def __init__(self, resumed: ResumeState, *, created: int, is_cumulative: bool, with_logprobs: bool) -> None:
        """Logprobs are logged `with_logprobs`: where a later event, or the whole response, has to give them."""
        self._logged_prompts = set(resumed.prompts)
        self._created = created
        self._is_cumulative = is_cumulative
        self._with_logprobs = with_logprobs

    @staticmethod
    def is_behind(choice: Choice) -> bool:
        """Whether the choice has tokens, or an end, that the log lacks."""
        return choice.num_logged_tokens < len(choice.tokens) or choice.finish_reason is not choice.logged_finish_reason

    def new_lines(self, choice: Choice) -> bytes:
        """The lines for all that the choice has gained since the last call."""
        lines = []
        prompt = choice.prompt
        if prompt.index not in self._logged_prompts:
            self._logged_prompts.add(prompt.index)
            started = PromptStarted(
                prompt_index=prompt.index,
                rid=prompt.rid,
                created=self._created,
                arrival_time=prompt.arrival_time,
                first_token_time=prompt.first_token_time,
                replica=prompt.replica,
                prefill_stats=prompt.prefill_stats,
                is_cumulative=self._is_cumulative,
            )
            lines.append(started.line())
        for token in choice.tokens[choice.num_logged_tokens :]:
            lines.append(self._token_line(choice.index, token))
        if choice.finish_reason is not None:
            lines.append(ChoiceFinished(choice.index, choice.finish_reason).line())
        choice.num_logged_tokens = len(choice.tokens)
        choice.logged_finish_reason = choice.finish_reason
        return b"".join(lines)

    def _token_line(self, choice_index: int, token: SampledToken) -> bytes:
        if not self._with_logprobs or token.logprob is None:
            return stream.token_line(choice_index, token.id)
        row = PACKED_LOGPROB.pack(token.id, token.logprob) + token.packed_top_logprobs + token.packed_requested_logprobs
        return stream.token_line(choice_index, token.id, base64.b64encode(row))


def unpack_token(logged: LoggedToken, params: SamplingParams, vocab_size: int) -> SampledToken:
    """A logged token as the engine gave it, checked against the request and the vocabulary."""
    token_id, logprobs = logged
    if len(logprobs) not in (0, params.logprobs_per_token * PACKED_LOGPROB.size):
        raise malformed_log("a token has other logprobs than the request asks for")
    token = SampledToken.unpack(logprobs, params) if logprobs else SampledToken(token_id)
    if not token.is_within(vocab_size):
        raise malformed_log("a token is outside the vocabulary")
    return token


def malformed_log(cause: str) -> RequestError:
    return RequestError(f"the notes before the body are malformed: {cause}")
