"""For each `--backend`, the body of a request and how to read the events of its answer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec


class BodyParams(NamedTuple):
    """What any route's body is made from."""

    model: str
    prompt: str | list[int]
    tokens: int
    stream: bool
    ignore_eos: bool


class TokenCounts(msgspec.Struct):
    """The usage that a server reports."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None


class ParsedEvent(NamedTuple):
    """What one event says, or a whole answer that is not streamed."""

    has_token: bool = False
    finished: bool = False
    counts: TokenCounts | None = None
    error: object = None
    num_steps: int | None = None  # that gave the answer's tokens, if the server decodes speculatively


class BenchRoute(NamedTuple):
    """An HTTP route that generates text."""

    path: str
    make_body: Callable[[BodyParams], dict[str, Any]]
    parse_event: Callable[[bytes], ParsedEvent]  # raises msgspec.DecodeError


def _generate_body(params: BodyParams) -> dict[str, Any]:
    sampling = {"temperature": 0, "max_new_tokens": params.tokens, "ignore_eos": params.ignore_eos}
    name = "text" if isinstance(params.prompt, str) else "input_ids"
    return {name: params.prompt, "sampling_params": sampling, "stream": params.stream}


def _openai_body(params: BodyParams) -> dict[str, Any]:
    body = {"model": params.model, "temperature": 0, "max_tokens": params.tokens, "stream": params.stream}
    body |= {"stream_options": {"include_usage": True}} if params.stream else {}
    return body | ({"ignore_eos": True} if params.ignore_eos else {})


def _completion_body(params: BodyParams) -> dict[str, Any]:
    return _openai_body(params) | {"prompt": params.prompt}


def _chat_body(params: BodyParams) -> dict[str, Any]:
    return _openai_body(params) | {"messages": [{"role": "user", "content": params.prompt}]}


class _Finish(msgspec.Struct):
    type: str = ""
    message: str | None = None


class _Meta(TokenCounts):
    finish_reason: _Finish | None = None
    spec_verify_ct: int | None = None


class _Generated(msgspec.Struct):
    meta_info: _Meta | None = None
    error: Any = None


class _Usage(TokenCounts):
    prompt_tokens_details: TokenCounts | None = None


class _ChunkChoice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class _Timings(msgspec.Struct):
    spec_verify_ct: int | None = None


class _Chunk(msgspec.Struct):
    choices: list[_ChunkChoice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None


_decode_generated = msgspec.json.Decoder(_Generated).decode
_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def _parse_generate_event(data: bytes) -> ParsedEvent:
    event = _decode_generated(data)
    if (meta := event.meta_info) is None:
        return ParsedEvent(error=event.error)
    finish = meta.finish_reason
    error = (finish.message or "aborted") if finish and finish.type == "abort" else event.error
    return ParsedEvent(bool(meta.completion_tokens), finish is not None, meta, error, meta.spec_verify_ct)


def _parse_openai_event(data: bytes) -> ParsedEvent:
    chunk = _decode_chunk(data)
    choices = chunk.choices or []
    usage = chunk.usage
    if usage is not None and usage.prompt_tokens_details is not None:
        usage.cached_tokens = usage.prompt_tokens_details.cached_tokens
    reasons = {choice.finish_reason for choice in choices} - {None}
    error = chunk.error or next((f"it ended with {reason}" for reason in reasons & {"abort", "error"}), None)
    num_steps = None if chunk.timings is None else chunk.timings.spec_verify_ct
    return ParsedEvent(any(map(_has_token, choices)), bool(reasons), usage, error, num_steps)


def _has_token(choice: _ChunkChoice) -> bool:
    """Whether a chunk stands for a token, which may have no text. One that only opens or closes an answer does not."""
    delta = choice.delta or {}
    has_text = choice.text or any(value for name, value in delta.items() if name != "role")
    return bool(has_text or not (choice.finish_reason or delta.get("role")))


COMPLETIONS = BenchRoute("/v1/completions", _completion_body, _parse_openai_event)
CHAT = BenchRoute("/v1/chat/completions", _chat_body, _parse_openai_event)
ROUTES = {
    "openai": COMPLETIONS,
    "openai-chat": CHAT,
    "sglang": BenchRoute("/generate", _generate_body, _parse_generate_event),
    "sglang-oai": COMPLETIONS,
    "sglang-oai-chat": CHAT,
}
