"""`InputProcessor`: tokenizes and validates a request's prompts, and builds an `EngineRequest` for each."""

import asyncio
import hashlib
import random
import secrets
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from pdserve.api.engine_client import EngineClient
from pdserve.api.input import sampling
from pdserve.api.input.bodies import BootstrapFields, CommonFields
from pdserve.api.input.cost import RequestCost
from pdserve.api.input.generate_input import GenerateInput
from pdserve.api.input.headers import RouterHeaders
from pdserve.api.input.parsing import per_prompt
from pdserve.api.input.served_model import ServedModel
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.config import Address, Role, WorkerConfig
from pdserve.errors import RequestError
from pdserve.grammars.frontend.formats import GrammarSpec
from pdserve.grammars.interface import CompiledGrammar
from pdserve.grammars.sandbox.compiler import GrammarCompiler
from pdserve.ipc.request import FAKE_BOOTSTRAP_HOST, EngineRequest, PrefillStats, Room
from pdserve.parsers.output_format import OutputPlan
from pdserve.parsers.prompt_end import PromptEnd
from pdserve.sampling.params import PACKED_LOGPROB, SampledToken

PROMPT_END_TOKENS = 1024  # of a plain prompt, which show whether reasoning has begun
CACHE_SALT_BYTES = 16

Item = TypeVar("Item")


@dataclass(eq=False, kw_only=True)
class PromptState:
    """One admitted prompt: its request to the engine, and what its `n` choices share."""

    index: int  # among the body's prompts
    rid: str  # its id in responses, and for /abort_request
    http_request_id: str  # as logs and traces have it. The engine's id for it is `request.id`.
    input: GenerateInput
    request: EngineRequest
    text_rules: sampling.TextRules
    output_plan: OutputPlan  # how its output is parsed into reasoning and tool calls
    arrival_time: float = field(default_factory=time.time)  # by the wall clock, which another worker can go on with

    # These come with the first token, or from the resume log.
    first_token_time: float | None = None
    prefill_stats: PrefillStats = field(default_factory=PrefillStats)
    replica: int = 0
    is_resumed: bool = False  # it had its first token on another worker

    def prompt_logprobs(self) -> Iterator[SampledToken]:
        """The prompt's tokens whose logprobs were asked for. The first is listed without one, as in SGLang."""
        request = self.request
        start = self.input.prompt_logprobs_start
        if start is None or start == len(request.prompt):
            return
        yield SampledToken(request.prompt[start])
        packed = self.prefill_stats.prompt_logprobs
        row_bytes = request.params.logprobs_per_token * PACKED_LOGPROB.size
        for offset in range(0, len(packed), row_bytes):
            yield SampledToken.unpack(packed[offset : offset + row_bytes], request.params)

    def timings(self) -> dict[str, float | str | None]:
        """The `timings` field of a response."""
        stats = self.prefill_stats
        decode_seconds = 0.0 if self.first_token_time is None else max(0.0, time.time() - self.first_token_time)
        return {
            "queue_ms": round(stats.queue * 1000, 2),
            "prefill_ms": round(stats.prefill * 1000, 2),
            "transfer_ms": round(stats.transfer * 1000, 2),
            "decode_ms": round(decode_seconds * 1000, 2),
            "transfer_bytes": stats.transfer_bytes,
            "transfer_backend": stats.transfer_backend,
        }


