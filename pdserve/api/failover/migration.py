"""Hands a running request to another worker, which our balancer picks.

First its full pages are copied, while it goes on. Then it is held, and the rest follows. It stays whole here until the
balancer hangs up, so after any failure it just goes on.
"""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from pdserve.api.engine_client import OutputQueue, wait_for_migration_events
from pdserve.api.failover.resume_log import Crossing
from pdserve.api.input.headers import RouterHeaders
from pdserve.api.input.processor import InputProcessor
from pdserve.api.output.choice import Choice
from pdserve.api.output.collector import OutputCollector
from pdserve.errors import RequestError
from pdserve.handover.protocol.sender import MIGRATION_CLAIM_SECONDS
from pdserve.ipc.messages import Pause
from pdserve.ipc.request import Address, EngineRequest, MigrationEvent, MigrationSpec, Room

RETRY_SECONDS = (0.25, 4.0)  # the first wait, and the longest
HERE = Address("", 0)  # a sender needs only the number of a room


class OutgoingMigration:
    def __init__(self, service: InputProcessor, run: OutputCollector, caller: RouterHeaders) -> None:
        self._service, self._engine, self._run, self._caller = service, service.engine, run, caller
        self._errand: tuple[MigrationEvent, Callable[[], Crossing]] | None = None
        self.task = asyncio.create_task(self._keep_trying())

    def crossing_at(self, cue: MigrationEvent) -> Crossing | None:
        """The answer calls it between two events, and sends the order after the notes of all tokens so far."""
        if self._errand is None or self._errand[0] is not cue:
            return None
        (_, begin), self._errand = self._errand, None
        return begin()

    async def _keep_trying(self) -> None:
        seconds, longest = RETRY_SECONDS
        while True:
            movable = self._run.is_decoding and not any(
                choice.engine_request.fake_transfer for choice in self._run.choices
            )
            if movable and self._service.hands_on(self._caller):
                with suppress(RequestError, TimeoutError):
                    await self._try()
                seconds = min(2 * seconds, longest)
            await asyncio.sleep(seconds)

    async def _try(self) -> None:
        name, engine = secrets.token_hex(16), self._engine
        tokens = sum(choice.engine_request.num_prefill_tokens + len(choice.tokens) for choice in self._run.choices)
        with ExitStack() as hold:
            async with self._service.movers.turn(tokens) as rest_of_wave:
                if not self._service.hands_on(self._caller):  # it has switched back meanwhile
                    return
                await self._cross(name, whole=False)
                await rest_of_wave()
                if not self._service.hands_on(self._caller):
                    return
                held = hold.enter_context(engine.submit([Pause(next(engine.request_ids), list(self._run.live))], set()))
                await wait_for_migration_events(held, self._service.config.dp_size)
                await self._cross(name, whole=True)
            await asyncio.sleep(MIGRATION_CLAIM_SECONDS)

    async def _cross(self, name: str, *, whole: bool) -> None:
        inbox: OutputQueue = asyncio.Queue()
        legs: dict[int, EngineRequest] = {}
        with ExitStack() as sending:

            def begin() -> Crossing:
                legs.update({choice.index: self._leg(choice, whole) for choice in self._run.choices})
                sending.enter_context(self._engine.submit(list(legs.values()), set(), inbox))
                begun.set()
                return Crossing(name, whole, {index: leg.room.number for index, leg in legs.items() if leg.room})

            begun, self._errand = asyncio.Event(), (MigrationEvent(-1, "running"), begin)
            self._run.queue.put_nowait(self._errand[0])
            try:
                await asyncio.wait_for(begun.wait(), MIGRATION_CLAIM_SECONDS)  # its client may have stopped reading
            finally:
                self._errand = None
            await wait_for_migration_events(inbox, len(legs))

    def _leg(self, choice: Choice, whole: bool) -> EngineRequest:
        replicas, request = self._service.config.dp_size, choice.engine_request
        return replace(
            request,
            id=next(self._engine.request_ids),
            params=replace(request.params, num_choices=1, prompt_logprobs_from=None),
            room=Room(HERE, secrets.randbits(48) * replicas + choice.replica),
            grammar=None,
            priority=2**31,
            first_choice=choice.index_in_prompt,
            resumed_tokens=[token.id for token in choice.tokens],
            migration=MigrationSpec(whole, request.id),
            is_sender=True,
        )
