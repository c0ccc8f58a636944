"""What each `--backend` is sent, and what its events say. Pure."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec


class BodyParams(NamedTuple):
    model: str
    prompt: str | list[int]
    tokens: int
    stream: bool
    ignore_eos: bool


class TokenCounts(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None


class ParsedEvent(NamedTuple):
    """In one event, or in a whole answer."""

    has_token: bool = False
    finished: bool = False
    counts: TokenCounts | None = None
    error: object = None


class BenchRoute(NamedTuple):
    path: str
    make_body: Callable[[BodyParams], dict[str, Any]]
    parse_event: Callable[[bytes], ParsedEvent]  # raises msgspec.DecodeError


def _native(ask: BodyParams) -> dict[str, Any]:
    sampling = {"temperature": 0, "max_new_tokens": ask.tokens, "ignore_eos": ask.ignore_eos}
    name = "text" if isinstance(ask.prompt, str) else "input_ids"
    return {name: ask.prompt, "sampling_params": sampling, "stream": ask.stream}


def _openai(ask: BodyParams) -> dict[str, Any]:
    body = {"model": ask.model, "temperature": 0, "max_tokens": ask.tokens, "stream": ask.stream}
    body |= {"stream_options": {"include_usage": True}} if ask.stream else {}
    return body | ({"ignore_eos": True} if ask.ignore_eos else {})


def _completion(ask: BodyParams) -> dict[str, Any]:
    return _openai(ask) | {"prompt": ask.prompt}


def _chat(ask: BodyParams) -> dict[str, Any]:
    return _openai(ask) | {"messages": [{"role": "user", "content": ask.prompt}]}


class _Finish(msgspec.Struct):
    type: str = ""
    message: str | None = None


class _Meta(TokenCounts):
    finish_reason: _Finish | None = None


class _Generated(msgspec.Struct):
    meta_info: _Meta | None = None
    error: Any = None


class _Usage(TokenCounts):
    prompt_tokens_details: TokenCounts | None = None


class _ChunkChoice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[_ChunkChoice] | None = None
    usage: _Usage | None = None
    error: Any = None


_generated, _chunk = msgspec.json.Decoder(_Generated).decode, msgspec.json.Decoder(_Chunk).decode


def _read_native(data: bytes) -> ParsedEvent:
    event = _generated(data)
    if (meta := event.meta_info) is None:
        return ParsedEvent(error=event.error)
    finish = meta.finish_reason
    error = (finish.message or "aborted") if finish and finish.type == "abort" else event.error
    return ParsedEvent(bool(meta.completion_tokens), finish is not None, meta, error)


def _read_openai(data: bytes) -> ParsedEvent:
    chunk = _chunk(data)
    choices, usage = chunk.choices or [], chunk.usage
    if usage is not None and usage.prompt_tokens_details is not None:
        usage.cached_tokens = usage.prompt_tokens_details.cached_tokens
    reasons = {choice.finish_reason for choice in choices} - {None}
    error = chunk.error or next((f"it ended with {reason}" for reason in reasons & {"abort", "error"}), None)
    return ParsedEvent(any(map(_has_token, choices)), bool(reasons), usage, error)


def _has_token(choice: _ChunkChoice) -> bool:
    """One may have no text. An event that only opens or closes an answer has none."""
    delta = choice.delta or {}
    said = choice.text or any(value for name, value in delta.items() if name != "role")
    return bool(said or not (choice.finish_reason or delta.get("role")))


COMPLETIONS = BenchRoute("/v1/completions", _completion, _read_openai)
CHAT = BenchRoute("/v1/chat/completions", _chat, _read_openai)
ROUTES = {
    "openai": COMPLETIONS,
    "openai-chat": CHAT,
    "sglang": BenchRoute("/generate", _native, _read_native),
    "sglang-oai": COMPLETIONS,
    "sglang-oai-chat": CHAT,
}