class InputProcessor:
    """Turns `GenerateInput`s into requests that the engine can trust. It exists once the model has loaded."""

    def __init__(self, config: WorkerConfig, engine: EngineClient, tokenizer: Tokenizer, model: ServedModel) -> None:
        self.config = config
        self.engine = engine
        self.tokenizer = tokenizer
        self.model = model
        self._random = random.Random(config.random_seed)
        self._grammar_compiler: GrammarCompiler | None = None
        try:
            self._grammar_compiler = self._start_grammar_compiler()
        except RequestError as error:
            self._why_no_grammars = error.failure.message  # for each request that asks for one

    def close(self) -> None:
        if self._grammar_compiler is not None:
            self._grammar_compiler.close()

    async def process(
        self, inputs: list[GenerateInput], common: CommonFields, bootstrap: BootstrapFields, headers: RouterHeaders
    ) -> list[PromptState]:
        """Builds the engine's request for each of a body's prompts. None is submitted, so all are checked first."""
        if not inputs:
            raise RequestError("the prompt is empty")
        role = headers.role_in_request
        engine_info = self.engine.info
        cost = RequestCost(inputs)
        rids: list[str | None] = per_prompt("rid", common.rid, len(inputs))
        extra_keys: list[str | None] = per_prompt("extra_key", common.extra_key, len(inputs))
        cache_salts: list[str | None] = per_prompt("cache_salt", common.cache_salt, len(inputs))
        replica = self._requested_replica(common, headers.worker_role)
        stop_patterns = sampling.compile_stop_patterns(sampling.stop_regex_sources(inputs))

        prompts = []
        for index, input in enumerate(inputs):
            if index:
                await asyncio.sleep(0)  # a large batch must not hold up streams and health checks
            room = self.handover_room(bootstrap, index, role)
            tokens = await self.tokenize(input, engine_info.context_length)
            sampling.check_token_ids(input, tokens, engine_info.vocab_size)
            output_plan = self._plan_output(input, tokens, common)

            # Nothing can follow a grammar's end.
            ignores_eos = input.sampling.ignore_eos and output_plan.grammar_spec is None
            eos_token_ids = set() if ignores_eos else self.model.eos_token_ids
            params = sampling.make_sampling_params(input, len(tokens), engine_info, role, eos_token_ids)
            params = cost.charge(input, len(tokens), params)
            grammar = None
            if output_plan.grammar_spec is not None:
                grammar = await self._compile_grammar(output_plan.grammar_spec)
                params = msgspec.structs.replace(params, grammar_key=grammar.key)

            request = EngineRequest(
                id=next(self.engine.request_ids),
                prompt=tokens,
                params=params,
                grammar=grammar,
                seed=self._seed(input, index, headers.seed),
                cache_salt=self._cache_salt(extra_keys[index], cache_salts[index]),
                priority=common.priority or 0,
                replica=replica,
                room=room,
                is_sender=role == "prefill" and room is not None,
                fake_transfer=role == "decode" and room is None,
                local_prefill_threshold=headers.local_prefill_threshold if role == "decode" else 0,
                num_transient_tokens=self._num_transient_tokens(input, tokens),
            )
            prompt = PromptState(
                index=index,
                rid=rids[index] or uuid.uuid4().hex,
                http_request_id=headers.request_id,
                input=input,
                request=request,
                text_rules=sampling.make_text_rules(input, output_plan, stop_patterns),
                output_plan=output_plan,
            )
            prompts.append(prompt)
        return prompts

    def handover_room(self, bootstrap: BootstrapFields, index: int, role: Role) -> Room | None:
        """The room in which the prompt at `index` meets its other leg. None if no KV cache is handed over."""
        if role == "colocated" or not self.engine.info.transfers_kv:
            return None
        return self.bootstrap_room(bootstrap, index)

    def bootstrap_room(self, bootstrap: BootstrapFields, index: int) -> Room | None:
        """The room that the body's bootstrap fields name for the prompt at `index`. None for the fake host."""
        host = _item_at(bootstrap.bootstrap_host, index)
        number = _item_at(bootstrap.bootstrap_room, index)
        if host == FAKE_BOOTSTRAP_HOST:
            return None
        if host is None or number is None:
            missing = "bootstrap_room" if number is None else "bootstrap_host"
            raise RequestError(
                f"{missing} is missing: this worker does half of a request. "
                "Send it to the load balancer, or run `pdserve serve`."
            )
        port = _item_at(bootstrap.bootstrap_port, index) or self.config.peer_bootstrap_port
        if not isinstance(bootstrap.bootstrap_room, list):
            number = (number + index) % 2**63  # one number for a batch stands for consecutive rooms
        return Room(Address(host.strip("[]"), port), number)

    async def tokenize(self, input: GenerateInput, max_tokens: int) -> list[int]:
        """A prompt's tokens. A text that surely has more than `max_tokens` is refused early."""
        if not isinstance(input.prompt, str):
            return input.prompt
        return await self.tokenizer.encode(input.prompt, max_tokens, special_tokens=input.add_special_tokens)

    def _num_transient_tokens(self, input: GenerateInput, tokens: list[int]) -> int:
        """The tokens at the end of a chat's prompt, such as `<think>`, that its next turn may not repeat."""
        if input.chat_prompt_end is None:
            return 0
        text = self.model.output_format.transient_end(input.chat_prompt_end.text)
        counts = range(1, min(len(tokens), len(text.encode()) + 1))
        return next((count for count in counts if text.rstrip() in self.tokenizer.decode(tokens[-count:])), 0)

    def _plan_output(self, input: GenerateInput, tokens: list[int], common: CommonFields) -> OutputPlan:
        """Chooses the output's parser and grammar. They depend on whether the prompt ends inside reasoning."""
        output_format = self.model.output_format
        prompt_end = input.chat_prompt_end
        if prompt_end is None:
            text = self.tokenizer.decode(tokens[-PROMPT_END_TOKENS:]) if output_format.reasoning_format else ""
            prompt_end = PromptEnd(text, is_chat=False, thinking=common.require_reasoning)
        return output_format.plan(prompt_end, input.output_options)

    def _start_grammar_compiler(self) -> GrammarCompiler:
        config = self.config
        if config.grammar_backend == "none":
            raise RequestError("structured output is off: this worker was started with --grammar-backend none")
        vocabulary = self.tokenizer.vocabulary(self.engine.info.vocab_size, self.model.eos_token_ids)
        self.engine.set_vocabulary(vocabulary)
        any_whitespace = not config.constrained_json_disable_any_whitespace
        return GrammarCompiler(config.grammar_backend, vocabulary, any_whitespace=any_whitespace)

    async def _compile_grammar(self, spec: GrammarSpec) -> CompiledGrammar:
        if self._grammar_compiler is None:
            raise RequestError(self._why_no_grammars)
        return await self._grammar_compiler.compile(spec)

    def _seed(self, input: GenerateInput, index: int, balancer_seed: int | None) -> int:
        """The client's seed, or else the balancer's, which is the same for each retry, or else a random one."""
        random_seed = self._random.getrandbits(63)  # every prompt takes one, whether it uses it or not
        if input.seed is not None:
            return input.seed % 2**63
        if balancer_seed is not None:
            return (balancer_seed + index) % 2**63
        return random_seed

    def _cache_salt(self, extra_key: str | None, cache_salt: str | None) -> bytes:
        """Requests share cached prefixes only if this is equal. So a random one turns the prefix cache off."""
        if self.config.disable_radix_cache:
            return secrets.token_bytes(CACHE_SALT_BYTES)
        if not (extra_key or cache_salt):
            return b""
        return hashlib.blake2b(msgspec.json.encode([extra_key, cache_salt]), digest_size=CACHE_SALT_BYTES).digest()

    def _requested_replica(self, common: CommonFields, role: Role) -> int | None:
        """The data-parallel rank that the body asks for. On a prefill worker the room decides instead."""
        rank = common.data_parallel_rank if common.routed_dp_rank is None else common.routed_dp_rank
        if rank is None or role == "prefill":
            return None
        if rank >= self.config.dp_size:
            raise RequestError(f"there is no data-parallel rank {rank} in a --dp-size of {self.config.dp_size}")
        return rank


def _item_at(value: Item | list[Item | None] | None, index: int) -> Item | None:
    """A prompt's entry of a field that is either one value for all prompts or a list."""
    if isinstance(value, list):
        return value[index] if index < len(value) else None
    return value
