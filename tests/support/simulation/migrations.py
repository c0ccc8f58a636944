"""One try at moving a running request, as a draining worker and a balancer make it: copy, hold, move, hang up."""

from msgspec.structs import replace

from pdserve.ipc.messages import Cancel, Pause
from pdserve.ipc.request import MigrationSpec, Room
from pdserve.state.layout import CacheGroup
from tests.support.simulation.legs import Leg


class Crossing(Leg):
    """A leg of a copy or a move. Only the one that arrives whole goes on to get tokens."""

    def __init__(self, request, node, departure):
        super().__init__(request, node, None)
        self._departure = departure

    def cue(self, _):
        if not self.request.migration.is_cutover or self.request.migration.source_request_id is not None:
            self.stop(self.request.first_choice)
        self._departure.crossed(self)

    def fail(self, failure):
        super().fail(failure)
        if self in self._departure.pending:
            self._departure.give_up()


class Departure:
    """It also stands for its hold among the worker's legs."""

    departure = None

    def __init__(self, cluster, leg):
        self._cluster, self._world, self._leg, self._node = cluster, cluster.world, leg, leg.node
        self._target = self._world.random.choice([node for node in cluster.nodes.values() if node is not leg.node])
        self.pending, self._hold, self._whole = [], None, False
        leg.departure = self
        self._node.post(self._world.latency(), self._cross)

    def cue(self, _):
        self._whole = True
        self._node.post(self._world.latency(), self._cross)

    def fail(self, _):
        """Its worker has died during the hold."""
        del self._node.legs[self._hold]

    def crossed(self, leg):
        if leg not in self.pending:
            return
        self.pending.remove(leg)
        if self.pending:
            return
        if self._whole:
            self._world.outcomes["moves"] += 1
            if self._world.roll() < 0.7:  # otherwise the balancer has not heard, and both workers go on
                self._node.post(self._world.latency(), self._node.handle_command, Cancel(self._leg.request.id))
            self._node.post(self._world.roll(), self._release)
        elif self._node.alive:
            self._hold = self._cluster.number()
            self._node.legs[self._hold] = self
            self._node.post(self._world.latency(), self._node.handle_command, Pause(self._hold, [self._leg.request.id]))

    def give_up(self):
        self._world.outcomes["moves given up" if self._whole else "copies given up"] += 1
        legs, self.pending = self.pending, []
        for leg in legs:
            if leg.node is not self._node:
                leg.node.post(self._world.latency(), _cancel, leg)
        self._node.post(self._world.latency(), self._release, [leg for leg in legs if leg.node is self._node])

    def _cross(self):
        request, number = self._leg.request, self._cluster.number
        if request.id not in self._node.legs or not self._target.alive or not all(self._leg.tokens.values()):
            self._release()
            return
        pairs = []
        for choice in sorted(self._leg.unfinished):
            own = {
                "first_choice": choice,
                "resumed_tokens": list(self._leg.tokens[choice]),
                "local_prefill_threshold": 0,
            }
            leg = replace(
                request, params=replace(request.params, num_choices=1), room=Room(self._node.address, number())
            )
            for node, source in ((self._node, request.id), (self._target, None)):
                pairs.append(
                    (
                        replace(
                            leg,
                            id=number(),
                            migration=MigrationSpec(self._whole, source),
                            is_sender=source is not None,
                            **own,
                        ),
                        node,
                    )
                )
        self.pending = [Crossing(leg, node, self) for leg, node in pairs]
        self._cluster.crossings += self.pending
        for leg in list(self.pending):
            if leg.node is self._node:
                leg.node.handle_command(leg.request)
            else:
                leg.node.post(self._world.latency(), leg.node.handle_command, leg.request)

    def _release(self, legs=()):
        for leg in legs:
            _cancel(leg)
        if self._hold is not None and self._node.legs.pop(self._hold, None):
            self._node.handle_command(Cancel(self._hold))
            # Recurrent state changes in place, and does not wait for a write whose attempt can no longer commit.
            for sequence in self._node.core.scheduler.sequences_of(self._leg.request.id):
                slot = sequence.page_tables.get(CacheGroup.RECURRENT)
                for source in self._node.pool.sources.values() if slot else ():
                    source -= set(self._node.pool.page(CacheGroup.RECURRENT, *slot.pages))
        self._leg.departure = None


def _cancel(leg):
    leg.node.handle_command(Cancel(leg.request.id))
