"""The routes that need only the tokenizer: `/tokenize`, `/detokenize`, and those that count a conversation's tokens."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext

import msgspec
from fastapi import Request, Response

from pdserve.api.input.bodies import ChatBody, CommonFields, DetokenizeBody, Json, TokenizeBody
from pdserve.api.input.chat import chat_input
from pdserve.api.input.limits import MIN_COUNTED_TOKENS
from pdserve.api.input.messages_api import CountTokensBody, messages_to_chat
from pdserve.api.input.parsing import check_json_size, parse, refuse_unsupported, split_prompts
from pdserve.api.input.responses_api import ResponsesBody, responses_to_chat
from pdserve.api.middleware import take_body
from pdserve.api.routes.endpoint import INLINE_BYTES
from pdserve.api.routes.openai import token_text
from pdserve.api.state import ServerState
from pdserve.errors import RequestError
from router.protocol.errors import exceeded_context


class TokenizerEndpoint:
    """Serves them for one worker. They take prompts beyond the context, since clients ask in order to find that out."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._large_body_turn = asyncio.Lock()  # large bodies take turns, and so leave the threads to generation

    async def handle(self, request: Request, answer: Callable[[bytearray], Awaitable[Json]]) -> Response:
        """Runs one of the methods below on a request's body."""
        self._state.require_loaded()
        body = take_body(request)
        async with self._large_body_turn if len(body) > INLINE_BYTES else nullcontext():
            try:
                await asyncio.to_thread(check_json_size, body, self._max_tokens)
                result = await answer(body)
            except RequestError as error:
                if exceeded_context(error.failure.status, error.failure.message) is None:
                    raise
                raise self._too_many_tokens() from None
        return Response(msgspec.json.encode(result), media_type="application/json")

    async def tokenize(self, raw: bytearray) -> Json:
        """Has the fields of both SGLang's answer and vLLM's."""
        body = await asyncio.to_thread(parse, raw, TokenizeBody)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("give either prompt or messages")
        if body.prompt is None:
            batch = [await self._chat_tokens(lambda: parse(raw, ChatBody))]
        else:
            texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
            batch = await self._text_tokens(texts, special_tokens=body.add_special_tokens is not False)

        by_prompt: Json = {"tokens": batch, "count": list(map(len, batch))}
        if body.return_token_strs:
            by_prompt["token_strs"] = await asyncio.to_thread(self._token_texts, batch)
        result = by_prompt if isinstance(body.prompt, list) else {name: each[0] for name, each in by_prompt.items()}
        return result | {"max_model_len": self._state.engine.info.context_length}

    async def detokenize(self, raw: bytearray) -> Json:
        return await asyncio.to_thread(self._detokenize, raw)

    async def count_messages(self, raw: bytearray) -> Json:
        tokens = await self._chat_tokens(lambda: messages_to_chat(parse(raw, CountTokensBody)))
        return {"input_tokens": len(tokens)}

    async def count_response_input(self, raw: bytearray) -> Json:
        tokens = await self._chat_tokens(lambda: responses_to_chat(parse(raw, ResponsesBody)))
        return {"object": "response.input_tokens", "input_tokens": len(tokens)}

    @property
    def _max_tokens(self) -> int:
        return max(MIN_COUNTED_TOKENS, 2 * self._state.engine.info.context_length)

    def _too_many_tokens(self) -> RequestError:
        return RequestError(f"the body has over {self._max_tokens} tokens, which is the most that this route takes")

    async def _chat_tokens(self, read_chat: Callable[[], ChatBody]) -> list[int]:
        """The very tokens that a request to generate would have."""
        processor = self._state.require_loaded()
        chat = await asyncio.to_thread(read_chat)
        refuse_unsupported(chat)
        input = await asyncio.to_thread(chat_input, chat, CommonFields(), processor.model, processor.tokenizer)
        return await processor.tokenize(input, self._max_tokens)

    async def _text_tokens(self, texts: list[str], *, special_tokens: bool) -> list[list[int]]:
        tokenizer = self._state.require_loaded().tokenizer
        batch = []
        num_left = self._max_tokens
        for text in texts:
            await asyncio.sleep(0)  # a large batch must not hold up streams and health checks
            batch.append(await tokenizer.encode(text, num_left, special_tokens=special_tokens) if text else [])
            num_left -= len(batch[-1])
            if num_left < 0:
                raise self._too_many_tokens()
        return batch

    def _token_texts(self, batch: list[list[int]]) -> list[list[str]]:
        token_bytes = self._state.require_loaded().tokenizer.token_bytes
        return [[token_text(token_bytes(token)) for token in tokens] for tokens in batch]

    def _detokenize(self, raw: bytearray) -> Json:
        """`text` is SGLang's field, which skips special tokens by default, and `prompt` is vLLM's, which does not."""
        tokenizer = self._state.require_loaded().tokenizer
        if not tokenizer.has_text:
            raise RequestError("this model's folder has no tokenizer")
        body = parse(raw, DetokenizeBody)
        prompts, is_batch = split_prompts(body.tokens)
        batch = [tokens for tokens in prompts if isinstance(tokens, list)]
        if sum(map(len, batch)) > self._max_tokens:
            raise self._too_many_tokens()
        vocab_size = self._state.engine.info.vocab_size
        if any(tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size for tokens in batch):
            raise RequestError(f"tokens has an id outside the vocabulary of {vocab_size}")

        result: Json = {}
        for name, skips_by_default in (("text", True), ("prompt", False)):
            skips = skips_by_default if body.skip_special_tokens is None else body.skip_special_tokens
            texts = [tokenizer.decode(tokens, skip_special=skips) for tokens in batch]
            result[name] = texts if is_batch else texts[0]
        return result
