"""Checks a body's prompts, and makes requests for the engine of them."""

import asyncio
import random
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import msgspec

from pdserve.api.engine_client import EngineClient
from pdserve.api.failover.migration_limiter import MigrationLimiter
from pdserve.api.input import limits, validation
from pdserve.api.input.bodies import BootstrapFields, CommonFields
from pdserve.api.input.cost import RequestCost
from pdserve.api.input.headers import RouterHeaders
from pdserve.api.input.parsing import per_prompt
from pdserve.api.input.served_model import ServedModel
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.api.input.validation import GenerateInput
from pdserve.api.output.choice import Choice, PromptState
from pdserve.config import Role, WorkerConfig
from pdserve.errors import Failure, RequestError
from pdserve.grammars.frontend.formats import GrammarSpec
from pdserve.grammars.interface import CompiledGrammar
from pdserve.grammars.sandbox.compiler import GrammarCompiler
from pdserve.ipc.messages import Cancel, EngineReady, Reject
from pdserve.ipc.request import EngineRequest, Room
from pdserve.parsers.output_format import OutputPlan
from pdserve.parsers.prompt_end import PromptEnd
from pdserve.sampling.params import SamplingParams

if TYPE_CHECKING:
    from pdserve.api.routes.base import RouteHandler

PROMPT_END_TOKENS = 1024  # of a plain prompt, which show whether reasoning has begun


