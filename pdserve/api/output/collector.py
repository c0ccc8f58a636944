"""`OutputCollector`: runs a response's choices on the engine, and gives each of them its outputs until it ends.

It also counts the memory that the response holds, against a budget that all the responses of a worker share.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pdserve.api.engine_client import EngineClient, OutputQueue
from pdserve.api.input.processor import PromptState
from pdserve.api.output.choice import NO_TOKENS, Choice, prompts_of
from pdserve.errors import ABORTED, PREFILLED_LOCALLY, RequestError
from pdserve.ipc.messages import Cancel
from pdserve.ipc.request import EngineOutput, MigrationEvent, RequestFailed, TokenOutput
from pdserve.sampling.params import PACKED_LOGPROB, SampledToken

# What Python holds for each, roughly.
PROMPT_TOKEN_BYTES = 40
CHOICE_BYTES = 2000
NEW_TOKEN_BYTES = 250
JSON_LOGPROB_BYTES = 80

PRIVATE_BYTES = 4 << 20  # that a response may hold whatever the others do
MIN_SHARED_BYTES = 256 << 20
SHARE_OF_FREE_MEMORY = 0.05  # when the worker starts
OUT_OF_MEMORY = (
    "the worker's memory for large requests is in use. Try again later, read streams as they come, "
    "or send fewer prompts, choices or logprobs in each request"
)


class OutputCollector:
    """Submits one response's requests to the engine, and applies their outputs to its choices."""

    def __init__(
        self,
        engine: EngineClient,
        choices: list[Choice],
        running_prompts: dict[int, PromptState],
        *,
        hands_over: bool,
        json_share: float,
    ) -> None:
        """The prompts are listed in `running_prompts` while the engine has them.

        With `hands_over`, this is a prefill worker. `json_share` is how much of the logprobs is held as JSON at once.
        """
        self._engine = engine
        self._running_prompts = running_prompts
        self._hands_over = hands_over
        self.queue: OutputQueue = _ObservedQueue(self._count_memory)

        self.unfinished: dict[int, dict[int, Choice]] = {}  # by request id, and then by index in the prompt
        self._empty_choices: list[Choice] = []  # they generate nothing, so the engine never sees them
        for choice in choices:
            if choice.finish_reason is not None:
                continue
            if choice.engine_request.params.max_new_tokens:
                self.unfinished.setdefault(choice.engine_request.id, {})[choice.index_in_prompt] = choice
            else:
                self._empty_choices.append(choice)

        # Sets of request ids
        self._unstarted = set(self.unfinished)  # they have had no output yet
        self._finished: set[int] = set()  # they stay in `unfinished`, with no choice left
        requests = (choice.engine_request for choice in self.unfinished_choices)
        self.migrating_in = {request.id for request in requests if request.migration}  # their KV cache is on its way

        self._memory: ResponseMemory | None = None
        self._out_of_memory = False
        self._bytes_per_logprob = PACKED_LOGPROB.size + json_share * JSON_LOGPROB_BYTES
        num_prompt_tokens = sum(len(prompt.request.prompt) for prompt in prompts_of(choices))
        resumed_bytes = sum(self._token_bytes(token) for choice in choices for token in choice.tokens)
        self._initial_bytes = PROMPT_TOKEN_BYTES * num_prompt_tokens + CHOICE_BYTES * len(choices) + resumed_bytes

    @property
    def unfinished_choices(self) -> list[Choice]:
        return [choice for siblings in self.unfinished.values() for choice in siblings.values()]

    @property
    def is_decoding(self) -> bool:
        """Whether all the KV cache is on this worker. Tokens alone do not show it: a resumed choice has them before."""
        return not self._unstarted and all(choice.tokens for choice in self.unfinished_choices)

    async def run(self, memory: "ResponseMemory") -> AsyncGenerator[Choice | MigrationEvent, None]:
        """Yields a choice each time that it gains a token or ends, and each migration event, until all have ended.

        Closing the generator cancels what is left in the engine.
        """
        with self._submitted():
            self._memory = memory
            self._grow_memory(self._initial_bytes)
            for choice in self._empty_choices:
                choice.finish_reason = NO_TOKENS
                yield choice

            while len(self._finished) < len(self.unfinished):
                if not self.queue.empty():
                    await asyncio.sleep(0)  # a client that catches up must not hold up the others
                output = await self.queue.get()
                if self._out_of_memory:
                    raise RequestError(OUT_OF_MEMORY, 429)
                if isinstance(output, MigrationEvent):
                    self._on_migration_event(output)
                    yield output
                    continue

                self._unstarted.discard(output.request_id)
                siblings = self.unfinished[output.request_id]
                if isinstance(output, TokenOutput):
                    changed = self._on_token(output, siblings)
                else:
                    changed = self._on_failure(output, siblings)
                if not siblings:
                    self._finished.add(output.request_id)
                for choice in changed:
                    yield choice

    @contextmanager
    def _submitted(self) -> Iterator[None]:
        """The requests are in the engine, and can be aborted, for the length of the block."""
        self._engine.require_health()
        requests = []
        for request_id, siblings in self.unfinished.items():
            choice = next(iter(siblings.values()))  # they share their request and their prompt
            requests.append(choice.engine_request)
            self._running_prompts[request_id] = choice.prompt
        try:
            with self._engine.submit(requests, self.queue, finished=self._finished, unstarted=self._unstarted):
                yield
        finally:
            for request_id in self.unfinished:
                del self._running_prompts[request_id]

    def _on_token(self, output: TokenOutput, siblings: dict[int, Choice]) -> list[Choice]:
        """Gives a token to its choice, which it returns. A choice that ends leaves `siblings`."""
        choice = siblings.get(output.choice)
        if choice is None:
            return []  # the token was on its way when a stop string matched
        choice.append(output, handed_over=self._hands_over)
        if choice.finish_reason is not None:
            del siblings[output.choice]
            if output.finish_reason is None:  # it ended here, so the engine would go on with it
                self._engine.send(Cancel(output.request_id, output.choice))
        return [choice]

    def _on_failure(self, output: RequestFailed, siblings: dict[int, Choice]) -> list[Choice]:
        """Raises a request's failure. If that is no error for its client, it ends the choices and returns them."""
        failure = output.failure
        if siblings and failure not in (ABORTED, PREFILLED_LOCALLY):
            raise RequestError(failure.message, failure.status)
        ended = list(siblings.values())
        siblings.clear()
        for choice in ended:
            choice.abort()
            if failure == PREFILLED_LOCALLY:
                choice.finish_reason = NO_TOKENS
        return ended

    def _on_migration_event(self, event: MigrationEvent) -> None:
        if event.kind == "moved":
            self.migrating_in.remove(event.request_id)
            self._unstarted.discard(event.request_id)
            for choice in self.unfinished[event.request_id].values():
                choice.replica = event.replica

    def _count_memory(self, output: EngineOutput) -> None:
        if isinstance(output, TokenOutput):
            prompt_logprobs = output.prefill_stats.prompt_logprobs if output.prefill_stats else b""
            self._grow_memory(self._token_bytes(output.token, prompt_logprobs))

    def _token_bytes(self, token: SampledToken, prompt_logprobs: bytes = b"") -> int:
        packed_bytes = len(token.packed_top_logprobs) + len(token.packed_requested_logprobs) + len(prompt_logprobs)
        return NEW_TOKEN_BYTES + int(packed_bytes // PACKED_LOGPROB.size * self._bytes_per_logprob)

    def _grow_memory(self, num_bytes: int) -> None:
        """Cancels the requests at once if memory runs out, since the client may not be reading."""
        if self._memory is not None and not self._memory.grow(num_bytes) and not self._out_of_memory:
            self._out_of_memory = True
            self._engine.cancel(list(self.unfinished))


class _ObservedQueue(OutputQueue):
    """A queue that shows each item to a callback as it arrives, which may be long before it is read."""

    def __init__(self, on_arrival: Callable[[EngineOutput], None]) -> None:
        super().__init__()
        self._on_arrival = on_arrival

    def put_nowait(self, item: EngineOutput) -> None:
        self._on_arrival(item)
        super().put_nowait(item)


@dataclass(eq=False, slots=True)
class ResponseMemory:
    """The bytes that one response holds. Those beyond PRIVATE_BYTES come out of the shared budget."""

    budget: "ResponseMemoryBudget"
    num_bytes: int = 0

    def grow(self, num_bytes: int) -> bool:
        """Counts further bytes. Returns False if the response must end for lack of memory."""
        before = self.num_bytes
        self.num_bytes += num_bytes
        return self.num_bytes <= PRIVATE_BYTES or self.budget.take(self, self.num_bytes - max(before, PRIVATE_BYTES))


class ResponseMemoryBudget:
    """Bounds the memory that all running responses hold together. `input/cost.py` bounds each one by itself.

    It counts what they hold so far. Reserving the most that each might come to would turn ordinary requests away,
    since few run to their max_tokens.
    """

    def __init__(self, free_bytes: int) -> None:
        self._bytes_left = max(MIN_SHARED_BYTES, int(SHARE_OF_FREE_MEMORY * free_bytes))
        self._taken: dict[ResponseMemory, int] = {}  # in the order in which they first took any

    @contextmanager
    def open(self) -> Iterator[ResponseMemory]:
        """The account of one response. What it took is free again after the block."""
        memory = ResponseMemory(self)
        try:
            yield memory
        finally:
            self._bytes_left += self._taken.pop(memory, 0)

    def take(self, memory: ResponseMemory, num_bytes: int) -> bool:
        """Charges shared bytes to a response, and returns whether it may go on.

        The oldest may always grow, so that one large response gets through however many are sent at once. It is not
        counted against the others, or it alone could end them all.
        """
        self._taken[memory] = self._taken.get(memory, 0) + num_bytes
        self._bytes_left -= num_bytes
        oldest, oldest_bytes = next(iter(self._taken.items()))
        return memory is oldest or self._bytes_left + oldest_bytes >= 0
