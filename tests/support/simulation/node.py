"""One incarnation of a worker: a real core, and in place of its threads, events."""

from collections import deque

from pdserve.engine.core import DOES_NOT_FIT, RESTARTING, ROLE_SWAP_DEADLOCK, EngineCore
from pdserve.handover.protocol import messages as m
from pdserve.handover.protocol.actions import (
    AbandonAction,
    CloseAction,
    PairAction,
    SendAction,
    VerifyAction,
    WriteAction,
)
from pdserve.ipc.messages import Cancel
from pdserve.ipc.request import MigrationEvent, RequestFailed, TokenOutput
from pdserve.sampling.params import SampledToken
from pdserve.scheduler.speculation.settings import MAX_DRAFTS, SpeculationSettings
from pdserve.state.layout import StateLayout, pages_for
from tests.support.simulation import model
from tests.support.simulation.drafter import GuessingProposer
from tests.support.simulation.migrations import SimulatedMigration
from tests.support.simulation.pool import VERIFY, Pool
from tests.support.simulation.step import StepInFlight
from tests.support.simulation.transfer import Transfer
from tests.support.simulation.world import HEARTBEAT_SECONDS

TICK_SECONDS = 0.25
SMALLEST_POOL = 60  # tokens
NOTABLE = {
    RESTARTING: "refusals before a restart",
    DOES_NOT_FIT: "refusals beside overdue pages",
    ROLE_SWAP_DEADLOCK: "standoffs",
}


