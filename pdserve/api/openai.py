"""`/v1/completions` and `/v1/chat/completions`."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from pdserve.api.admission import Wish
from pdserve.api.bodies import ChatBody, CompletionBody, Message, OpenAIBody, parse, refuse, split_prompts
from pdserve.api.exchange import Dialect
from pdserve.api.service import Choice, Service
from pdserve.errors import RequestError
from pdserve.sampling.params import Token


class OpenAIDialect(Dialect):
    prefix: str
    whole_object: str
    event_object: str

    def __init__(self, service: Service, body: OpenAIBody) -> None:
        refuse(
            response_format=body.response_format not in (None, {"type": "text"}),
            lora_path=body.lora_path,
            prompt_logprobs=body.prompt_logprobs is not None,
            structured_outputs=body.structured_outputs,
            guided_json=body.guided_json,
            guided_regex=body.guided_regex,
            guided_choice=body.guided_choice,
            guided_grammar=body.guided_grammar,
        )
        self.stream = bool(body.stream)
        self._tokenizer = service.tokenizer
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {"id": self.prefix + uuid.uuid4().hex, "created": int(time.time()), "model": service.config.model}

    @abstractmethod
    def _content(self, choice: Choice) -> dict[str, Any]: ...

    @abstractmethod
    def _logprobs(self, choice: Choice, tokens: list[Token]) -> dict[str, Any]: ...

    def whole(self, choices: list[Choice]) -> Any:
        rendered = [self._choice(choice, choice.tokens) for choice in choices]
        return {**self._head, "object": self.whole_object, "choices": rendered, "usage": _usage(choices)} | {
            "timings": choices[0].timings()
        }

    def event(self, choice: Choice, choices: list[Choice]) -> Any:
        chunk = {**self._head, "object": self.event_object, "choices": [self._choice(choice, choice.tokens[-1:])]}
        return chunk | ({"timings": choice.timings()} if choice.finish else {})

    def closing_events(self, choices: list[Choice]) -> Iterable[Any]:
        if self._with_usage:
            yield {**self._head, "object": self.event_object, "choices": [], "usage": _usage(choices)}

    def _choice(self, choice: Choice, tokens: list[Token]) -> dict[str, Any]:
        return {
            "index": choice.index,
            **self._content(choice),
            "logprobs": None if choice.request.params.top_logprobs is None else self._logprobs(choice, tokens),
            "finish_reason": choice.finish and choice.finish["type"],
            "matched_stop": choice.finish and choice.finish.get("matched"),
        }


def _spell(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:  # part of a character, spelled as OpenAI does
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class Completions(OpenAIDialect):
    prefix, whole_object, event_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, service: Service, raw: bytes) -> None:
        body = parse(raw, CompletionBody)
        super().__init__(service, body)
        refuse(echo=body.echo, suffix=body.suffix, best_of=body.best_of not in (None, 1, body.n))
        self.wishes = [
            Wish(prompt, body, body.max_tokens, 16, body.min_tokens, body.seed, body.logprobs)
            for prompt in split_prompts(body.prompt)[0]
        ]

    def _content(self, choice: Choice) -> dict[str, Any]:
        return {"text": choice.delta if self.stream else choice.text}

    def _logprobs(self, choice: Choice, tokens: list[Token]) -> dict[str, Any]:
        piece = self._tokenizer.piece
        texts, offsets = [_spell(piece(token.id)) for token in tokens], choice.stream.offsets[-len(tokens) :]
        top: list[dict[str, float]] = [{} for _ in tokens]
        for alternatives, token in zip(top, tokens, strict=True):
            for other, logprob in token.top:
                alternatives.setdefault(_spell(piece(other)), logprob)  # of two that read alike, the likelier
        logprobs = [token.logprob for token in tokens]
        return {"tokens": texts, "token_logprobs": logprobs, "top_logprobs": top, "text_offset": offsets}


class Chat(OpenAIDialect):
    prefix, whole_object, event_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, raw: bytes) -> None:
        body = parse(raw, ChatBody)
        super().__init__(service, body)
        refuse(tools=body.tools, functions=body.functions)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        prompt = service.tokenizer.render_chat(list(map(_plain, body.messages)), body.chat_template_kwargs or {})
        most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        top = (body.top_logprobs or 0) if body.logprobs else None
        self.wishes = [Wish(prompt, body, most, None, body.min_tokens, body.seed, top, templated=True)]

    def _content(self, choice: Choice) -> dict[str, Any]:
        if not self.stream:
            return {"message": {"role": "assistant", "content": choice.text}}
        return {"delta": ({"role": "assistant"} if len(choice.tokens) <= 1 else {}) | {"content": choice.delta}}

    def _logprobs(self, choice: Choice, tokens: list[Token]) -> dict[str, Any]:
        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            piece = self._tokenizer.piece(token)
            return {"token": _spell(piece), "logprob": logprob, "bytes": list(piece)}

        return {"content": [entry(t.id, t.logprob) | {"top_logprobs": [entry(*top) for top in t.top]} for t in tokens]}


def _plain(message: Message) -> dict[str, Any]:
    refuse(tool_calls=message.tool_calls)
    content = message.content
    if content is None:
        raise RequestError(f"a {message.role!r} message has no content")
    if isinstance(content, list):
        for part in content:
            if part.type != "text" or part.text is None:
                raise RequestError(f"only content parts with text are supported, not {part.type!r}")
        content = "\n".join(part.text or "" for part in content)
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content} | ({"name": message.name} if message.name else {})


def _usage(choices: list[Choice]) -> dict[str, Any]:
    prompts = {choice.prompt_index: choice for choice in choices}.values()
    prompt, completion = sum(len(c.request.prompt) for c in prompts), sum(len(c.tokens) for c in choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(choice.receipt.cached_tokens for choice in prompts)},
    }