class InputProcessor:
    def __init__(self, config: WorkerConfig, engine: EngineClient, tokenizer: Tokenizer, model: ServedModel) -> None:
        self.config, self.engine, self.tokenizer, self.model = config, engine, tokenizer, model
        self.compiler: GrammarCompiler | None = None
        try:
            if config.grammar_backend == "none":
                raise RequestError("structured output is off: this worker was started with --grammar-backend none")
            engine.set_vocabulary(vocabulary := tokenizer.vocabulary(self.limits.vocab_size, model.eos_token_ids))
            loose = not config.constrained_json_disable_any_whitespace
            self.compiler = GrammarCompiler(config.grammar_backend, vocabulary, any_whitespace=loose)
        except RequestError as error:
            self._no_grammars = error.failure.message
        self._seeds = random.Random(config.random_seed)
        self.prompts: dict[int, PromptState] = {}  # of the requests in the engine
        self.answers = 0  # that are being sent
        self.movers = MigrationLimiter()
        self.expected: dict[str, tuple[RouteHandler, list[Choice]]] = {}  # copied here and about to move, by name

    @property
    def limits(self) -> EngineReady:
        if self.engine.ready is None:
            raise RequestError(f"the {self.engine.role} worker is {self.engine.status}", 503)
        return self.engine.ready

    async def admit(
        self, wishes: list[GenerateInput], routing: CommonFields, bootstrap: BootstrapFields, caller: RouterHeaders
    ) -> list[Choice]:
        """Check every prompt before any is submitted."""
        if not wishes:
            raise RequestError("the prompt is empty")
        cost = RequestCost(wishes, self.limits, caller.role)
        fields: dict[str, Any] = {"rid": routing.rid, "extra_key": routing.extra_key, "cache_salt": routing.cache_salt}
        names = zip(*(per_prompt(name, value, len(wishes)) for name, value in fields.items()), strict=True)
        role, replica = caller.role, self._replica(routing, caller.worker_role)
        patterns = validation.stop_patterns(wishes)
        choices: list[Choice] = []
        for index, (wish, (rid, *keys)) in enumerate(zip(wishes, names, strict=True)):
            if index:
                await asyncio.sleep(0)  # a large batch must not hold up streams and health checks
            room = self._room(bootstrap, index, role)
            tokens = await self._tokens(wish)
            params, plan = self._settle(wish, tokens, role, routing)
            params = cost.charge(wish, len(tokens), params)
            grammar = None if plan.grammar_spec is None else await self._grammar(plan.grammar_spec)
            request = EngineRequest(
                id=next(self.engine.request_ids),
                prompt=tokens,
                params=params if grammar is None else msgspec.structs.replace(params, grammar_key=grammar.key),
                seed=validation.seed(wish, index, caller.seed, self._seeds.getrandbits(63)),
                room=room,
                fake_transfer=role == "decode" and room is None,
                cache_salt=validation.salt(*keys, private=self.config.disable_radix_cache),
                replica=replica,
                grammar=grammar,
                priority=routing.priority or 0,
                local_prefill_threshold=caller.local_prefill_threshold if role == "decode" else 0,
                is_sender=role == "prefill" and room is not None,
            )
            rules = validation.text_rules(wish, plan, patterns)
            prompt = PromptState(index, rid or uuid.uuid4().hex, wish, request, rules, plan, caller.request_id)
            choices += [Choice(len(choices) + at, at, prompt, self.tokenizer) for at in range(params.num_choices)]
        return choices

    def require_room(self, caller: RouterHeaders) -> None:
        """An answer that has begun elsewhere is never turned away for a queue."""
        self.engine.require_health()
        most = self.config.max_queued_requests * self.config.dp_size
        if self.engine.num_queued >= most and not caller.past.prompts:
            raise RequestError(f"the {self.engine.role} worker is overloaded: {most} requests are waiting", 429)

    def reject(self, bootstrap: BootstrapFields, prompts: int, caller: RouterHeaders, failure: Failure) -> None:
        """Let the other leg of a refused body fail now, with the same cause."""
        if self.engine.ready is None:
            return
        if (crossing := caller.past.crossing) is not None:
            if self.limits.can_migrate and (room := validation.room(bootstrap, 0, self.config.peer_bootstrap_port)):
                for number in islice(crossing.rooms.values(), 1):  # one failure ends them all
                    self.engine.send(Reject(Room(room.server, number), failure))
            return
        for index in range(min(max(1, prompts), limits.MAX_SEQUENCES)):
            if (room := self._room(bootstrap, index, caller.role)) is not None:
                self.engine.send(Reject(room, failure, is_sender=caller.role == "prefill"))

    def hands_on(self, caller: RouterHeaders) -> bool:
        """Whether this worker would be rid of a request, since it drains or has switched."""
        if self.engine.drain.is_set():
            return True
        return caller.worker_role != "prefill" if self.engine.role == "prefill" else caller.role == "prefill"

    def abort(self, rid: str | None) -> None:
        """Those with this id, or all."""
        for request, prompt in self.prompts.items():
            if rid in (None, prompt.rid):
                self.engine.send(Cancel(request, aborted=True))

    @contextmanager
    def answering(self) -> Iterator[None]:
        self.answers += 1
        try:
            yield
        finally:
            self.answers -= 1

    async def _tokens(self, wish: GenerateInput) -> list[int]:
        if not isinstance(wish.prompt, str):
            return wish.prompt
        limit = self.limits.context_length
        return await self.tokenizer.encode(wish.prompt, limit, special_tokens=wish.add_special_tokens)

    def _settle(
        self, wish: GenerateInput, tokens: list[int], role: Role, routing: CommonFields
    ) -> tuple[SamplingParams, OutputPlan]:
        validation.check_tokens(wish, tokens, self.limits)
        prompt_end = wish.chat_prompt_end
        if prompt_end is None:
            text = self.tokenizer.decode(tokens[-PROMPT_END_TOKENS:]) if self.model.style.reasoning_format else ""
            prompt_end = PromptEnd(text, is_chat=False, thinking=routing.require_reasoning)
        plan = self.model.style.plan(prompt_end, wish.tool_options)
        endless = wish.sampling.ignore_eos and plan.grammar_spec is None  # nothing can follow the end of a grammar
        end_of_text = set() if endless else self.model.eos_token_ids
        return validation.sampling_params(wish, len(tokens), self.limits, role, end_of_text), plan

    async def _grammar(self, format: GrammarSpec) -> CompiledGrammar:
        if self.compiler is None:
            raise RequestError(self._no_grammars)
        return await self.compiler.compile(format)

    def _room(self, bootstrap: BootstrapFields, index: int, role: Role) -> Room | None:
        hands_over = role != "colocated" and self.limits.moves_bytes
        return validation.room(bootstrap, index, self.config.peer_bootstrap_port) if hands_over else None

    def _replica(self, routing: CommonFields, role: Role) -> int | None:
        """On a prefill worker the room decides."""
        asked = routing.data_parallel_rank if routing.routed_dp_rank is None else routing.routed_dp_rank
        if asked is None or role == "prefill":
            return None
        if asked >= self.config.dp_size:
            raise RequestError(f"there is no data-parallel rank {asked} in a --dp-size of {self.config.dp_size}")
        return asked


@dataclass
class ServerState:
    config: WorkerConfig
    engine: EngineClient
    bootstrap_port: int | None
    service: InputProcessor | None = None  # once the tokenizer has loaded

    def serving(self) -> InputProcessor:
        if self.config.node_rank:
            raise RequestError(
                f"this is node {self.config.node_rank} of its worker, and only node 0 takes requests", 421
            )
        if self.service is None:
            raise RequestError(f"the {self.config.role} worker is starting", 503)
        return self.service
