"""One incarnation of a worker: a real core, and in place of its threads, events."""

from pdserve.handover import messages as m
from pdserve.handover.actions import Abandon, Close, Pair, Send, Verify, Write
from pdserve.request import Failed, Output
from pdserve.sampling.params import Token
from pdserve.state.layout import Layout, PagedKV
from pdserve.worker.core import DRAINING, NO_ROOM, Core
from pdserve.worker.protocol import Cancel
from tests.support.simulation import model
from tests.support.simulation.pool import STEP, VERIFY, Pool
from tests.support.simulation.transfer import Transfer
from tests.support.simulation.world import HEARTBEAT_SECONDS

TICK_SECONDS = 0.25
SMALLEST_POOL = 60  # tokens
NOTABLE = {DRAINING: "refusals while draining", NO_ROOM: "refusals beside overdue pages"}


class Node:
    def __init__(self, cluster, role, address, incarnation):
        self.cluster, self.world = cluster, cluster.world
        self.role, self.address, self.incarnation = role, address, incarnation
        pick = self.world.random.choice
        size, tokens = pick([2, 4, 5]), pick([1, 2]) * SMALLEST_POOL
        self.layout = Layout((PagedKV((0,), 1, 1),), "float16", size, tokens // size)
        self.core = Core(
            role, self.layout, vocab=model.VOCAB, chunk=pick([9, 24]), max_running=pick([2, 6]), timeout=cluster.timeout
        )
        self.pool = Pool(self.layout, self.core.scheduler, garbage=self.world.random.getrandbits(40))
        self.alive, self.wakes = True, 0.0
        self.legs = {}  # that have not ended, by request
        self.connections = {}  # by this end's session
        self.transfers = {}  # by write, until drained
        self._stepping, self._awaiting_step = False, []
        self._tick_due, self._last_event = None, 0.0

    def post(self, delay, event, *arguments):
        """Something that calls the core. It waits out a freeze, and is lost in a crash."""
        self.world.after(delay, self._when_awake, self._event, (event, arguments))

    def in_background(self, delay, work, *arguments):
        """The same for work that the core does not see."""
        self.world.after(delay, self._when_awake, work, arguments)

    def handle(self, event, *arguments):
        event(*arguments)
        self._settle()
        scheduler = self.core.scheduler
        if not self._stepping and (scheduler.running or scheduler.waiting):
            self._stepping = True
            if self.world.roll() < 0.1:  # other events get the lock first
                self.in_background(self.world.roll() * 0.003, self._start_step)
            else:
                self._start_step()

    def command(self, command):
        self.core.command(command, self.world.now)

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
        if self.core.draining and not self.legs:
            self.in_background(self.world.roll(), self._restart)
        elif self.legs or self.core.sender.attempts or self.core.receiver.quarantine:
            quiet = self.world.now - self._last_event
            self._tick_after(TICK_SECONDS + quiet * (0.5 + self.world.roll()))

    def _restart(self):
        self.world.outcomes["restarts after draining"] += 1
        self.crash()

    def _freeze(self, seconds):
        self.wakes = self.world.now + seconds
        if seconds > HEARTBEAT_SECONDS:
            self.world.outcomes[f"freezes of {self.role} past the heartbeat timeout"] += 1
            self.world.after(HEARTBEAT_SECONDS, self._miss_heartbeats)

    def _miss_heartbeats(self):
        for connection in self.connections.values():
            connection.sever()

    def _settle(self):
        for action in self.core.settle(self.world.now):
            self._last_event = self.world.now
            self._PERFORM[type(action)](self, action)
        self.pool.audit()

    def _start_step(self):
        step = self.core.next_step(self.world.now)
        if step is None:
            self._stepping = False
            return
        places = [self.pool.slots(sequence.pages, 0, 0, stop) for sequence, _, stop, _ in step.entries]
        for (sequence, start, _, _), slots in zip(step.entries, places, strict=True):
            blanked = step.blank_pages and sequence.pages[0] in step.blank_pages
            self.pool.enter(sequence, STEP, sequence, slots if blanked else slots[start:])
        self._settle()
        if self._awaiting_step:
            self.in_background(self.world.roll() * 0.006, self._compute_early, step, places)
        else:
            self.post(self.world.roll() * 0.006, lambda: self._finish_step(step, self._compute(step, places)))

    def _compute_early(self, step, places):
        """Writes start as layers finish, so they may drain before their step is collected."""
        self.post(self.world.latency(), self._finish_step, step, self._compute(step, places))
        while self._awaiting_step:
            self._awaiting_step.pop().start()

    def _compute(self, step, places):
        pool, tokens = self.pool, []
        if step.blank_pages:
            blank = pool.slots(step.blank_pages, 0, 0, len(step.blank_pages) * self.layout.page_size)
            pool.write(blank, [0] * len(blank))
        for (sequence, start, stop, choices), slots in zip(step.entries, places, strict=True):
            pool.write(slots[start:], model.states(sequence.tokens, start, stop))
            for choice in choices:
                tokens.append(Token(model.next_token(pool.read(slots), sequence.seed, choice)))
            del pool.writers[sequence]
        return tokens

    def _finish_step(self, step, tokens):
        self._stepping = False
        if tokens and self.world.strikes("failed draw"):
            tokens[self.world.random.randrange(len(tokens))] = Token(-1)
        self.core.finish_step(step, tokens, self.world.now)

    def _output(self, output):
        assert output.request in self.legs, "ended twice: a token follows the end of its leg"
        self.legs[output.request].output(output)
        if not output.finish and self.world.strikes("stop string"):
            self.post(self.world.latency(), self._stop_choice, output.request, output.choice)

    def _stop_choice(self, request, choice):
        self.command(Cancel(request, choice))
        if request in self.legs:
            self.legs[request].stop(choice)

    def _failed(self, failed):
        assert failed.request in self.legs, "ended twice: a failure follows the end of its leg"
        leg = self.legs[failed.request]
        leg.fail(failed.failure)
        if failed.failure in NOTABLE:
            self.world.outcomes[NOTABLE[failed.failure]] += 1
        if self.role == "decode":
            self.cluster.retry(leg)

    def _pair(self, pair):
        self.post(self.world.latency(), self.cluster.pair, self, pair.address)

    def _send(self, send):
        connection, message = self.connections[send.session], send.message
        if isinstance(message, m.Grant):
            last = message.claims[0].pages[-1]
            holders = (sequence for sequence in self.core.scheduler.reserved if sequence.pages[-1] == last)
            connection.granted[message.attempt] = next(holders)
        connection.send(self, message)

    def _close(self, close):
        assert "have not stopped" in close.reason, f"an honest peer is turned away: {close.reason}"
        self.world.outcomes["closes by the fence timer"] += 1
        self.connections[close.session].sever()

    def _write(self, write):
        assert write.session.open, "a write starts on a link that is closed"
        transfer = Transfer(self.connections[write.session], write)
        if not write.ready:
            self._awaiting_step.append(transfer)

    def _abandon(self, abandon):
        if transfer := self.transfers.get(abandon.write):
            self.world.outcomes["writes abandoned"] += 1
            self.in_background(self.world.latency(), transfer.abandon)

    def _verify(self, verify):
        _, pages, first = verify.destination
        parts = [self.pool.slots(pages, first, part.start, part.stop) for part in verify.parts]
        sequence = self.connections[verify.session].granted[verify.attempt]
        self.pool.enter(verify, VERIFY, sequence, [slot for slots in parts for slot in slots])
        self.post(self.world.latency(), self._check, verify, parts)

    def _check(self, verify, parts):
        intact = True
        for part, slots in zip(verify.parts, parts, strict=True):
            landed = self.pool.read(slots)
            intact &= hash(landed) == part.checksum
            self.pool.write(slots, model.convert(landed))
        del self.pool.writers[verify]
        self.core.receiver.checked(verify, intact, 0, self.world.now)

    _PERFORM = {  # noqa: RUF012
        Output: _output,
        Failed: _failed,
        Pair: _pair,
        Send: _send,
        Close: _close,
        Write: _write,
        Abandon: _abandon,
        Verify: _verify,
    }
