"""A simulated worker: the real core, whose steps and transfers take the time that a profile gives them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pdserve.engine.core import EngineCore
from pdserve.handover.protocol import messages as m
from pdserve.handover.protocol.actions import (
    AbandonAction,
    CloseAction,
    PairAction,
    SendAction,
    Session,
    VerifyAction,
    WriteAction,
)
from pdserve.handover.protocol.rank_paths import rank_paths
from pdserve.ipc.messages import CoreCommand
from pdserve.ipc.request import Address, EngineOutput, EngineRequest
from pdserve.planner.clock import SimulatedClock
from pdserve.planner.costs import AttentionSpan
from pdserve.planner.profile import LinkProfile, WorkerProfile
from pdserve.sampling.params import SampledToken
from pdserve.scheduler import SchedulerOutput
from pdserve.state.layout import StateLayout

MESSAGE_SECONDS = 0.001  # for one worker to wake another, and for both to handle it
MAX_WRITE_BATCHES, BATCH_BYTES = 8, 256 << 10  # of a write, roughly. Each costs a CPU as much as a message.
COPY_BYTES_PER_SECOND = 5e9
NO_DEADLINE = 1e12
TOKEN = SampledToken(0)


@dataclass
class SimulatedWorld:
    clock: SimulatedClock
    link: LinkProfile
    on_output: Callable[["SimulatedWorker", EngineOutput], None]
    workers: dict[Address, "SimulatedWorker"]
    sent_bytes: int = 0


class DecodeRun(NamedTuple):
    """Decode steps in which nothing happens. Each is a little longer than the last."""

    start: float
    steps: int
    first: float
    rise: float

    def after(self, steps: int) -> float:
        return self.start + steps * (self.first + self.rise * (steps - 1) / 2)


class SimulatedWorker:
    def __init__(
        self, world: SimulatedWorld, address: Address, size: WorkerProfile, layout: StateLayout, chunk: int
    ) -> None:
        self._world, self._clock, self.address, self.size, self.layout = world, world.clock, address, size, layout
        self.core = EngineCore(layout, vocab=1, chunk=chunk, max_running=size.max_running, timeout=NO_DEADLINE)
        self._reach, self._scheduler = AttentionSpan(layout.components), self.core.scheduler
        self._ends: dict[Session, tuple[SimulatedWorker, Session]] = {}  # the other end of each
        self._stages = [0.0] * len(layout.stages)  # when each is free
        self._flights = 0
        self._glide: DecodeRun | None = None
        self._jam: object = None  # the `_room` in which the last step only decoded
        self._resting = 0.0  # when the last step of a glide that was cut short is over
        self._sending = self._receiving = 0.0  # when its link is free
        self._busy = self._busy_until = 0.0
        self._starved_since: float | None = None
        self.starved_seconds = 0.0  # seconds for which it was idle only because no receiver had room
        self.step_seconds = 0.0  # of the latest
        self.prefill_rate = chunk / size.costs.seconds(self._reach.work([(0, chunk)], 1))

    @property
    def busy_seconds(self) -> float:
        """Seconds so far."""
        return self._busy - max(0.0, self._busy_until - self._clock.now)

    def can_hold(self, tokens: int) -> bool:
        return self._scheduler.cache_manager.fits(tokens, Counter())

    def handle_command(self, command: CoreCommand) -> None:
        asks = isinstance(command, EngineRequest) and command.room is not None  # which touches no page
        self._event(self.core.handle_command, command, touches=not asks)

    def tick(self) -> None:
        self._event(self.core.tick)

    def _event(self, event: Callable[..., object], *arguments: object, touches: bool = True) -> None:
        if touches:
            self._land()
        event(*arguments, self._clock.now)
        self._settle()
        self._go()

    def _go(self) -> None:
        scheduler, now = self._scheduler, self._clock.now
        while self._glide is None and now >= self._resting and self._flights < scheduler.max_steps_in_flight:
            if self._starved_since is not None:
                self.starved_seconds, self._starved_since = self.starved_seconds + now - self._starved_since, None
            if len(self._stages) == 1 and (
                steps := scheduler.num_pure_decode_steps(queue_blocked=self._jam == self._room())
            ):
                self._take_off(steps)
            elif (step := self.core.schedule(now)) is not None:
                self._launch(step)
            else:
                self._starved_since = now if not self._flights and self.core.sender.num_blocked_tokens() else None
                return

    def _room(self) -> object:
        scheduler = self._scheduler
        pages = [stock.num_available for stock in scheduler.ledger.values()]
        return len(scheduler.waiting), len(scheduler.running), len(scheduler.reserved), pages

    def _launch(self, step: SchedulerOutput) -> None:
        spans, draws = [entry[1:3] for entry in step.scheduled], sum(len(entry.choices) for entry in step.scheduled)
        self.step_seconds, done = self.size.costs.seconds(self._reach.work(spans, draws)), self._clock.now
        for stage, free in enumerate(self._stages):
            self._stages[stage] = done = max(done, free) + self.step_seconds / len(self._stages)
        self._flights += 1
        self._jam = self._room() if step.num_tokens == len(spans) and not self.layout.window else None
        self._settle()  # its writes, which may prolong it
        self._occupy(done := self._stages[-1])
        self._clock.at(done, self._finish, step, [TOKEN] * draws)

    def _finish(self, step: SchedulerOutput, tokens: list[SampledToken]) -> None:
        self._flights -= 1
        self._event(self.core.update_from_output, step, tokens)

    def _take_off(self, steps: int) -> None:
        """The scheduler hears of these steps only when they are over, or when something else happens."""
        lengths = [len(sequence.token_ids) for sequence in self._scheduler.running]
        first, last = (
            self.size.costs.seconds(self._reach.decoding(own)) for own in (lengths, [each + steps for each in lengths])
        )
        self._glide, self.step_seconds = DecodeRun(self._clock.now, steps, first, (last - first) / steps), first
        self._occupy(end := self._glide.after(steps))
        self._clock.at(end, self._wake, self._glide)

    def _land(self) -> None:
        """Takes every step that has begun. The last of them may still have to run out."""
        if (glide := self._glide) is None:
            return
        steps = bisect_left(range(glide.steps), self._clock.now, key=glide.after)
        self._scheduler.fast_forward(steps, TOKEN.id)
        self._glide, self._resting = None, glide.after(steps)
        self._busy, self._busy_until = self._busy - (self._busy_until - self._resting), self._resting
        if self._resting > self._clock.now:
            self._clock.at(self._resting, self._go)

    def _wake(self, glide: DecodeRun) -> None:
        if glide is self._glide:
            self._land()
            self._settle()
            self._go()

    def _occupy(self, until: float) -> None:
        self._busy, self._busy_until = self._busy + until - max(self._clock.now, self._busy_until), until

    def _settle(self) -> None:
        clock, delay = self._clock, MESSAGE_SECONDS + self._world.link.round_trip / 2
        for action in self.core.drain_actions(clock.now):
            match action:
                case SendAction(_, m.Landed()) | AbandonAction():
                    pass  # the commit names the same parts, and a write drains by itself
                case SendAction(session, message):
                    peer, theirs = self._ends[session]
                    side = peer.core.sender if session.number else peer.core.receiver
                    clock.after(delay, peer._event, side.on_message, theirs, message)
                case WriteAction():
                    self._write(action)
                case VerifyAction():
                    clock.after(0, self._event, self.core.receiver.on_verified, action, True, 0)
                case PairAction(room):
                    clock.after(4 * delay, self._pair, self._world.workers[room.server])
                case CloseAction():
                    raise AssertionError(action.reason)
                case _:
                    self._world.on_output(self, action)

    def _pair(self, sender: "SimulatedWorker") -> None:
        """A session's number is 1 at the receiver's end."""
        ours = Session(sender.address.host, sender.address.host, sender.layout, self._world.link.backend, 1)
        theirs = Session(self.address.host, self.address.host, self.layout, self._world.link.backend, 0)
        self._ends[ours], sender._ends[theirs] = (sender, theirs), (self, ours)
        self._event(self.core.receiver.on_paired, sender.address, ours)

    def _write(self, write: WriteAction) -> None:
        """Each rank has a link. What the step computes crosses meanwhile, bar its last layer."""
        receiver, source, parts, nbytes, layers = self._ends[write.session][0], write.source, [], 0, 1
        for key, route in rank_paths(self.layout, receiver.layout).items():
            if (component := self.layout.components[route.component]).state.cache_group is source.cache_group:
                parts.append(m.LandedRange(*key, source.start, source.stop, 0))
                block, layers = self.layout.shards[route.sender][route.component], len(component.layers)
                nbytes += (
                    (source.stop - source.start) * len(route.layers) * len(route.heads) * block.sides * block.row_bytes
                )
        seconds = nbytes / (self._world.link.bytes_per_second * min(self.layout.num_ranks, receiver.layout.num_ranks))
        if self.size.threads is not None and not write.ready:  # the step's own cores copy and hash it
            batches = min(MAX_WRITE_BATCHES, 1 + nbytes // BATCH_BYTES)
            self._stages[-1] += (batches * MESSAGE_SECONDS + 2 * nbytes / COPY_BYTES_PER_SECOND) / self.size.threads
        self._sending, receiver._receiving = (
            max(self._clock.now, free) + seconds for free in (self._sending, receiver._receiving)
        )
        done = max(self._sending, receiver._receiving, 0 if write.ready else self._stages[-1] + seconds / layers)
        self._world.sent_bytes += nbytes
        self._clock.at(done, self._event, self.core.sender.on_write_drained, write, parts, nbytes)