class Node:
    def __init__(self, cluster, role, address, incarnation):
        self.cluster, self.world = cluster, cluster.world
        self.role, self.address, self.incarnation = role, address, incarnation
        pick = self.world.random.choice
        size, tokens = pick([2, 4, 5]), pick([1, 2]) * SMALLEST_POOL
        pages = tokens // size, min(tokens // size, pages_for(7 + 2 * 24, size) + 1), pick([2, 3, 12])
        draft_random = self.world.draft_random
        speculation = draft_random.choice(cluster.speculations)
        components = cluster.components + speculation.components
        shape = pick([1, 1, 2]), pick([(0,), (0,), (0, 1)])
        drafter = speculation.draft_layout(pages[0], draft_random.choice)
        self.layout = StateLayout(components, "float16", size, pages, *shape, drafter)
        limits = {
            "vocab_size": model.VOCAB,
            "chunk_size": pick([9, 24]),
            "max_running": pick([2, 6]),
            "timeout": cluster.timeout,
        }
        limits["headroom"] = pick([0, 2, 64])  # so that short answers are preempted
        if speculation.algorithm != "none":
            max_drafts, adaptive = draft_random.choice([1, 3, 7, MAX_DRAFTS]), draft_random.choice([False, True])
            limits["speculation"] = SpeculationSettings(speculation.algorithm, max_drafts, adaptive)
        self.core = EngineCore(self.layout, overlap=len(self.layout.stages) == 1 and pick([False, True]), **limits)
        if speculation.algorithm == "NGRAM" and draft_random.random() < 0.7:
            self.core.scheduler.proposer = GuessingProposer(limits["speculation"], draft_random)
        self.pool = Pool(self.layout, self.core.scheduler, garbage=self.world.random.getrandbits(40))
        self.alive, self.wakes = True, 0.0
        self.legs = {}  # that have not ended, by request
        self.connections = {}  # by this end's session
        self.transfers = {}  # by write, until drained
        self._steps_in_flight, self._uncomputed, self._scheduling = deque(), deque(), False
        self._verifies, self._last_samples, self._last_drafts = deque(), [], []
        self._tick_due, self._last_event = None, 0.0

    def post(self, delay, event, *arguments):
        """Something that calls the core. It waits out a freeze, and is lost in a crash."""
        self.world.after(delay, self._when_awake, self._event, (event, arguments))

    def in_background(self, delay, work, *arguments):
        """The same for work that the core does not see."""
        self.world.after(delay, self._when_awake, work, arguments)

    def handle(self, event, *arguments):
        event(*arguments)
        self._take_actions()
        scheduler = self.core.scheduler
        if (
            not self._scheduling
            and len(self._steps_in_flight) < scheduler.max_steps_in_flight
            and (scheduler.running or scheduler.waiting)
        ):
            self._scheduling = True
            if self.world.roll() < 0.1:  # other events get the lock first
                self.in_background(self.world.roll() * 0.003, self._start_step)
            else:
                self._start_step()

    def handle_command(self, command):
        self.core.handle_command(command, self.world.now)

    def tick(self):
        self.handle(self.core.tick, self.world.now)

    def crash(self):
        self.alive = False
        for leg in list(self.legs.values()):
            leg.fail(None)
        for connection in self.connections.values():
            connection.died(self)
        self.cluster.restart(self)

    def _when_awake(self, work, arguments):
        world = self.world
        if world.now < self.wakes:  # its threads wake in any order
            world.after(self.wakes - world.now + world.roll() * 0.002, self._when_awake, work, arguments)
        elif self.alive:
            work(*arguments)

    def _event(self, event, arguments):
        world = self.world
        self.handle(event, *arguments)
        self._last_event = world.now
        if self._tick_due is None or self._tick_due > world.now + TICK_SECONDS:
            self._tick_after(TICK_SECONDS * world.roll())
        if world.strikes("crash", self.role):
            self.crash()
        elif world.strikes("freeze", self.role):
            self._freeze(world.outage())

    def _tick_after(self, delay):
        self._tick_due = self.world.now + delay
        self.in_background(delay, self._timer, self._tick_due)

    def _timer(self, due):
        """Ticks thin out while nothing else happens, which makes long waits cheap and timers a little late."""
        if due != self._tick_due:
            return
        self.tick()
        self._tick_due = None
        if self.core.restart_pending and not self.legs:
            self.in_background(self.world.roll(), self._restart)
        elif self.legs or self.core.sender.attempts or self.core.receiver.quarantine:
            quiet = self.world.now - self._last_event
            self._tick_after(TICK_SECONDS + quiet * (0.5 + self.world.roll()))

    def _restart(self):
        self.world.outcomes["restarts to end a quarantine"] += 1
        self.crash()

    def _freeze(self, seconds):
        self.wakes = self.world.now + seconds
        if seconds > HEARTBEAT_SECONDS:
            self.world.outcomes[f"freezes of {self.role} past the heartbeat timeout"] += 1
            self.world.after(HEARTBEAT_SECONDS, self._miss_heartbeats)

    def _miss_heartbeats(self):
        for connection in self.connections.values():
            connection.sever()

    def _take_actions(self):
        for action in self.core.take_actions(self.world.now):
            self._last_event = self.world.now
            self._PERFORM[type(action)](self, action)
        self.world.outcomes["events while a sequence gives way"] += bool(self.core.scheduler._to_preempt)
        self.pool.audit()

    def _start_step(self):
        self._scheduling = False
        while len(self._steps_in_flight) < self.core.scheduler.max_steps_in_flight and (
            step := self.core.schedule(self.world.now)
        ):
            self._steps_in_flight.append(flight := StepInFlight(self.pool, step))
            self._uncomputed.append(flight)
            self._count_step(step)
            self._take_actions()
            slow = any(
                leg.migration for leg in self.legs.values()
            )  # or these short answers would end before they migrate
            self.in_background(self.world.roll() * (0.04 if slow else 0.006), self._compute)

    def _count_step(self, step):
        outcomes = self.world.outcomes
        outcomes["steps that overlap"] += len(self._steps_in_flight) > 1
        outcomes["future tokens"] += len(step.future_tokens)
        outcomes["future drafts"] += len(step.future_drafts)
        outcomes.update(f"copies in {cache_group.name}" for cache_group, _, _ in step.pages_to_copy)
        for entry in step.scheduled:
            state = entry.sequence.draft_state
            outcomes["drafts with recurrent state"] += len(entry.draft_state_pages)
            outcomes["steps with a lost head"] += state is not None and state.is_lost
        if step.drafting:
            outcomes["steps that catch up" if step.scheduled else "steps that draft"] += 1

    def _compute(self):
        """Writes start as layers finish, so they may drain before their step is collected."""
        flight = self._uncomputed.popleft()
        flight.compute(self._last_samples, self._last_drafts, self.world.draft_random)
        self._last_samples, self._last_drafts = list(flight.tokens), flight.drafts
        self.post(self.world.latency() if flight.writes else 0, self._finish_step)
        for transfer in flight.writes:
            transfer.start()

    def _finish_step(self):
        flight = self._steps_in_flight.popleft()
        step, tokens = flight.step, flight.tokens
        if tokens and self.world.strikes("failed sample"):
            tokens[self.world.random.randrange(len(tokens))] = SampledToken(-1)
        self.core.update_from_output(step, tokens, self.world.now, (), flight.drafts)

    def _output(self, output):
        assert output.request_id in self.legs, "ended twice: a token follows the end of its leg"
        (leg := self.legs[output.request_id]).output(output)
        if not (output.finish_reason or leg.migration or leg.request.fake_transfer) and self.world.strikes("migration"):
            SimulatedMigration(self.cluster, leg)
        if not output.finish_reason and self.world.strikes("stop string"):
            self.post(self.world.latency(), self._stop_choice, output.request_id, output.choice)

    def _stop_choice(self, request, choice):
        self.handle_command(Cancel(request, choice))
        if request in self.legs:
            self.legs[request].stop(choice)

    def _failed(self, failed):
        assert failed.request_id in self.legs, "ended twice: a failure follows the end of its leg"
        leg = self.legs[failed.request_id]
        leg.fail(failed.failure)
        if failed.failure in NOTABLE:
            self.world.outcomes[NOTABLE[failed.failure]] += 1
        if not leg.request.is_sender:
            self.cluster.retry(leg)

    def _migration_event(self, event):
        if event.request_id in self.legs:  # a pause may have been cancelled
            self.legs[event.request_id].on_migration_event(event)

    def _pair(self, pair):
        self.post(self.world.latency(), self.cluster.pair, self, pair.room.server)

    def _send(self, send):
        connection, message = self.connections[send.session], send.message
        if isinstance(message, m.Grant):
            connection.granted[message.attempt] = (
                self.core.receiver._peers[send.session].attempts[message.attempt].sequence
            )
        connection.send(self, message)

    def _close(self, close):
        assert "have not stopped" in close.reason, f"an honest peer is turned away: {close.reason}"
        self.world.outcomes["closes by the fence timer"] += 1
        self.connections[close.session].sever()

    def _write(self, write):
        assert write.session.is_open, "a write starts on a link that is closed"
        if write.source.cache_group.is_draft:
            migration = self.core.sender.attempts[write.session, write.attempt].request.migration
            kind = "hand-over" if migration is None else "cutover" if migration.is_cutover else "copy"
            self.world.outcomes[f"writes of {write.source.cache_group.name} in a {kind}"] += 1
        transfer = Transfer(self.connections[write.session], write)
        if not write.already_computed:
            self._steps_in_flight[-1].writes.append(transfer)

    def _abandon(self, abandon):
        if transfer := self.transfers.get(abandon.write):
            self.world.outcomes["writes abandoned"] += 1
            self.in_background(self.world.latency(), transfer.abandon)

    def _verify(self, verify):
        granted, parts = {extent.cache_group: extent for extent in verify.granted}, {}
        for part in verify.ranges:  # the ranks' shards of a token are one cell here
            cache_group = self.layout.components[part.component].state.cache_group
            extent = granted[cache_group].cut(part.start, part.stop, self.layout.tokens_per_page(cache_group))
            parts[tuple(self.pool.cells(extent))] = part.checksum
        cells = [cell for extent in verify.granted for cell in self.pool.cells(extent)] if verify.last else []
        self.pool.enter(verify, VERIFY, self.connections[verify.session].granted[verify.attempt], cells)
        self._verifies.append((verify, parts, cells))
        self.post(self.world.latency(), self._check)

    def _check(self):
        verify, parts, cells = self._verifies.popleft()
        intact = all(hash(self.pool.read(cells)) == checksum for cells, checksum in parts.items())
        self.pool.write(cells, model.convert(self.pool.read(cells)))
        del self.pool.writers[verify]
        self.core.receiver.on_verified(verify, intact, 0, self.world.now)

    _PERFORM = {  # noqa: RUF012
        TokenOutput: _output,
        RequestFailed: _failed,
        MigrationEvent: _migration_event,
        PairAction: _pair,
        SendAction: _send,
        CloseAction: _close,
        WriteAction: _write,
        AbandonAction: _abandon,
        VerifyAction: _verify,
    }
