"""Migrates a running request, with its KV cache, to another worker that our balancer picks.

A migration has two phases. The pre-copy sends the request's full pages into the other worker's prefix cache, while the
request goes on decoding. For the cutover it is paused, and the rest follows. For each phase, this worker puts a
`MigrationTicket` in the response's stream, and the balancer takes that to the other worker.

The request stays whole here until the balancer hangs up, so after any failure it just goes on.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from pdserve.api.engine_client import EngineClient, OutputQueue
from pdserve.api.failover.resume_log import MigrationTicket
from pdserve.api.input.headers import RouterHeaders
from pdserve.api.output.choice import Choice
from pdserve.api.output.collector import OutputCollector
from pdserve.config import Address
from pdserve.errors import RequestError
from pdserve.ipc.messages import Pause
from pdserve.ipc.request import (
    MIGRATION_CLAIM_SECONDS,
    EngineRequest,
    MigrationEvent,
    MigrationSpec,
    RequestFailed,
    Room,
)

FIRST_RETRY_SECONDS = 0.25
MAX_RETRY_SECONDS = 4.0
THIS_WORKER = Address("", 0)  # a sender needs only the number of a room
MIGRATION_PRIORITY = 2**31  # above any that a client can give

MAX_WAVE_REQUESTS = 2
MAX_WAVE_TOKENS = 4096  # a lone request may have more
STRAGGLER_SECONDS = 1.0  # that a request which has been pre-copied waits for the rest of its wave


def should_migrate(engine: EngineClient, headers: RouterHeaders) -> bool:
    """Whether this worker wants to be rid of a request: it drains, or it has switched away from the request's role."""
    if engine.drain.is_set():
        return True
    if engine.role == "prefill":
        return headers.worker_role != "prefill"
    return headers.role_in_request == "prefill"


async def receive_precopy(engine: EngineClient, choices: list[Choice]) -> None:
    """Receives a pre-copy into the prefix cache. It takes one choice at a time, so that their prompt crosses once."""
    for choice in choices:
        engine.require_health()
        prompt = choice.prompt
        with engine.submit([replace(choice.engine_request, replica=prompt.request.replica)]) as queue:
            replica = await _wait_for_events(queue, 1)
        prompt.request = replace(prompt.request, replica=replica)  # the other choices and the cutover follow it there


class _PendingPhase(NamedTuple):
    """A phase that begins when the response reads `marker` from its queue of outputs."""

    marker: MigrationEvent
    begin: Callable[[], MigrationTicket]


