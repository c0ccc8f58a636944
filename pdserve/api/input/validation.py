"""From what a client asked for to requests that the engine can trust."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
import regex

from pdserve.api.input.bodies import BootstrapFields, ResponseFormat, SamplingFields, StopStrings
from pdserve.api.input.limits import MAX_LOGPROB_IDS, MAX_SEQUENCES
from pdserve.api.output.stops import compile_patterns
from pdserve.api.output.text_stream import TextRules
from pdserve.config import Role
from pdserve.errors import RequestError
from pdserve.grammars.frontend import formats
from pdserve.ipc.messages import EngineReady
from pdserve.ipc.request import FAKE_BOOTSTRAP_HOST, Address, Room
from pdserve.parsers.deltas import OutputOptions
from pdserve.parsers.output_format import OutputPlan
from pdserve.parsers.prompt_end import PromptEnd
from pdserve.sampling.params import SamplingParams

GREEDY_BELOW = 1e-6
SALT_BYTES = 16

Item = TypeVar("Item")


@dataclass(frozen=True, kw_only=True)
class GenerateInput:
    """One prompt of a body, in terms that all routes share."""

    prompt: str | list[int]
    sampling: SamplingFields
    max_tokens: int | None  # None: `default_tokens`, or as many as fit
    default_max_tokens: int | None
    min_tokens: int | None
    seed: int | None
    top_logprobs: int | None
    logprob_ids: Sequence[int] = ()
    prompt_logprobs_start: int | None = None  # the prompt's logprobs begin here, with a null
    tool_options: OutputOptions = field(default_factory=OutputOptions)
    add_special_tokens: bool = True  # such as BOS. A chat template writes its own.
    chat_prompt_end: PromptEnd | None = None  # for a chat
    parse_output: bool = False  # its text is read into reasoning, content and tool calls
    stops_skip_reasoning: bool = False


def answer_format(sampling: SamplingFields, response: ResponseFormat | None = None) -> formats.GrammarSpec | None:
    given = {
        "json_schema": sampling.json_schema is not None and formats.json_schema(sampling.json_schema),
        "regex": sampling.regex is not None and formats.regex(sampling.regex),
        "ebnf": sampling.ebnf is not None and formats.ebnf(sampling.ebnf),
        "structural_tag": sampling.structural_tag is not None and formats.structural_tag(sampling.structural_tag),
        "response_format": response is not None and _response_format(response),
    }
    found = {name: format for name, format in given.items() if format}
    if len(found) > 1:
        raise RequestError(f"give only one of {' and '.join(found)}")
    return next(iter(found.values()), None)


def stop_patterns(wishes: list[GenerateInput]) -> dict[str, regex.Pattern[str]]:
    return compile_patterns(pattern for wish in wishes for pattern in _listed(wish.sampling.stop_regex))


def text_rules(wish: GenerateInput, plan: OutputPlan, compiled: dict[str, regex.Pattern[str]]) -> TextRules:
    """The text of an answer under a grammar is all that the grammar saw, with any first space and special tokens."""
    sampling, exact = wish.sampling, wish.tool_options.keeps_whitespace
    keep_stop = bool(sampling.no_stop_trim or sampling.include_stop_str_in_output)
    return TextRules(
        stop=_listed(sampling.stop),
        patterns=tuple(compiled[pattern] for pattern in _listed(sampling.stop_regex)),
        keep_stop=keep_stop,
        skip_special=sampling.skip_special_tokens is not False,
        under_grammar=wish.tool_options.response_format is not None,
        markers=() if wish.chat_prompt_end is None else plan.markers,
        continues_prompt=wish.chat_prompt_end is None or bool(wish.chat_prompt_end.continued) or exact,
    )


def check_tokens(wish: GenerateInput, prompt: list[int], limits: EngineReady) -> None:
    s = wish.sampling
    if not prompt:
        raise RequestError("the prompt is empty")
    lists = {"the prompt": prompt, "stop_token_ids": s.stop_token_ids, "logit_bias": s.logit_bias}
    for name, ids in (*lists.items(), ("token_ids_logprob", wish.logprob_ids)):
        if ids and not 0 <= min(ids) <= max(ids) < limits.vocab_size:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise RequestError(f"token id {wrong} in {name} is outside the vocabulary of {limits.vocab_size} tokens")
    if len(wish.logprob_ids) > MAX_LOGPROB_IDS:
        raise RequestError(f"token_ids_logprob must not have more than {MAX_LOGPROB_IDS} ids")
    if (wish.prompt_logprobs_start or 0) > len(prompt):
        raise RequestError(
            f"logprob_start_len is {wish.prompt_logprobs_start}, and the prompt has only {len(prompt)} tokens"
        )


def sampling_params(
    wish: GenerateInput, length: int, limits: EngineReady, role: Role, end_of_text: set[int]
) -> SamplingParams:
    s, most = wish.sampling, _new_tokens(wish, length, limits, role)
    if wish.prompt_logprobs_start is not None and wish.prompt_logprobs_start + 1 < length:
        most = max(1, most)  # the prompt's logprobs come with a first token
    stop_ids = {*(s.stop_token_ids or ()), *end_of_text}
    temperature = 1.0 if s.temperature is None else s.temperature
    return SamplingParams(
        max_new_tokens=min(1, most) if role == "prefill" else most,
        min_new_tokens=wish.min_tokens or 0,
        num_choices=s.n or 1,
        temperature=0.0 if temperature < GREEDY_BELOW or s.top_k == 1 else temperature,
        top_k=max(0, s.top_k or 0),
        top_p=s.top_p or 1.0,
        min_p=s.min_p or 0.0,
        frequency_penalty=s.frequency_penalty or 0.0,
        presence_penalty=s.presence_penalty or 0.0,
        repetition_penalty=s.repetition_penalty or 1.0,
        logit_bias=tuple(sorted((s.logit_bias or {}).items())),
        stop_token_ids=tuple(sorted(token for token in stop_ids if 0 <= token < limits.vocab_size)),
        top_logprobs=wish.top_logprobs and min(wish.top_logprobs, limits.vocab_size),
        logprob_ids=tuple(wish.logprob_ids),
        prompt_logprobs_from=None if wish.prompt_logprobs_start is None else wish.prompt_logprobs_start + 1,
    )


def seed(wish: GenerateInput, index: int, from_router: int | None, otherwise: int) -> int:
    if wish.seed is not None:
        return wish.seed % 2**63
    return otherwise if from_router is None else (from_router + index) % 2**63


def salt(*keys: str | None, private: bool) -> bytes:
    if private:
        return secrets.token_bytes(SALT_BYTES)
    return hashlib.blake2b(msgspec.json.encode(keys), digest_size=SALT_BYTES).digest() if any(keys) else b""


def room(fields: BootstrapFields, index: int, usual_port: int) -> Room | None:
    """Where the body's prompt at `index` is handed over. None for the marker host."""
    host, number = _entry(fields.bootstrap_host, index), _entry(fields.bootstrap_room, index)
    if host == FAKE_BOOTSTRAP_HOST:
        return None
    if host is None or number is None:
        raise RequestError(
            f"{'bootstrap_room' if number is None else 'bootstrap_host'} is missing: this worker does half of a "
            "request. Send it to the load balancer, or run `pdserve serve`."
        )
    server = Address(host.strip("[]"), _entry(fields.bootstrap_port, index) or usual_port)
    return Room(server, number if isinstance(fields.bootstrap_room, list) else (number + index) % 2**63)


