"""Runs a body's choices on the engine, and follows each to its end."""

import asyncio
from collections.abc import AsyncGenerator

from pdserve.api.choice import NO_TOKENS, Choice
from pdserve.api.engine import Inbox
from pdserve.api.service import Service
from pdserve.errors import ABORTED, LOCAL, RequestError
from pdserve.protocol import Cancel
from pdserve.request import Cue, Failed, Output


class Run:
    def __init__(self, service: Service, choices: list[Choice], *, hands_over: bool) -> None:
        self._service, self._hands_over = service, hands_over
        self.inbox: Inbox = asyncio.Queue()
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

    async def progress(self) -> AsyncGenerator[Choice | Cue, None]:
        """Yield a choice each time that it gains a token or ends."""
        service, live, finished = self._service, self.live, set[int]()
        firsts = [next(iter(siblings.values())) for siblings in live.values()]
        service.engine.require_health()
        service.prompts |= {choice.leg.id: choice.prompt for choice in firsts}
        try:
            with service.engine.submit([choice.leg for choice in firsts], finished, self.inbox):
                for choice in self._empty:
                    choice.finish = NO_TOKENS
                    yield choice
                while len(finished) < len(live):
                    if not self.inbox.empty():
                        await asyncio.sleep(0)  # a reader that catches up must not hold up the others
                    if isinstance(news := await self.inbox.get(), Cue):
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
