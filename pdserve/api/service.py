"""Runs a body's prompts on the engine, and follows each choice to its end."""

import asyncio
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from pdserve.api import admission
from pdserve.api.admission import Wish
from pdserve.api.bodies import Bootstrap
from pdserve.api.engine import EngineClient
from pdserve.api.text import TextRules, TextStream
from pdserve.api.tokenizer import Tokenizer
from pdserve.config import WorkerConfig
from pdserve.errors import Failure, RequestError
from pdserve.protocol import Cancel, Ready, Reject
from pdserve.request import Failed, Output, Receipt, Request
from pdserve.sampling.params import Token

HANDED_OVER = {"type": "length", "length": 0}  # how routers expect a prefill worker to finish


@dataclass(eq=False)
class Choice:
    index: int  # among all the body's choices
    prompt_index: int
    request: Request
    rules: TextRules
    stream: TextStream
    tokens: list[Token] = field(default_factory=list)
    text: str = ""
    delta: str = ""  # what the newest token added
    finish: dict[str, Any] | None = None
    receipt: Receipt = field(default_factory=Receipt)
    started: float = field(default_factory=time.monotonic)
    first_token: float | None = None

    def timings(self) -> dict[str, Any]:
        receipt, decoding = self.receipt, 0.0 if self.first_token is None else time.monotonic() - self.first_token
        stages = {"queue": receipt.queue, "prefill": receipt.prefill, "transfer": receipt.transfer, "decode": decoding}
        return {f"{stage}_ms": round(seconds * 1000, 2) for stage, seconds in stages.items()} | {
            "transfer_bytes": receipt.transfer_bytes,
            "transfer_backend": receipt.transfer_backend,
        }


class Service:
    def __init__(self, config: WorkerConfig, engine: EngineClient, tokenizer: Tokenizer, end_of_text: set[int]) -> None:
        self.config, self.engine, self.tokenizer = config, engine, tokenizer
        self._end_of_text = end_of_text

    @property
    def limits(self) -> Ready:
        if self.engine.ready is None:
            raise RequestError(f"the {self.config.role} worker is starting", 503)
        return self.engine.ready

    async def admit(self, wishes: list[Wish], bootstrap: Bootstrap, router_seed: str | None) -> list[Choice]:
        """Check every prompt before any is submitted."""
        if not wishes:
            raise RequestError("the prompt is empty")
        if sum(wish.sampling.n or 1 for wish in wishes) > admission.MAX_SEQUENCES:
            raise RequestError(f"prompts times choices must not exceed {admission.MAX_SEQUENCES}")
        role, limits = self.config.role, self.limits
        choices: list[Choice] = []
        for index, wish in enumerate(wishes):
            if index:
                await asyncio.sleep(0)  # a large batch must not hold up streams and health checks
            prompt = wish.prompt
            if isinstance(prompt, str):
                prompt = await self.tokenizer.encode(prompt, limits.context_length, special_tokens=not wish.templated)
            params = admission.sampling_params(wish, prompt, limits, role, self._end_of_text)
            room = admission.room(bootstrap, index) if role != "colocated" and limits.moves_bytes else None
            if role == "prefill":
                params = msgspec.structs.replace(params, max_new_tokens=min(1, params.max_new_tokens))
            seed, blank = admission.seed(wish, index, router_seed), role == "decode" and room is None
            request, rules = Request(next(self.engine.ids), prompt, params, seed, room, blank), wish.text_rules
            for _ in range(params.choices):
                choices.append(Choice(len(choices), index, request, rules, TextStream(self.tokenizer, prompt, rules)))
        return choices

    def reject(self, bootstrap: Bootstrap, prompts: int, failure: Failure) -> None:
        """Let the other leg of a refused body fail now, with the same cause."""
        if self.config.role == "colocated" or self.engine.ready is None or not self.limits.moves_bytes:
            return
        for index in range(min(max(1, prompts), admission.MAX_SEQUENCES)):
            try:
                room = admission.room(bootstrap, index)
            except RequestError:
                return
            if room is not None:
                self.engine.send(Reject(room, failure))

    async def generate(self, choices: list[Choice]) -> AsyncGenerator[Choice, None]:
        """Yield a choice each time that it gains a token or ends."""
        live: dict[int, dict[int, Choice]] = {}
        for choice in choices:
            if choice.request.params.max_new_tokens:
                siblings = live.setdefault(choice.request.id, {})
                siblings[len(siblings)] = choice
        finished: set[int] = set()
        with self.engine.submit([siblings[0].request for siblings in live.values()], finished) as inbox:
            for choice in choices:
                if not choice.request.params.max_new_tokens:
                    choice.finish = {"type": "length", "length": 0}
                    yield choice
            while len(finished) < len(live):
                output = await inbox.get()
                if output.request in finished:
                    continue
                if isinstance(output, Failed):
                    raise RequestError(output.failure.message, output.failure.status)
                if (current := live[output.request].get(output.choice)) is None:
                    continue  # a token that was on its way when a stop string matched
                self._extend(current, output)
                if current.finish is not None:
                    del live[output.request][output.choice]
                    if output.finish is None:
                        self.engine.send(Cancel(output.request, output.choice))
                    if not live[output.request]:
                        finished.add(output.request)
                yield current

    def _extend(self, choice: Choice, output: Output) -> None:
        if output.receipt is not None:
            choice.receipt, choice.first_token = output.receipt, time.monotonic()
        choice.tokens.append(output.token)
        hidden = output.finish == "stop" and not choice.rules.keep_stop
        may_stop = len(choice.tokens) > choice.request.params.min_new_tokens
        choice.delta = choice.stream.push(
            None if hidden else output.token.id, last=bool(output.finish), may_stop=may_stop
        )
        choice.text += choice.delta
        if self.config.role == "prefill":
            choice.finish = HANDED_OVER
        elif choice.stream.matched is not None:
            choice.finish = {"type": "stop", "matched": choice.stream.matched}
        elif output.finish == "stop":
            choice.finish = {"type": "stop", "matched": output.token.id}
        elif output.finish == "length":
            choice.finish = {"type": "length", "length": len(choice.tokens)}
