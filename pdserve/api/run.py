"""Runs a body's choices on the engine, and follows each to its end."""

import asyncio
from collections.abc import AsyncGenerator, Callable

from pdserve.api.choice import NO_TOKENS, Choice
from pdserve.api.engine import Inbox
from pdserve.api.holdings import NO_MEMORY, Holding
from pdserve.api.service import Service
from pdserve.errors import ABORTED, LOCAL, RequestError
from pdserve.protocol import Cancel
from pdserve.request import Cue, Failed, News, Output
from pdserve.sampling.params import SCORE, Token

# What Python holds for each, roughly.
PROMPT_TOKEN_BYTES = 40
CHOICE_BYTES = 2000
NEW_TOKEN_BYTES = 250
JSON_LOGPROB_BYTES = 80


class _WatchedInbox(Inbox):
    """Shows each item to a callback as it arrives, which may be long before it is read."""

    def __init__(self, arrived: Callable[[News], None]) -> None:
        super().__init__()
        self._arrived = arrived

    def put_nowait(self, item: News) -> None:
        self._arrived(item)
        super().put_nowait(item)


class Run:
    def __init__(self, service: Service, choices: list[Choice], *, hands_over: bool, json_share: float) -> None:
        """`json_share` is how much of its logprobs is held as JSON at once."""
        self._service, self._hands_over = service, hands_over
        self.inbox: Inbox = _WatchedInbox(self._count)
        self._holding: Holding | None = None
        self._out_of_memory = False
        self._logprob_bytes = SCORE.size + json_share * JSON_LOGPROB_BYTES
        prompt_tokens = sum(len(choice.prompt.request.prompt) for choice in choices if not choice.number)
        self._first_bytes = PROMPT_TOKEN_BYTES * prompt_tokens + CHOICE_BYTES * len(choices)
        self._first_bytes += sum(self._bytes_of(token) for choice in choices for token in choice.tokens)  # if resumed
        self._empty = [c for c in choices if c.finish is None and not c.leg.params.max_new_tokens]
        self.live: dict[int, dict[int, Choice]] = {}  # by the engine's request, and by number
        for choice in choices:
            if choice.finish is None and choice.leg.params.max_new_tokens:
                self.live.setdefault(choice.leg.id, {})[choice.number] = choice
        self.arriving = {choice.leg.id for choice in self.choices if choice.leg.move}  # their state is on its way
        self._unheard = set(self.live)

    @property
    def choices(self) -> list[Choice]:
        """Those that have not ended."""
        return [choice for siblings in self.live.values() for choice in siblings.values()]

    @property
    def is_decoding(self) -> bool:
        """All its state is on this worker. A resumed choice has tokens before that."""
        return not self._unheard and all(choice.tokens for choice in self.choices)

    async def progress(self, holding: Holding) -> AsyncGenerator[Choice | Cue, None]:
        """Yield a choice each time that it gains a token or ends."""
        service, live, finished = self._service, self.live, set[int]()
        firsts = [next(iter(siblings.values())) for siblings in live.values()]
        service.engine.require_health()
        service.prompts |= {choice.leg.id: choice.prompt for choice in firsts}
        try:
            with service.engine.submit([choice.leg for choice in firsts], finished, self.inbox, self._unheard):
                self._holding = holding
                self._hold(self._first_bytes)
                for choice in self._empty:
                    choice.finish = NO_TOKENS
                    yield choice
                while len(finished) < len(live):
                    if not self.inbox.empty():
                        await asyncio.sleep(0)  # a reader that catches up must not hold up the others
                    news = await self.inbox.get()
                    if self._out_of_memory:
                        raise RequestError(NO_MEMORY.message, NO_MEMORY.status)
                    if isinstance(news, Cue):
                        if news.kind == "moved":
                            self.arriving.remove(news.request)
                            self._unheard.discard(news.request)
                            for choice in live[news.request].values():
                                choice.replica = news.replica
                        yield news
                        continue
                    self._unheard.discard(news.request)
                    for choice in self._take(news, live[news.request]):
                        if not live[news.request]:
                            finished.add(news.request)
                        yield choice
        finally:
            for request in live:
                del service.prompts[request]

    def _count(self, news: News) -> None:
        if isinstance(news, Output):
            self._hold(self._bytes_of(news.token, news.receipt.scores if news.receipt else b""))

    def _bytes_of(self, token: Token, prompt_scores: bytes = b"") -> int:
        logprobs = (len(token.top_scores) + len(token.asked_scores) + len(prompt_scores)) // SCORE.size
        return NEW_TOKEN_BYTES + int(logprobs * self._logprob_bytes)

    def _hold(self, nbytes: int) -> None:
        """Stops the engine at once if there is no memory, since its client may not be reading."""
        if self._holding is not None and not self._holding.grow(nbytes) and not self._out_of_memory:
            self._out_of_memory = True
            self._service.engine.cancel(list(self.live))

    def _take(self, output: Output | Failed, siblings: dict[int, Choice]) -> list[Choice]:
        """The choices that it changes. Those that end leave `siblings`."""
        if isinstance(output, Failed):
            if siblings and output.failure not in (ABORTED, LOCAL):
                raise RequestError(output.failure.message, output.failure.status)
            ended = [siblings.pop(number) for number in list(siblings)]
            for choice in ended:
                choice.abort()
                choice.finish = NO_TOKENS if output.failure == LOCAL else choice.finish
            return ended
        if output.choice not in siblings:
            return []  # a token that was on its way when a stop string matched
        (choice := siblings[output.choice]).extend(output, handed_over=self._hands_over)
        if choice.finish is not None:
            del siblings[output.choice]
            if output.finish is None:
                self._service.engine.send(Cancel(output.request, output.choice))
        return [choice]
