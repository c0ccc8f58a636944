"""One write. Each of its parts is read from the sender's pool, spends time on the wire, and lands."""

from collections import deque
from itertools import pairwise

from pdserve.handover.protocol.messages import LandedRange
from pdserve.handover.protocol.rank_paths import rank_paths
from tests.support.simulation.model import convert
from tests.support.simulation.pool import REMOTE


class Transfer:
    def __init__(self, connection, write):
        self._connection, self._write, self._world = connection, write, connection.world
        self._sender, self._target = connection.sender, connection.receiver.pool
        self._from, self._to = self._sender.pool.cells(write.source), self._target.cells(write.destination)
        length = len(self._from)
        edges = sorted(
            {0, length, *(int(self._world.roll() * length) for _ in range(self._world.random.choice([0, 0, 1, 2])))}
        )
        self._unread = deque(slice(*span) for span in pairwise(edges))
        self._read, self._on_wire = [], 0
        self._started = self._cut_short = self._failed = False
        self._sender.transfers[write] = connection.transfers[self] = self
        if not connection.shut:
            self._target.enter(self, REMOTE, connection.granted[write.attempt], self._to)
        if write.already_computed:
            self.start()

    def start(self):
        """Its source has been computed."""
        if self._unread:
            self._started = True
            self._sender.pool.sources[self] = set(self._from)
            self._sender.in_background(self._delay(), self._send)

    def abandon(self):
        """A real engine cannot cancel, so the part that has been started still goes out."""
        while len(self._unread) > self._started:
            self._cut_short = True
            self._unread.pop()
        self._advance()

    def fail(self):
        """Its link is closed. It drains once its source has been read, whatever is still on the wire."""
        self._failed = self._cut_short = True
        self.abandon()

    def orphan(self):
        """The sender is dead, but not what it has put on the wire."""
        self._unread.clear()
        self._advance()

    def _delay(self):
        return self._world.outage() if self._world.strikes("stalled write") else self._world.latency()

    def _send(self):
        world = self._world
        if not self._failed and world.strikes("failed write"):
            self._sender.handle(self._connection.lose_at_sender)
            self._sender.in_background(self._delay(), self._send)
            return
        part = self._unread.popleft()
        values = convert(self._sender.pool.read(self._from[part]))
        self._read += values
        if world.strikes("corruption"):
            values[-1] ^= 1
        self._on_wire += 1
        world.after(self._delay(), self._land, part, values)
        if self._unread:
            self._sender.in_background(world.latency(), self._send)
        self._advance()

    def _land(self, part, values):
        connection = self._connection
        self._on_wire -= 1
        if connection.shut:
            self._world.outcomes["parts stopped by a fence"] += 1
            self._cut_short = True
        else:
            self._target.write(self._to[part], values)
            if not self._sender.alive:
                self._world.outcomes["parts landed from a dead sender"] += 1
            elif not connection.inward.is_open:
                self._world.outcomes["parts landed after the session"] += 1
        self._advance()

    def _advance(self):
        if self._unread:
            return
        if not self._on_wire:
            self._target.writers.pop(self, None)
            self._connection.forget(self)
        if (self._failed or not self._on_wire) and self._sender.transfers.pop(self._write, None):
            self._sender.post(self._world.latency(), self._drained)

    def _drained(self):
        if self._cut_short and self._connection.shut:
            self._connection.lose_at_sender()
        self._sender.pool.sources.pop(self, None)
        self._world.outcomes["writes cut short" if self._cut_short else "writes"] += 1
        own, sent, checksum = self._sender.layout, self._write.source, hash(tuple(self._read))
        paths = (
            key
            for key in rank_paths(own, self._write.session.layout)
            if own.components[key[2]].state.cache_group is sent.cache_group
        )
        parts = None if self._cut_short else [LandedRange(*key, sent.start, sent.stop, checksum) for key in paths]
        self._sender.core.sender.on_write_drained(self._write, parts, len(self._read), self._world.now)
