"""`/v1/completions`."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from pdserve.api.admission import Wish, answer_format
from pdserve.api.bodies import CompletionBody
from pdserve.api.choice import Choice, Prompt
from pdserve.api.dialect import encoded
from pdserve.api.limits import MAX_ECHO_BYTES
from pdserve.api.openai import OpenAIDialect, spell
from pdserve.api.parsing import parse, split_prompts
from pdserve.errors import RequestError
from pdserve.replies.pieces import Wanted
from pdserve.sampling.params import Token

DEFAULT_TOKENS = 16
COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class Completions(OpenAIDialect):
    prefix, whole_object, event_object = "cmpl-", "text_completion", "text_completion"

    def read(self, raw: bytearray) -> None:
        self._begin(body := parse(raw, CompletionBody))
        wanted = Wanted(answer=answer_format(body, body.response_format))
        self.wishes = [
            Wish(
                prompt=prompt,
                sampling=body,
                max_tokens=body.max_tokens,
                default_tokens=self.service.model.defaults.max_new_tokens or DEFAULT_TOKENS,
                min_tokens=body.min_tokens,
                seed=body.given_seed,
                top_logprobs=body.logprobs,
                listed_from=0 if body.echo and body.logprobs is not None else None,
                wanted=wanted,
                add_special_tokens=body.add_special_tokens is not False,
            )
            for prompt in split_prompts(body.prompt)[0]
        ]
        if body.echo:
            self._check_echo_size(body.n or 1)
        self._echoes = bool(body.echo) and self.caller.role != "prefill"  # whose answer nobody reads
        self._echoed: dict[Prompt, str] = {}

    def _check_echo_size(self, choices: int) -> None:
        tokenizer, size = self.service.tokenizer, 0
        for prompt in (wish.prompt for wish in self.wishes):
            if isinstance(prompt, str):
                size += len(prompt.encode())
            else:
                size += sum(len(tokenizer.piece(token)) for token in prompt if tokenizer.has_token(token))
            if size * choices > MAX_ECHO_BYTES:
                raise RequestError(
                    f"with echo, the text of all prompts times choices must not exceed {MAX_ECHO_BYTES >> 20} MiB "
                    "in one request: send fewer prompts or choices in each"
                )

    def _content(self, choice: Choice) -> dict[str, Any]:
        prompt, echo = choice.prompt, self._echo(choice.prompt)
        text = choice.text if choice.told else echo + choice.text
        if prompt.request.params.top_logprobs is None:
            return {"text": text, "logprobs": None}
        offsets = (len(echo) + offset for offset in choice.stream.offsets[choice.told :])
        tokens: Iterator[tuple[Token, int]] = zip(choice.news, offsets, strict=True)
        if self._echoes and not choice.told:
            tokens = chain(zip(prompt.scored(), self._offsets(prompt, echo), strict=False), tokens)
        piece, logprobs = self.service.tokenizer.piece, {name: list[Any]() for name in COLUMNS}
        for token, offset in tokens:
            top: dict[str, float | None] = {}
            for other, logprob in (*token.top, (token.id, token.logprob)):  # OpenAI always lists the sampled one
                top.setdefault(spell(piece(other)), logprob)  # of two that read alike, the likelier
            row = spell(piece(token.id)), token.logprob, None if token.logprob is None else encoded(top), offset
            for column, value in zip(logprobs.values(), row, strict=True):
                column.append(value)
        return {"text": text, "logprobs": logprobs}

    def _echo(self, prompt: Prompt) -> str:
        if self._echoes and prompt not in self._echoed:
            given, decode = prompt.wish.prompt, self.service.tokenizer.decode
            self._echoed[prompt] = (
                given if isinstance(given, str) else decode(given, skip_special=prompt.rules.skip_special)
            )
        return self._echoed.get(prompt, "")

    def _offsets(self, prompt: Prompt, echo: str) -> Iterator[int]:
        """Of the character in which each token begins. What the tokenizer added to the text takes no room."""
        if isinstance(prompt.wish.prompt, str) and (
            known := self.service.tokenizer.offsets(echo, len(prompt.request.prompt))
        ):
            yield from known
            return
        text, at, characters = echo.encode(), 0, 0
        for piece in map(self.service.tokenizer.piece, prompt.request.prompt):
            yield characters - (at < len(text) and _continues(text[at]))
            found = next((form for form in (piece, piece.removeprefix(b" ")) if text.startswith(form, at)), b"")
            at, characters = at + len(found), characters + sum(not _continues(byte) for byte in found)


def _continues(byte: int) -> bool:
    return byte & 0xC0 == 0x80
