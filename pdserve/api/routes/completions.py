"""`/v1/completions`."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from pdserve.api.input.bodies import CompletionBody
from pdserve.api.input.limits import MAX_ECHO_BYTES
from pdserve.api.input.parsing import parse, split_prompts
from pdserve.api.input.validation import GenerateInput, answer_format
from pdserve.api.output.choice import Choice, PromptState
from pdserve.api.routes.base import encoded
from pdserve.api.routes.openai import OpenAIHandler, spell
from pdserve.errors import RequestError
from pdserve.parsers.deltas import OutputOptions
from pdserve.sampling.params import SampledToken

DEFAULT_TOKENS = 16
COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class CompletionsHandler(OpenAIHandler):
    prefix, whole_object, event_object = "cmpl-", "text_completion", "text_completion"

    def read(self, raw: bytearray) -> None:
        self._begin(body := parse(raw, CompletionBody))
        wanted = OutputOptions(response_format=answer_format(body, body.response_format))
        self.inputs = [
            GenerateInput(
                prompt=prompt,
                sampling=body,
                max_tokens=body.max_tokens,
                default_max_tokens=self.service.model.defaults.max_new_tokens or DEFAULT_TOKENS,
                min_tokens=body.min_tokens,
                seed=body.given_seed,
                top_logprobs=body.logprobs,
                prompt_logprobs_start=0 if body.echo and body.logprobs is not None else None,
                tool_options=wanted,
                add_special_tokens=body.add_special_tokens is not False,
            )
            for prompt in split_prompts(body.prompt)[0]
        ]
        if body.echo:
            self._check_echo_size(body.n or 1)
        self._echoes = bool(body.echo) and self.headers.role != "prefill"  # whose answer nobody reads
        self._echoed: dict[PromptState, str] = {}

    def _check_echo_size(self, choices: int) -> None:
        tokenizer, size = self.service.tokenizer, 0
        for prompt in (wish.prompt for wish in self.inputs):
            if isinstance(prompt, str):
                size += len(prompt.encode())
            else:
                size += sum(len(tokenizer.token_bytes(token)) for token in prompt if tokenizer.has_token(token))
            if size * choices > MAX_ECHO_BYTES:
                raise RequestError(
                    f"with echo, the text of all prompts times choices must not exceed {MAX_ECHO_BYTES >> 20} MiB "
                    "in one request: send fewer prompts or choices in each"
                )

    def _content(self, choice: Choice) -> dict[str, Any]:
        prompt, echo = choice.prompt, self._echo(choice.prompt)
        text = choice.text if choice.num_sent_tokens else echo + choice.text
        if prompt.request.params.top_logprobs is None:
            return {"text": text, "logprobs": None}
        offsets = (len(echo) + offset for offset in choice.text_stream.offsets[choice.num_sent_tokens :])
        tokens: Iterator[tuple[SampledToken, int]] = zip(choice.unsent_tokens, offsets, strict=True)
        if self._echoes and not choice.num_sent_tokens:
            tokens = chain(zip(prompt.prompt_logprobs(), self._offsets(prompt, echo), strict=False), tokens)
        piece, logprobs = self.service.tokenizer.token_bytes, {name: list[Any]() for name in COLUMNS}
        for token, offset in tokens:
            top: dict[str, float | None] = {}
            for other, logprob in (
                *token.top_logprobs,
                (token.id, token.logprob),
            ):  # OpenAI always lists the sampled one
                top.setdefault(spell(piece(other)), logprob)  # of two that read alike, the likelier
            row = spell(piece(token.id)), token.logprob, None if token.logprob is None else encoded(top), offset
            for column, value in zip(logprobs.values(), row, strict=True):
                column.append(value)
        return {"text": text, "logprobs": logprobs}

    def _echo(self, prompt: PromptState) -> str:
        if self._echoes and prompt not in self._echoed:
            given, decode = prompt.input.prompt, self.service.tokenizer.decode
            self._echoed[prompt] = (
                given if isinstance(given, str) else decode(given, skip_special=prompt.text_rules.skip_special)
            )
        return self._echoed.get(prompt, "")

    def _offsets(self, prompt: PromptState, echo: str) -> Iterator[int]:
        """Of the character in which each token begins. What the tokenizer added to the text takes no room."""
        if isinstance(prompt.input.prompt, str) and (
            known := self.service.tokenizer.offsets(echo, len(prompt.request.prompt))
        ):
            yield from known
            return
        text, at, characters = echo.encode(), 0, 0
        for piece in map(self.service.tokenizer.token_bytes, prompt.request.prompt):
            yield characters - (at < len(text) and _continues(text[at]))
            found = next((form for form in (piece, piece.removeprefix(b" ")) if text.startswith(form, at)), b"")
            at, characters = at + len(found), characters + sum(not _continues(byte) for byte in found)


def _continues(byte: int) -> bool:
    return byte & 0xC0 == 0x80
