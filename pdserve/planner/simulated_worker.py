"""A simulated worker: the real engine core, whose steps and transfers take the time that a profile gives them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pdserve.config import Address
from pdserve.engine.core import EngineCore
from pdserve.handover.protocol.actions import (
    AbandonAction,
    CloseAction,
    PairAction,
    SendAction,
    Session,
    VerifyAction,
    WriteAction,
)
from pdserve.handover.protocol.messages import Landed, LandedRange
from pdserve.handover.protocol.rank_paths import rank_paths
from pdserve.ipc.messages import CoreCommand
from pdserve.ipc.request import EngineOutput, EngineRequest
from pdserve.planner.clock import SimulatedClock
from pdserve.planner.costs import AttentionSpan
from pdserve.planner.profile import LinkProfile, WorkerProfile
from pdserve.planner.speculation import SpeculationModel
from pdserve.sampling.params import SampledToken
from pdserve.scheduler import SchedulerOutput
from pdserve.scheduler.fast_forward import fast_forward, num_pure_decode_steps
from pdserve.state.layout import StateLayout

MESSAGE_SECONDS = 0.001  # for one worker to wake another, and for both to handle it
MAX_WRITE_BATCHES = 8  # of a write, roughly. Each costs a CPU as much as a message.
BATCH_BYTES = 256 << 10
COPY_BYTES_PER_SECOND = 5e9
NO_DEADLINE = 1e12
TOKEN = SampledToken(0)
SENDER_END, RECEIVER_END = 0, 1  # a session's number at each of its ends


@dataclass
class SimulatedWorld:
    """What all the workers of one simulation share."""

    clock: SimulatedClock
    link: LinkProfile
    on_output: Callable[["SimulatedWorker", EngineOutput], None]
    workers: dict[Address, "SimulatedWorker"]
    speculation: SpeculationModel | None = None
    sent_bytes: int = 0


class DecodeRun(NamedTuple):
    """Consecutive steps that only decode, simulated as one event. Each takes a little longer than the last."""

    start: float
    num_steps: int
    first_step_seconds: float
    growth_seconds: float  # from one step to the next

    def time_after(self, num_steps: int) -> float:
        return self.start + num_steps * (self.first_step_seconds + self.growth_seconds * (num_steps - 1) / 2)


class SimulatedWorker:
    """Stands in for the engine's loop and ranks around a real `EngineCore`, on a simulated clock."""

    def __init__(
        self, world: SimulatedWorld, address: Address, size: WorkerProfile, layout: StateLayout, chunk: int
    ) -> None:
        self.address = address
        self.size = size
        self.layout = layout
        self.core = EngineCore(
            layout, vocab_size=1, chunk_size=chunk, max_running=size.max_running, timeout=NO_DEADLINE
        )
        self._world = world
        self._clock = world.clock
        self._scheduler = self.core.scheduler
        self._attention_span = AttentionSpan(layout.components, layout.tp_size)
        self._other_ends: dict[Session, tuple[SimulatedWorker, Session]] = {}

        self._steps_in_flight = 0
        self._decode_run: DecodeRun | None = None
        self._blocked_occupancy: object = None  # the `_occupancy` in which the last step only decoded

        # Times from which each resource is free.
        self._stages_free_at = [0.0] * len(layout.stages)
        self._decode_run_over_at = 0.0  # the last step of a run that was cut short
        self._uplink_free_at = 0.0
        self._downlink_free_at = 0.0

        self._booked_seconds = 0.0  # of steps, up to `_busy_until`
        self._busy_until = 0.0
        self._starved_since: float | None = None
        self.starved_seconds = 0.0  # for which it was idle only because no receiver had room
        self.step_seconds = 0.0  # of the latest
        self.prefill_rate = chunk / size.costs.seconds(self._attention_span.work([(0, chunk)], 1))

    @property
    def busy_seconds(self) -> float:
        """The seconds so far with a step in flight."""
        return self._booked_seconds - max(0.0, self._busy_until - self._clock.now)

    def can_hold(self, num_tokens: int) -> bool:
        """Whether a request of this length fits in its empty pool."""
        return self._scheduler.cache_manager.fits(num_tokens, Counter())

    def handle_command(self, command: CoreCommand) -> None:
        begins_handover = isinstance(command, EngineRequest) and command.room is not None
        self._event(self.core.handle_command, command, touches_pages=not begins_handover)

    def tick(self) -> None:
        self._event(self.core.tick)

    def _event(self, handler: Callable[..., object], *arguments: object, touches_pages: bool = True) -> None:
        """Calls into the core with the time as the last argument, and then starts what that allows."""
        if touches_pages:
            self._end_decode_run()
        handler(*arguments, self._clock.now)
        self._perform_actions()
        self._start_steps()

    def _start_steps(self) -> None:
        scheduler = self._scheduler
        now = self._clock.now
        if now < self._decode_run_over_at:
            return
        while self._decode_run is None and self._steps_in_flight < scheduler.max_steps_in_flight:
            if self._starved_since is not None:
                self.starved_seconds = self.starved_seconds + now - self._starved_since
                self._starved_since = None
            if num_steps := self._num_pure_decode_steps():
                self._start_decode_run(num_steps)
            elif (scheduler_output := self.core.schedule(now)) is not None:
                self._start_step(scheduler_output)
            else:
                if not self._steps_in_flight and self.core.sender.num_blocked_tokens():
                    self._starved_since = now
                return

    def _num_pure_decode_steps(self) -> int:
        if len(self._stages_free_at) > 1:
            return 0
        return num_pure_decode_steps(self._scheduler, queue_blocked=self._blocked_occupancy == self._occupancy())

    def _occupancy(self) -> object:
        """A value that changes whenever a waiting sequence might have come to fit."""
        scheduler = self._scheduler
        free_pages = [allocator.num_available for allocator in scheduler.ledger.values()]
        return len(scheduler.waiting), len(scheduler.running), len(scheduler.reserved), free_pages

    def _start_step(self, scheduler_output: SchedulerOutput) -> None:
        spans = [(each.start, each.stop) for each in scheduler_output.scheduled]
        num_samples = sum(len(each.choices) for each in scheduler_output.scheduled)
        self.step_seconds = self.size.costs.seconds(self._attention_span.work(spans, num_samples))
        self.step_seconds += self._speculation_seconds(scheduler_output)

        # The step passes through the pipeline stages in turn, and waits for each to be free.
        done = self._clock.now
        for stage, free_at in enumerate(self._stages_free_at):
            done = max(done, free_at) + self.step_seconds / len(self._stages_free_at)
            self._stages_free_at[stage] = done
        self._steps_in_flight += 1
        only_decodes = scheduler_output.num_tokens == len(spans)
        self._blocked_occupancy = self._occupancy() if only_decodes and not self.layout.window else None

        self._perform_actions()  # its writes, which may prolong it
        done = self._stages_free_at[-1]
        self._book_until(done)
        self._clock.at(done, self._finish_step, scheduler_output, [TOKEN] * num_samples)

    def _speculation_seconds(self, scheduler_output: SchedulerOutput) -> float:
        """What the drafter adds to a step's prompts, less what drafts save on each token of its decodes."""
        costs = self.size.costs
        seconds = 0.0
        if self.size.drafter is not None:
            chunks = [(each.start, each.stop) for each in scheduler_output.scheduled if not each.is_decode]
            if chunks:
                seconds += self.size.drafter.prefill_cost * costs.seconds(self._attention_span.work(chunks, 0))
        if self._world.speculation is not None:
            lengths = [each.stop for each in scheduler_output.scheduled if each.is_decode]
            if lengths:
                seconds -= costs.seconds(self._attention_span.decoding(lengths)) - self._token_seconds(lengths)
        return seconds

    def _token_seconds(self, lengths: list[int]) -> float:
        """The time in which decoding sequences of these lengths each get a token."""
        work = self._attention_span.decoding(lengths)
        if self._world.speculation is None:
            return self.size.costs.seconds(work)
        return self._world.speculation.best_choice(self.size, work).seconds_per_token

    def _finish_step(self, scheduler_output: SchedulerOutput, tokens: list[SampledToken]) -> None:
        self._steps_in_flight -= 1
        self._event(self.core.update_from_output, scheduler_output, tokens)

    def _start_decode_run(self, num_steps: int) -> None:
        """The scheduler hears of these steps only when they are over, or when something else happens."""
        lengths = [len(sequence.token_ids) for sequence in self._scheduler.running]
        first = self._token_seconds(lengths)
        last = self._token_seconds([length + num_steps for length in lengths])
        run = self._decode_run = DecodeRun(self._clock.now, num_steps, first, (last - first) / num_steps)
        self.step_seconds = first
        self._book_until(run.time_after(num_steps))
        self._clock.at(run.time_after(num_steps), self._on_decode_run_over, run)

    def _end_decode_run(self) -> None:
        """Tells the scheduler of every step of the run that has begun. The last of them may still have to run out."""
        run = self._decode_run
        if run is None:
            return
        num_steps = bisect_left(range(run.num_steps), self._clock.now, key=run.time_after)
        fast_forward(self._scheduler, num_steps, TOKEN.id)
        self._decode_run = None
        over_at = self._decode_run_over_at = run.time_after(num_steps)
        self._booked_seconds -= self._busy_until - over_at
        self._busy_until = over_at
        if over_at > self._clock.now:
            self._clock.at(over_at, self._start_steps)

    def _on_decode_run_over(self, run: DecodeRun) -> None:
        if run is self._decode_run:  # it has not been cut short
            self._end_decode_run()
            self._perform_actions()
            self._start_steps()

    def _book_until(self, time: float) -> None:
        self._booked_seconds = self._booked_seconds + time - max(self._clock.now, self._busy_until)
        self._busy_until = time

    def _perform_actions(self) -> None:
        """Puts the effect of each of the core's actions on the clock."""
        clock = self._clock
        message_seconds = MESSAGE_SECONDS + self._world.link.round_trip / 2
        for action in self.core.take_actions(clock.now):
            match action:
                case SendAction(_, Landed()) | AbandonAction():
                    pass  # the commit names the same ranges, and a write drains by itself
                case SendAction(session, message):
                    peer, their_session = self._other_ends[session]
                    side = peer.core.sender if session.number == RECEIVER_END else peer.core.receiver
                    clock.after(message_seconds, peer._event, side.on_message, their_session, message)
                case WriteAction():
                    self._write(action)
                case VerifyAction():
                    clock.after(0, self._event, self.core.receiver.on_verified, action, True, 0)
                case PairAction(room):
                    clock.after(4 * message_seconds, self._pair, self._world.workers[room.server])
                case CloseAction():
                    raise AssertionError(action.reason)
                case _:
                    self._world.on_output(self, action)

    def _pair(self, sender: "SimulatedWorker") -> None:
        backend = self._world.link.backend
        ours = Session(sender.address.host, sender.address.host, sender.layout, backend, RECEIVER_END)
        theirs = Session(self.address.host, self.address.host, self.layout, backend, SENDER_END)
        self._other_ends[ours] = sender, theirs
        sender._other_ends[theirs] = self, ours
        self._event(self.core.receiver.on_paired, sender.address, ours)

    def _write(self, write: WriteAction) -> None:
        """Times a hand-over write. Each rank has a link. What a step computes crosses meanwhile, bar its last layer."""
        receiver, _ = self._other_ends[write.session]
        source = write.source
        landed = []
        nbytes = 0
        num_layers = 1
        for key, path in rank_paths(self.layout, receiver.layout).items():
            component = self.layout.components[path.component]
            if component.state.cache_group is source.cache_group:
                landed.append(LandedRange(*key, source.start, source.stop, 0))
                shard = self.layout.shards[path.sender][path.component]
                token_bytes = len(path.layers) * len(path.heads) * shard.sides * shard.row_bytes
                nbytes += (source.stop - source.start) * token_bytes
                num_layers = len(component.layers)
        if self.size.drafter is not None and source.cache_group is self.layout.cache_groups[0]:
            nbytes += (source.stop - source.start) * self.size.drafter.bytes_per_token
        num_links = min(self.layout.num_ranks, receiver.layout.num_ranks)
        seconds = nbytes / (self._world.link.bytes_per_second * num_links)

        # On a CPU, the step's own cores copy and hash it.
        if self.size.threads is not None and not write.already_computed:
            num_batches = min(MAX_WRITE_BATCHES, 1 + nbytes // BATCH_BYTES)
            cpu_seconds = num_batches * MESSAGE_SECONDS + 2 * nbytes / COPY_BYTES_PER_SECOND
            self._stages_free_at[-1] += cpu_seconds / self.size.threads
        self._uplink_free_at = max(self._clock.now, self._uplink_free_at) + seconds
        receiver._downlink_free_at = max(self._clock.now, receiver._downlink_free_at) + seconds
        done = max(self._uplink_free_at, receiver._downlink_free_at)
        if not write.already_computed:
            done = max(done, self._stages_free_at[-1] + seconds / num_layers)
        self._world.sent_bytes += nbytes
        self._clock.at(done, self._event, self.core.sender.on_write_drained, write, landed, nbytes)
