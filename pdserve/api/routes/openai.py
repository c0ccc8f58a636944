"""What `/v1/completions` and `/v1/chat/completions` share."""

import uuid
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from pdserve.api.input.bodies import OpenAIBody, SamplingDefaults, StreamOptions
from pdserve.api.input.parsing import refuse_unsupported
from pdserve.api.output.choice import Choice
from pdserve.api.routes.base import RouteHandler
from pdserve.errors import RequestError


class OpenAIHandler(RouteHandler):
    prefix: str
    whole_object: str
    event_object: str

    def _begin(self, body: OpenAIBody) -> None:
        """Fills in the model's defaults."""
        model = self.service.model
        refuse_unsupported(body)
        if body.best_of not in (None, 1, body.n):
            raise RequestError("best_of is not supported, unless it is 1 or n")
        if (body.model or "").startswith(f"{model.name}:"):
            raise RequestError(f"the model {body.model} names a LoRA adapter, and LoRA is not supported")
        for name in SamplingDefaults.__struct_fields__:
            if getattr(body, name) is None:
                setattr(body, name, getattr(model.defaults, name))
        self._options, rid = body.stream_options or StreamOptions(), self.common.rid
        # The prompts get the answer's id, so that it can be aborted.
        self.common.rid = rid = rid or (self.begun.rid if self.begun else self.prefix + uuid.uuid4().hex)
        self._head = {"id": rid if isinstance(rid, str) else rid[0], "created": self.created, "model": model.name}

    @abstractmethod
    def _content(self, choice: Choice) -> dict[str, Any]:
        """What is new in it, and its logprobs."""

    def full_response(self, choices: list[Choice]) -> Any:
        rendered = map(self._choice, choices)  # each is encoded and dropped before the next is made
        totals = {"usage": _usage(choices), "timings": choices[0].prompt.timings()}
        return {**self._head, "object": self.whole_object, "choices": rendered, **totals}

    def stream_event(self, choice: Choice, choices: list[Choice]) -> Any:
        chunk = {**self._head, "object": self.event_object, "choices": [self._choice(choice)]}
        if self._options.include_usage or self._options.continuous_usage_stats:
            chunk["usage"] = _usage([choice]) if self._options.continuous_usage_stats else None
        return chunk | ({"timings": choice.prompt.timings()} if choice.finish_reason else {})

    def closing_events(self, choices: list[Choice]) -> Iterable[Any]:
        if self._options.include_usage:
            yield {**self._head, "object": self.event_object, "choices": [], "usage": _usage(choices)}

    def _choice(self, choice: Choice) -> dict[str, Any]:
        finish = choice.finish_reason or {}
        ending = {"finish_reason": finish.get("type"), "matched_stop": finish.get("matched")}
        return {"index": choice.index, **ending, **self._content(choice)}


def spell(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:  # part of a character, spelled as OpenAI does
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _usage(choices: list[Choice]) -> dict[str, Any]:
    prompts = {choice.prompt for choice in choices}
    prompt, completion = sum(len(each.request.prompt) for each in prompts), sum(len(c.tokens) for c in choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(each.prefill_stats.cached_tokens for each in prompts)},
        "completion_tokens_details": {"reasoning_tokens": sum(choice.num_reasoning_tokens for choice in choices)},
    }
