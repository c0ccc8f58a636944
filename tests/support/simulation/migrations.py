"""Migrates a running request as a draining worker and a balancer do: copy, pause, cutover, and hang up."""

from msgspec.structs import replace

from pdserve.ipc.messages import Cancel, Pause
from pdserve.ipc.request import MigrationSpec, Room
from pdserve.state.layout import CacheGroup
from tests.support.simulation.drafter import hidden_cells
from tests.support.simulation.legs import Leg


class MigrationLeg(Leg):
    """One side of a copy or a cutover. Only a cutover's receiver goes on to get tokens."""

    def __init__(self, request, node, migration):
        super().__init__(request, node, None)
        self._migration = migration

    def on_migration_event(self, _):
        if not self.request.migration.is_cutover or self.request.migration.source_request_id is not None:
            self.stop(self.request.first_choice)
        self._migration.leg_done(self)

    def fail(self, failure):
        super().fail(failure)
        if self in self._migration.pending:
            self._migration.give_up()


class SimulatedMigration:
    """One try at migrating one request. Among its worker's legs, it also stands for its Pause command."""

    migration = None

    def __init__(self, cluster, leg):
        self._cluster, self._world, self._leg, self._node = cluster, cluster.world, leg, leg.node
        self._target = self._world.random.choice([node for node in cluster.nodes.values() if node is not leg.node])
        self.pending, self._pause_id, self._is_cutover = [], None, False
        leg.migration = self
        self._node.post(self._world.latency(), self._start_handovers)

    def on_migration_event(self, _):
        self._is_cutover = True
        self._node.post(self._world.latency(), self._start_handovers)

    def fail(self, _):
        """Its worker has died during the pause."""
        del self._node.legs[self._pause_id]

    def leg_done(self, leg):
        if leg not in self.pending:
            return
        self.pending.remove(leg)
        if self.pending:
            return
        if self._is_cutover:
            self._world.outcomes["migrations"] += 1
            if self._world.roll() < 0.7:  # otherwise the balancer has not heard, and both workers go on
                self._node.post(self._world.latency(), self._node.handle_command, Cancel(self._leg.request.id))
            self._node.post(self._world.roll(), self._release)
        elif self._node.alive:
            self._pause_id = self._cluster.number()
            self._node.legs[self._pause_id] = self
            self._node.post(
                self._world.latency(), self._node.handle_command, Pause(self._pause_id, [self._leg.request.id])
            )

    def give_up(self):
        self._world.outcomes["cutovers given up" if self._is_cutover else "copies given up"] += 1
        legs, self.pending = self.pending, []
        for leg in legs:
            if leg.node is not self._node:
                leg.node.post(self._world.latency(), _cancel, leg)
        self._node.post(self._world.latency(), self._release, [leg for leg in legs if leg.node is self._node])

    def _start_handovers(self):
        request, number = self._leg.request, self._cluster.number
        if request.id not in self._node.legs or not self._target.alive or not all(self._leg.tokens.values()):
            self._release()
            return
        self.pending = []
        for choice in sorted(self._leg.unfinished):
            resumed = replace(
                request,
                params=replace(request.params, num_choices=1),
                room=Room(self._node.address, number()),
                first_choice=choice,
                resumed_tokens=list(self._leg.tokens[choice]),
                local_prefill_threshold=0,
            )
            for node, source in ((self._node, request.id), (self._target, None)):
                migration = MigrationSpec(self._is_cutover, source)
                side = replace(resumed, id=number(), migration=migration, is_sender=source is not None)
                self.pending.append(MigrationLeg(side, node, self))
        self._cluster.migration_legs += self.pending
        for leg in list(self.pending):
            if leg.node is self._node:
                leg.node.handle_command(leg.request)
            else:
                leg.node.post(self._world.latency(), leg.node.handle_command, leg.request)

    def _release(self, legs=()):
        for leg in legs:
            _cancel(leg)
        if self._pause_id is not None and self._node.legs.pop(self._pause_id, None):
            self._node.handle_command(Cancel(self._pause_id))
            # Recurrent and hidden states change in place, and wait for no write whose attempt can no longer commit.
            for sequence in self._node.core.scheduler.sequences_of(self._leg.request.id):
                table = sequence.page_tables.get(CacheGroup.RECURRENT)
                cells = self._node.pool.page(CacheGroup.RECURRENT, *table.pages) if table else []
                for source in self._node.pool.sources.values():
                    source -= {*cells, *hidden_cells(self._node.pool, sequence)}
        self._leg.migration = None


def _cancel(leg):
    leg.node.handle_command(Cancel(leg.request.id))
