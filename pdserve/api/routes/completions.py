"""`/v1/completions`: OpenAI's route for plain prompts, which may be echoed with their logprobs."""

from collections.abc import Iterator
from typing import Any

from pdserve.api.input.bodies import CompletionBody
from pdserve.api.input.generate_input import GenerateInput, requested_grammar
from pdserve.api.input.limits import MAX_ECHO_BYTES
from pdserve.api.input.parsing import parse, split_prompts
from pdserve.api.input.processor import PromptState
from pdserve.api.output.choice import Choice
from pdserve.api.routes.base import pre_encoded
from pdserve.api.routes.openai import OpenAIHandler, token_text
from pdserve.errors import RequestError
from pdserve.parsers.options import OutputOptions
from pdserve.sampling.params import SampledToken

DEFAULT_MAX_TOKENS = 16


class CompletionsHandler(OpenAIHandler):
    """One request to `/v1/completions`."""

    id_prefix = "cmpl-"
    response_object = "text_completion"
    event_object = "text_completion"

    def parse_body(self, raw: bytearray) -> list[GenerateInput]:
        body = parse(raw, CompletionBody)
        self._accept(body)
        options = OutputOptions(response_format=requested_grammar(body, body.response_format))
        prompts, _ = split_prompts(body.prompt)
        if body.echo:
            self._check_echo_size(prompts, body.n or 1)
        self._echoes = bool(body.echo) and self.headers.role_in_request != "prefill"  # whose response nobody reads
        self._echo_texts: dict[PromptState, str] = {}
        return [
            GenerateInput(
                prompt=prompt,
                sampling=body,
                max_tokens=body.max_tokens,
                default_max_tokens=self.model.defaults.max_new_tokens or DEFAULT_MAX_TOKENS,
                min_tokens=body.min_tokens,
                seed=body.given_seed,
                add_special_tokens=body.add_special_tokens is not False,
                top_logprobs=body.logprobs,
                prompt_logprobs_start=0 if body.echo and body.logprobs is not None else None,
                output_options=options,
            )
            for prompt in prompts
        ]

    def _check_echo_size(self, prompts: list[str | list[int]], num_choices: int) -> None:
        tokenizer = self.tokenizer
        num_bytes = 0
        for prompt in prompts:
            if isinstance(prompt, str):
                num_bytes += len(prompt.encode())
            else:
                num_bytes += sum(len(tokenizer.token_bytes(token)) for token in prompt if tokenizer.has_token(token))
            if num_bytes * num_choices > MAX_ECHO_BYTES:
                raise RequestError(
                    f"with echo, the text of all prompts times choices must not exceed {MAX_ECHO_BYTES >> 20} MiB "
                    "in one request: send fewer prompts or choices in each"
                )

    def _choice_content(self, choice: Choice) -> dict[str, Any]:
        echo = self._echo_text(choice.prompt)
        text = choice.unsent_text if choice.num_sent_tokens else echo + choice.unsent_text
        wants_logprobs = choice.prompt.request.params.top_logprobs is not None
        return {"text": text, "logprobs": self._logprobs(choice, echo) if wants_logprobs else None}

    def _logprobs(self, choice: Choice, echo: str) -> dict[str, list[Any]]:
        """The `logprobs` field: four parallel lists, with an item for each unsent token."""
        token_bytes = self.tokenizer.token_bytes
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, offset in self._unsent_with_offsets(choice, echo):
            top: dict[str, float | None] = {}
            # OpenAI always lists the sampled token. Of two that read alike, the likelier is kept.
            for token_id, logprob in (*token.top_logprobs, (token.id, token.logprob)):
                top.setdefault(token_text(token_bytes(token_id)), logprob)
            columns["tokens"].append(token_text(token_bytes(token.id)))
            columns["token_logprobs"].append(token.logprob)
            columns["top_logprobs"].append(None if token.logprob is None else pre_encoded(top))
            columns["text_offset"].append(offset)
        return columns

    def _unsent_with_offsets(self, choice: Choice, echo: str) -> Iterator[tuple[SampledToken, int]]:
        """The unsent tokens, after those of an echoed prompt, each with its offset in the choice's whole text."""
        if self._echoes and not choice.num_sent_tokens:
            yield from zip(choice.prompt.prompt_logprobs(), self._prompt_offsets(choice.prompt, echo), strict=False)
        offsets = choice.text_stream.offsets[choice.num_sent_tokens :]
        for token, offset in zip(choice.unsent_tokens, offsets, strict=True):
            yield token, len(echo) + offset

    def _echo_text(self, prompt: PromptState) -> str:
        """The text that goes before each of the prompt's choices. Token ids are decoded once for all of them."""
        if not self._echoes:
            return ""
        given = prompt.input.prompt
        if isinstance(given, str):
            return given
        if prompt not in self._echo_texts:
            self._echo_texts[prompt] = self.tokenizer.decode(given, skip_special=prompt.text_rules.skip_special)
        return self._echo_texts[prompt]

    def _prompt_offsets(self, prompt: PromptState, echo: str) -> Iterator[int]:
        """The character of `echo` in which each token begins. What the tokenizer added to the text takes no room."""
        tokens = prompt.request.prompt
        if isinstance(prompt.input.prompt, str):
            tracked = self.tokenizer.offsets(echo, len(tokens))
            if tracked:
                yield from tracked
                return

        # Otherwise each token's bytes are matched against the text, with or without a leading space.
        text = echo.encode()
        position = 0
        num_chars = 0  # that begin before `position`
        for token_bytes in map(self.tokenizer.token_bytes, tokens):
            is_mid_character = position < len(text) and _is_continuation(text[position])
            yield num_chars - 1 if is_mid_character else num_chars
            forms = (token_bytes, token_bytes.removeprefix(b" "))
            matched = next((form for form in forms if text.startswith(form, position)), b"")
            position += len(matched)
            num_chars += sum(1 for byte in matched if not _is_continuation(byte))


def _is_continuation(byte: int) -> bool:
    """Whether a byte of UTF-8 continues a character."""
    return byte & 0xC0 == 0x80