class OutgoingMigration:
    """A task that tries to migrate one response's choices away, again and again until it is cancelled."""

    def __init__(
        self, engine: EngineClient, limiter: "MigrationLimiter", collector: OutputCollector, headers: RouterHeaders
    ) -> None:
        self._engine = engine
        self._limiter = limiter
        self._collector = collector
        self._headers = headers
        self._pending: _PendingPhase | None = None
        self.task = asyncio.create_task(self._keep_trying())

    def begin_phase_at(self, event: MigrationEvent) -> MigrationTicket | None:
        """Begins the phase that waits for this event, if one does, and returns its ticket.

        The response calls it between two outputs, and sends the ticket after the resume log of all tokens so far. So
        the KV cache that is sent is that of exactly the logged tokens.
        """
        pending = self._pending
        if pending is None or pending.marker is not event:
            return None
        self._pending = None
        return pending.begin()

    async def _keep_trying(self) -> None:
        delay = FIRST_RETRY_SECONDS
        while True:
            has_real_cache = not any(each.engine_request.fake_transfer for each in self._collector.unfinished_choices)
            if self._collector.is_decoding and has_real_cache and should_migrate(self._engine, self._headers):
                with suppress(RequestError, TimeoutError):
                    await self._migrate()
                delay = min(2 * delay, MAX_RETRY_SECONDS)
            await asyncio.sleep(delay)

    async def _migrate(self) -> None:
        """One try: the pre-copy, the pause and the cutover. It returns only if the request is to go on here."""
        engine = self._engine
        migration_id = secrets.token_hex(16)
        choices = self._collector.unfinished_choices
        num_tokens = sum(choice.engine_request.num_prefill_tokens + len(choice.tokens) for choice in choices)
        with ExitStack() as paused:
            async with self._limiter.join_wave(num_tokens) as wait_for_wave:
                if not should_migrate(engine, self._headers):  # the worker has switched back meanwhile
                    return
                await self._send_phase(migration_id, is_cutover=False)
                await wait_for_wave()
                if not should_migrate(engine, self._headers):
                    return
                pause = Pause(next(engine.request_ids), list(self._collector.unfinished))
                pause_queue = paused.enter_context(engine.submit([pause]))
                await _wait_for_events(pause_queue, self._engine.num_replicas)
                await self._send_phase(migration_id, is_cutover=True)
            await asyncio.sleep(MIGRATION_CLAIM_SECONDS)  # the balancer hangs up, which cancels this task

    async def _send_phase(self, migration_id: str, *, is_cutover: bool) -> None:
        """Hands each unfinished choice's KV cache over, and returns once all of it has arrived."""
        queue: OutputQueue = asyncio.Queue()
        requests: dict[int, EngineRequest] = {}  # by choice
        has_begun = asyncio.Event()
        with ExitStack() as submitted:

            def begin() -> MigrationTicket:
                for choice in self._collector.unfinished_choices:
                    requests[choice.index] = self._sending_request(choice, is_cutover)
                submitted.enter_context(self._engine.submit(list(requests.values()), queue))
                has_begun.set()
                rooms = {index: request.room.number for index, request in requests.items() if request.room}
                return MigrationTicket(migration_id, is_cutover, rooms)

            # The marker queues up behind the tokens that the response has yet to read.
            self._pending = _PendingPhase(MigrationEvent(-1, "running"), begin)
            self._collector.queue.put_nowait(self._pending.marker)
            try:
                await asyncio.wait_for(has_begun.wait(), MIGRATION_CLAIM_SECONDS)  # the client may have stopped reading
            finally:
                self._pending = None
            await _wait_for_events(queue, len(requests))

    def _sending_request(self, choice: Choice, is_cutover: bool) -> EngineRequest:
        """The engine request that sends one choice's KV cache, in a new room that maps to the choice's replica."""
        source = choice.engine_request
        return replace(
            source,
            id=next(self._engine.request_ids),
            params=replace(source.params, num_choices=1, prompt_logprobs_from=None),
            room=Room(THIS_WORKER, secrets.randbits(48) * self._engine.num_replicas + choice.replica),
            grammar=None,
            priority=MIGRATION_PRIORITY,
            first_choice=choice.index_in_prompt,
            resumed_tokens=[token.id for token in choice.tokens],
            migration=MigrationSpec(is_cutover, source.id),
            is_sender=True,
        )


async def _wait_for_events(queue: OutputQueue, count: int) -> int:
    """Waits until so many hand-overs or pauses are done, and returns the replica of the last. Raises any failure."""
    replica = 0
    while count:
        output = await queue.get()
        if isinstance(output, RequestFailed):
            raise RequestError(output.failure.message, output.failure.status)
        if isinstance(output, MigrationEvent) and output.kind in ("moved", "paused"):
            count -= 1
            replica = output.replica
    return replica


@dataclass(eq=False)
class _WaveMember:
    num_tokens: int
    is_precopied: bool = False


class MigrationLimiter:
    """Lets a worker's requests migrate in small waves, or a paused one would wait behind the others' pre-copies."""

    def __init__(self) -> None:
        self._wave: list[_WaveMember] = []
        self._entrance = asyncio.Lock()  # so that requests join in the order in which they came
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def join_wave(self, num_tokens: int) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """Waits for a place in a wave. Between the pre-copy and the pause, await the function that this yields."""
        async with self._entrance:
            await self._wait_until(partial(self._has_place, num_tokens))
        member = _WaveMember(num_tokens)
        self._wave.append(member)
        try:
            yield partial(self._wait_for_wave, member)
        finally:
            self._wave.remove(member)
            self._changed.set()

    def _has_place(self, num_tokens: int) -> bool:
        if not self._wave:
            return True
        if len(self._wave) >= MAX_WAVE_REQUESTS or any(member.is_precopied for member in self._wave):
            return False
        return sum(member.num_tokens for member in self._wave) + num_tokens <= MAX_WAVE_TOKENS

    async def _wait_for_wave(self, member: _WaveMember) -> None:
        member.is_precopied = True
        self._changed.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(STRAGGLER_SECONDS):
                await self._wait_until(lambda: all(other.is_precopied for other in self._wave))

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
