"""Runs a body's choices on the engine, and follows each to its end."""

import asyncio
from collections.abc import AsyncGenerator, Callable

from pdserve.api.engine_client import OutputQueue
from pdserve.api.input.processor import InputProcessor
from pdserve.api.output.choice import NO_TOKENS, Choice
from pdserve.api.output.memory_budget import NO_MEMORY, ResponseMemory
from pdserve.errors import ABORTED, PREFILLED_LOCALLY, RequestError
from pdserve.ipc.messages import Cancel
from pdserve.ipc.request import EngineOutput, MigrationEvent, RequestFailed, TokenOutput
from pdserve.sampling.params import PACKED_LOGPROB, SampledToken

# What Python holds for each, roughly.
PROMPT_TOKEN_BYTES = 40
CHOICE_BYTES = 2000
NEW_TOKEN_BYTES = 250
JSON_LOGPROB_BYTES = 80


class _WatchedInbox(OutputQueue):
    """Shows each item to a callback as it arrives, which may be long before it is read."""

    def __init__(self, arrived: Callable[[EngineOutput], None]) -> None:
        super().__init__()
        self._arrived = arrived

    def put_nowait(self, item: EngineOutput) -> None:
        self._arrived(item)
        super().put_nowait(item)


class OutputCollector:
    def __init__(self, service: InputProcessor, choices: list[Choice], *, hands_over: bool, json_share: float) -> None:
        """`json_share` is how much of its logprobs is held as JSON at once."""
        self._service, self._hands_over = service, hands_over
        self.queue: OutputQueue = _WatchedInbox(self._count)
        self._holding: ResponseMemory | None = None
        self._out_of_memory = False
        self._logprob_bytes = PACKED_LOGPROB.size + json_share * JSON_LOGPROB_BYTES
        prompt_tokens = sum(len(choice.prompt.request.prompt) for choice in choices if not choice.index_in_prompt)
        self._first_bytes = PROMPT_TOKEN_BYTES * prompt_tokens + CHOICE_BYTES * len(choices)
        self._first_bytes += sum(self._bytes_of(token) for choice in choices for token in choice.tokens)  # if resumed
        self._empty = [c for c in choices if c.finish_reason is None and not c.engine_request.params.max_new_tokens]
        self.live: dict[int, dict[int, Choice]] = {}  # by the engine's request, and by number
        for choice in choices:
            if choice.finish_reason is None and choice.engine_request.params.max_new_tokens:
                self.live.setdefault(choice.engine_request.id, {})[choice.index_in_prompt] = choice
        self.arriving = {
            choice.engine_request.id for choice in self.choices if choice.engine_request.migration
        }  # their state is on its way
        self._unheard = set(self.live)

    @property
    def choices(self) -> list[Choice]:
        """Those that have not ended."""
        return [choice for siblings in self.live.values() for choice in siblings.values()]

    @property
    def is_decoding(self) -> bool:
        """All its state is on this worker. A resumed choice has tokens before that."""
        return not self._unheard and all(choice.tokens for choice in self.choices)

    async def outputs(self, holding: ResponseMemory) -> AsyncGenerator[Choice | MigrationEvent, None]:
        """Yield a choice each time that it gains a token or ends."""
        service, live, finished = self._service, self.live, set[int]()
        firsts = [next(iter(siblings.values())) for siblings in live.values()]
        service.engine.require_health()
        service.prompts |= {choice.engine_request.id: choice.prompt for choice in firsts}
        try:
            with service.engine.submit(
                [choice.engine_request for choice in firsts], finished, self.queue, self._unheard
            ):
                self._holding = holding
                self._hold(self._first_bytes)
                for choice in self._empty:
                    choice.finish_reason = NO_TOKENS
                    yield choice
                while len(finished) < len(live):
                    if not self.queue.empty():
                        await asyncio.sleep(0)  # a reader that catches up must not hold up the others
                    news = await self.queue.get()
                    if self._out_of_memory:
                        raise RequestError(NO_MEMORY.message, NO_MEMORY.status)
                    if isinstance(news, MigrationEvent):
                        if news.kind == "moved":
                            self.arriving.remove(news.request_id)
                            self._unheard.discard(news.request_id)
                            for choice in live[news.request_id].values():
                                choice.replica = news.replica
                        yield news
                        continue
                    self._unheard.discard(news.request_id)
                    for choice in self._take(news, live[news.request_id]):
                        if not live[news.request_id]:
                            finished.add(news.request_id)
                        yield choice
        finally:
            for request in live:
                del service.prompts[request]

    def _count(self, news: EngineOutput) -> None:
        if isinstance(news, TokenOutput):
            self._hold(self._bytes_of(news.token, news.prefill_stats.scores if news.prefill_stats else b""))

    def _bytes_of(self, token: SampledToken, prompt_scores: bytes = b"") -> int:
        logprobs = (
            len(token.packed_top_logprobs) + len(token.packed_requested_logprobs) + len(prompt_scores)
        ) // PACKED_LOGPROB.size
        return NEW_TOKEN_BYTES + int(logprobs * self._logprob_bytes)

    def _hold(self, nbytes: int) -> None:
        """Stops the engine at once if there is no memory, since its client may not be reading."""
        if self._holding is not None and not self._holding.grow(nbytes) and not self._out_of_memory:
            self._out_of_memory = True
            self._service.engine.cancel(list(self.live))

    def _take(self, output: TokenOutput | RequestFailed, siblings: dict[int, Choice]) -> list[Choice]:
        """The choices that it changes. Those that end leave `siblings`."""
        if isinstance(output, RequestFailed):
            if siblings and output.failure not in (ABORTED, PREFILLED_LOCALLY):
                raise RequestError(output.failure.message, output.failure.status)
            ended = [siblings.pop(number) for number in list(siblings)]
            for choice in ended:
                choice.abort()
                choice.finish_reason = NO_TOKENS if output.failure == PREFILLED_LOCALLY else choice.finish_reason
            return ended
        if output.choice not in siblings:
            return []  # a token that was on its way when a stop string matched
        (choice := siblings[output.choice]).extend(output, handed_over=self._hands_over)
        if choice.finish_reason is not None:
            del siblings[output.choice]
            if output.finish_reason is None:
                self._service.engine.send(Cancel(output.request_id, output.choice))
        return [choice]
