"""One session: its messages, how each end comes to lose it, and its fence."""

from pdserve.errors import Failure
from pdserve.handover.protocol.actions import Session
from tests.support.simulation.world import HEARTBEAT_SECONDS

LOST = Failure(503, "lost")


class Connection:
    def __init__(self, world, sender, receiver):
        self.world, self.sender, self.receiver = world, sender, receiver
        self.inward = Session("prefill", sender.incarnation, sender.layout, "simulated")  # the receiver's end
        self.outward = Session("decode", receiver.incarnation, receiver.layout, "simulated")
        sender.connections[self.outward] = receiver.connections[self.inward] = self
        self.granted = {}  # the receiver's sequence, by attempt
        self.transfers = {}  # of which something may still land
        self.severed = False  # no further message gets through
        self.shut = False  # no further byte lands
        self._can_destroy = world.roll() < 0.5  # its endpoint, as on tcp. On shm it must wait for the sender.
        self._fence_wanted = False

    def send(self, node, message):
        world, kind = self.world, type(message).__name__
        if self.severed or world.strikes("drop", kind):
            return
        if world.strikes("gap"):
            self.sever()
            return
        for _ in range(2 if world.strikes("repeat") else 1):
            if node is self.sender:
                self.receiver.post(world.latency(), self._deliver, self.receiver.core.receiver, self.inward, message)
            else:
                self.sender.post(world.latency(), self._deliver, self.sender.core.sender, self.outward, message)

    def sever(self):
        """Each end finds out in its own time: at once, or when the heartbeats stay away."""
        if not self.severed:
            world, self.severed = self.world, True
            for node, lose in ((self.sender, self.lose_at_sender), (self.receiver, self._lose_at_receiver)):
                node.post(world.roll() * HEARTBEAT_SECONDS if world.roll() < 0.2 else world.latency(), lose)

    def lose_at_sender(self):
        if self.outward.is_open:
            self.sever()
            self.sender.core.sender.on_session_lost(self.outward, LOST, self.world.now)
            for transfer in list(self.transfers):
                transfer.fail()
            self._try_fence()

    def died(self, node):
        self.sever()
        if node is self.sender:
            for transfer in list(self.transfers):
                transfer.orphan()
            self._try_fence()
        else:
            self._shut()

    def forget(self, transfer):
        self.transfers.pop(transfer, None)
        self._try_fence()

    def sender_has_let_go(self):
        return not self.transfers and not (self.sender.alive and self.outward.is_open)

    def _deliver(self, side, session, message):
        side.on_message(session, message, self.world.now)

    def _lose_at_receiver(self):
        self.receiver.core.receiver.on_session_lost(self.inward, LOST, self.world.now)
        if self._can_destroy:
            self.receiver.post(self.world.latency(), self._destroy)
        else:
            self._fence_wanted = True
            self._try_fence()

    def _destroy(self):
        self._shut()
        self._fenced("fences by destroying the endpoint")

    def _shut(self):
        self.shut = True
        for transfer in self.transfers:
            self.receiver.pool.writers.pop(transfer, None)

    def _try_fence(self):
        if self._fence_wanted and self.sender_has_let_go():
            self._fence_wanted = False
            self.receiver.post(self.world.latency(), self._fenced, "fences by waiting for the sender")

    def _fenced(self, how):
        self.world.outcomes[how] += 1
        self.receiver.core.receiver.on_fenced(self.inward, self.world.now)
