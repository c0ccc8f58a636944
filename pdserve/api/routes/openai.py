"""What `/v1/completions` and `/v1/chat/completions` share: a response's envelope, and usage."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from pdserve.api.input.bodies import OpenAIBody, StreamOptions
from pdserve.api.output.choice import Choice
from pdserve.api.routes.base import RouteHandler


class OpenAIHandler(RouteHandler):
    """The base of both OpenAI routes. A subclass parses its own body, and fills in each entry of `choices`."""

    id_prefix: str
    response_object: str  # the `object` field of a whole response
    event_object: str  # and of a streamed event

    def _accept(self, body: OpenAIBody) -> None:
        """Takes the fields that both routes have, and names the response."""
        self._check_and_fill_in(body)
        self._stream_options = body.stream_options or StreamOptions()
        response_id = self._name_response(self.id_prefix)
        self._envelope = {"id": response_id, "created": self.created, "model": self.model.name}

    @abstractmethod
    def _choice_content(self, choice: Choice) -> dict[str, Any]:
        """The route's own fields of an entry of `choices`: the unsent output, and its logprobs."""

    def full_response(self, choices: list[Choice]) -> Any:
        return {
            **self._envelope,
            "object": self.response_object,
            "choices": map(self._choice_entry, choices),  # each is encoded and dropped before the next is made
            "usage": _usage(choices),
            "timings": choices[0].prompt.timings() | self._speculation_fields(choices),
        }

    def stream_events(self, choice: Choice, choices: list[Choice]) -> list[Any]:
        event = {**self._envelope, "object": self.event_object, "choices": [self._choice_entry(choice)]}
        if self._stream_options.continuous_usage_stats:
            event["usage"] = _usage([choice])
        elif self._stream_options.include_usage:
            event["usage"] = None
        if choice.finish_reason:
            event["timings"] = choice.prompt.timings() | self._speculation_fields([choice])
        return [event]

    def closing_events(self, choices: list[Choice]) -> Iterable[Any]:
        if self._stream_options.include_usage:
            yield {**self._envelope, "object": self.event_object, "choices": [], "usage": _usage(choices)}

    def _choice_entry(self, choice: Choice) -> dict[str, Any]:
        finish_reason = choice.finish_reason or {}
        return {
            "index": choice.index,
            "finish_reason": finish_reason.get("type"),
            "matched_stop": finish_reason.get("matched"),
            **self._choice_content(choice),
        }


def token_text(token_bytes: bytes) -> str:
    """A token as logprobs list it. One that is part of a character is spelled in escapes, as OpenAI does."""
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


def _usage(choices: list[Choice]) -> dict[str, Any]:
    """The `usage` field for these choices. A prompt counts once, however many of them it has."""
    prompts = {choice.prompt for choice in choices}
    prompt_tokens = sum(len(prompt.request.prompt) for prompt in prompts)
    completion_tokens = sum(len(choice.tokens) for choice in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(prompt.prefill_stats.cached_tokens for prompt in prompts)},
        "completion_tokens_details": {"reasoning_tokens": sum(choice.num_reasoning_tokens for choice in choices)},
    }
