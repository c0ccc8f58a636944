"""Runs a body's prompts on the engine, and follows each choice to its end."""

import asyncio
import random
import uuid
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

import msgspec

from pdserve.api import admission, limits
from pdserve.api.admission import Wish
from pdserve.api.bodies import Bootstrap, Routing
from pdserve.api.choice import NO_TOKENS, Choice, Prompt
from pdserve.api.engine import EngineClient
from pdserve.api.parsing import for_each
from pdserve.api.settings import Model
from pdserve.api.tokenizer import Tokenizer
from pdserve.config import WorkerConfig
from pdserve.errors import ABORTED, Failure, RequestError
from pdserve.grammars.compiler import Compiler
from pdserve.grammars.formats import Format
from pdserve.grammars.interface import Grammar
from pdserve.protocol import Cancel, Ready, Reject
from pdserve.replies.style import Plan
from pdserve.request import Failed, Output, Request, Room
from pdserve.sampling.params import SamplingParams

PROMPT_END_TOKENS = 64  # that show whether reasoning has begun


class Service:
    def __init__(self, config: WorkerConfig, engine: EngineClient, tokenizer: Tokenizer, model: Model) -> None:
        self.config, self.engine, self.tokenizer, self.model = config, engine, tokenizer, model
        self.compiler: Compiler | None = None
        try:
            if config.grammar_backend == "none":
                raise RequestError("structured output is off: this worker was started with --grammar-backend none")
            engine.teach(vocabulary := tokenizer.vocabulary(self.limits.vocab_size, model.end_of_text))
            loose = not config.constrained_json_disable_any_whitespace
            self.compiler = Compiler(config.grammar_backend, vocabulary, any_whitespace=loose)
        except RequestError as error:
            self._no_grammars = error.failure.message
        self._seeds = random.Random(config.random_seed)
        self._rids: dict[int, str] = {}  # of the requests in the engine

    @property
    def limits(self) -> Ready:
        if self.engine.ready is None:
            raise RequestError(f"the {self.config.role} worker is starting", 503)
        return self.engine.ready

    async def admit(
        self, wishes: list[Wish], routing: Routing, bootstrap: Bootstrap, router_seed: str | None
    ) -> list[Choice]:
        """Check every prompt before any is submitted."""
        if not wishes:
            raise RequestError("the prompt is empty")
        if sum(wish.sampling.n or 1 for wish in wishes) > limits.MAX_SEQUENCES:
            raise RequestError(f"prompts times choices must not exceed {limits.MAX_SEQUENCES}")
        if sum(len(wish.sampling.logit_bias or ()) for wish in wishes) > limits.MAX_VALUES:
            raise RequestError(f"prompts times the entries of logit_bias must not exceed {limits.MAX_VALUES}")
        fields: dict[str, Any] = {"rid": routing.rid, "extra_key": routing.extra_key, "cache_salt": routing.cache_salt}
        names = zip(*(for_each(name, value, len(wishes)) for name, value in fields.items()), strict=True)
        role, replica, logprobs = self.config.role, self._replica(routing), 0
        rules = admission.text_rules(wishes, self.model.style.markers)
        choices: list[Choice] = []
        for index, (wish, (rid, *keys)) in enumerate(zip(wishes, names, strict=True)):
            if index:
                await asyncio.sleep(0)  # a large batch must not hold up streams and health checks
            room = self._room(bootstrap, index)
            tokens = await self._tokens(wish)
            params, plan = self._settle(wish, tokens)
            logprobs += len(params.scored_rows(len(tokens))) * params.score_width * params.choices
            if logprobs > limits.MAX_PROMPT_LOGPROBS:
                raise RequestError(f"a body must not ask for more than {limits.MAX_PROMPT_LOGPROBS} prompt logprobs")
            grammar = None if plan.format is None else await self._grammar(plan.format)
            request = Request(
                id=next(self.engine.ids),
                prompt=tokens,
                params=params if grammar is None else msgspec.structs.replace(params, grammar=grammar.key),
                seed=admission.seed(wish, index, router_seed, self._seeds.getrandbits(63)),
                room=room,
                blank=role == "decode" and room is None,
                salt=admission.salt(*keys, private=self.config.disable_radix_cache),
                replica=replica,
                grammar=grammar,
            )
            prompt = Prompt(rid or uuid.uuid4().hex, wish, request, next(rules), plan)
            choices += [Choice(len(choices) + at, at, prompt, self.tokenizer) for at in range(params.choices)]
        return choices

    def reject(self, bootstrap: Bootstrap, prompts: int, failure: Failure) -> None:
        """Let the other leg of a refused body fail now, with the same cause."""
        if self.engine.ready is None:
            return
        for index in range(min(max(1, prompts), limits.MAX_SEQUENCES)):
            try:
                room = self._room(bootstrap, index)
            except RequestError:
                return
            if room is not None:
                self.engine.send(Reject(room, failure))

    def abort(self, rid: str | None) -> None:
        """Those with this id, or all."""
        for request, own in self._rids.items():
            if rid in (None, own):
                self.engine.send(Cancel(request, aborted=True))

    async def generate(self, choices: list[Choice]) -> AsyncGenerator[tuple[Choice, int], None]:
        """Yield a choice each time that it gains a token or ends, and how many tokens wait behind that one."""
        live: dict[int, dict[int, Choice]] = {}
        for choice in choices:
            if choice.prompt.request.params.max_new_tokens:
                live.setdefault(choice.prompt.request.id, {})[choice.number] = choice
        prompts, finished = [siblings[0].prompt for siblings in live.values()], set[int]()
        self._rids |= {prompt.request.id: prompt.rid for prompt in prompts}
        try:
            with self.engine.submit([prompt.request for prompt in prompts], finished) as inbox:
                for choice in choices:
                    if choice.prompt.request.id not in live:
                        choice.finish = NO_TOKENS
                        yield choice, 0
                while len(finished) < len(live):
                    if not inbox.empty():
                        await asyncio.sleep(0)  # a reader that catches up must not hold up the others
                    output = await inbox.get()
                    for choice in self._take(output, live[output.request]):
                        if not live[output.request]:
                            finished.add(output.request)
                        yield choice, inbox.qsize()
        finally:
            for request in live:
                del self._rids[request]

    def _take(self, output: Output | Failed, siblings: dict[int, Choice]) -> list[Choice]:
        """The choices that it changes. Those that end leave `siblings`."""
        if isinstance(output, Failed):
            if siblings and output.failure != ABORTED:
                raise RequestError(output.failure.message, output.failure.status)
            aborted = [siblings.pop(number) for number in list(siblings)]
            for choice in aborted:
                choice.abort()
            return aborted
        if output.choice not in siblings:
            return []  # a token that was on its way when a stop string matched
        (choice := siblings[output.choice]).extend(output, handed_over=self.config.role == "prefill")
        if choice.finish is not None:
            del siblings[output.choice]
            if output.finish is None:
                self.engine.send(Cancel(output.request, output.choice))
        return [choice]

    async def _tokens(self, wish: Wish) -> list[int]:
        if not isinstance(wish.prompt, str):
            return wish.prompt
        plain = wish.template_arguments is None
        return await self.tokenizer.encode(wish.prompt, self.limits.context_length, special_tokens=plain)

    def _settle(self, wish: Wish, tokens: list[int]) -> tuple[SamplingParams, Plan]:
        admission.check_tokens(wish, tokens, self.limits)
        end = self.tokenizer.decode(tokens[-PROMPT_END_TOKENS:])
        plan = self.model.style.plan(end, wish.wanted, wish.template_arguments or {})
        endless = wish.sampling.ignore_eos and plan.format is None  # nothing can follow the end of a grammar
        end_of_text = set() if endless else self.model.end_of_text
        return admission.sampling_params(wish, len(tokens), self.limits, self.config.role, end_of_text), plan

    async def _grammar(self, format: Format) -> Grammar:
        if self.compiler is None:
            raise RequestError(self._no_grammars)
        return await self.compiler.compile(format)

    def _room(self, bootstrap: Bootstrap, index: int) -> Room | None:
        hands_over = self.config.role != "colocated" and self.limits.moves_bytes
        return admission.room(bootstrap, index, self.config.peer_bootstrap_port) if hands_over else None

    def _replica(self, routing: Routing) -> int | None:
        """On a prefill worker the room decides."""
        asked = routing.data_parallel_rank if routing.routed_dp_rank is None else routing.routed_dp_rank
        if asked is None or self.config.role == "prefill":
            return None
        if asked >= self.config.dp_size:
            raise RequestError(f"there is no data-parallel rank {asked} in a --dp-size of {self.config.dp_size}")
        return asked


@dataclass
class Worker:
    config: WorkerConfig
    engine: EngineClient
    bootstrap_port: int | None
    service: Service | None = None  # once the tokenizer has loaded

    def serving(self) -> Service:
        if self.config.node_rank:
            raise RequestError(
                f"this is node {self.config.node_rank} of its worker, and only node 0 takes requests", 421
            )
        if self.service is None:
            raise RequestError(f"the {self.config.role} worker is starting", 503)
        return self.service