def resumed_room(room: Room, choice: int) -> Room:
    """Clear of the rooms of the body's other prompts. The first choice keeps its prompt's."""
    return Room(room.server, (room.number + choice * MAX_SEQUENCES) % 2**63)


def _response_format(response: ResponseFormat) -> formats.GrammarSpec | None:
    if response.type == "structural_tag":
        fields = {name: getattr(response, name) for name in ("structures", "triggers", "at_least_one", "format")}
        return formats.structural_tag({name: value for name, value in fields.items() if value is not None})
    if response.type == "text":
        return None
    schema = response.schema if response.json_schema is None else response.json_schema.schema
    if schema is None and response.type == "json_schema":
        raise RequestError("a response_format of the type json_schema needs json_schema.schema")
    return formats.json_object() if schema is None else formats.json_schema(schema)


def _listed(stops: StopStrings | None) -> tuple[str, ...]:
    return tuple(filter(None, [stops] if isinstance(stops, str) else stops or ()))


def _entry(field: Item | list[Item | None] | None, index: int) -> Item | None:
    if isinstance(field, list):
        return field[index] if index < len(field) else None
    return field


def _new_tokens(wish: GenerateInput, length: int, limits: EngineReady, role: Role) -> int:
    """What can never fit is refused. A length that the client did not choose is cut to fit instead."""
    wanted = max(1, wish.min_tokens or 0) if wish.max_tokens is None else wish.max_tokens
    if (wish.min_tokens or 0) > wanted:
        raise RequestError(f"the minimum of {wish.min_tokens} new tokens is above the maximum of {wanted}")
    for limit, name in ((limits.context_length, "context length"), (limits.max_request_tokens, "pool")):
        if length + (min(1, wanted) if role == "prefill" else wanted) > limit:
            cause = "the prompt is too long" if length >= limit else "max_tokens or max_new_tokens is too large"
            raise RequestError(
                f"{cause}: a prompt of {length} and an answer of {wanted} tokens can never fit "
                f"the {role} worker's {name} of {limit}"
            )
    if wish.max_tokens is not None:
        return wanted
    room_left = min(limits.context_length, limits.max_request_tokens) - length
    return max(wanted, min(wish.default_max_tokens or room_left, room_left))
