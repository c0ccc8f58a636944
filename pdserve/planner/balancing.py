"""A simulated cluster under --auto-balance, with the balancer's own rules and the workers' own moves."""

from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from pdserve.ipc.messages import Cancel, Pause, SwitchRole
from pdserve.ipc.request import MigrationEvent, MigrationSpec, RequestFailed, Room
from pdserve.planner.cluster import ClusterSplit, SimulatedCluster, SimulatedRequest, SimulationSetup
from pdserve.planner.simulated_worker import SimulatedWorker
from router.autobalance.rules import READ_SECONDS, AutoBalanceSettings, RoleBalancer
from router.policy.placement import Placement
from router.protocol import health
from router.protocol.health import Role
from router.workers.worker import Worker


@dataclass
class _WorkerHistory:
    """Of a worker."""

    worker: Worker
    busy: float = 0.0  # at the last reading
    switches: int = 0
    switched: float = 0.0
    leaving: deque[SimulatedRequest] = field(default_factory=deque)  # the first is on its way


class AutoBalancedCluster(SimulatedCluster):
    """A request moves whole while it is paused, where a real one is copied first. So its pause is too long here."""

    def __init__(self, setting: SimulationSetup, split: ClusterSplit, rules: AutoBalanceSettings) -> None:
        super().__init__(setting, split)
        self._balance, self._pasts = (
            RoleBalancer(rules),
            {node: _WorkerHistory(worker) for worker, node in self.nodes.items()},
        )
        self._holds: set[int] = set()
        self._moves: dict[
            int, tuple[SimulatedWorker, int, Placement]
        ] = {}  # by the receiving leg: its source, hold and heir
        self.history: list[tuple[float, Role, int, str]] = []  # when, to which role, how many, and why
        self.clock.after(READ_SECONDS, self._read)

    def cued(self, node: SimulatedWorker, cue: MigrationEvent | RequestFailed) -> None:
        self.clock.after(0, self._follow, node, cue)

    def _read(self) -> None:
        verdict = self._balance.decide([self._health(node, past) for node, past in self._pasts.items()], self.clock.now)
        if verdict.role is not None:
            self.history.append((self.clock.now, verdict.role, len(verdict.chosen), verdict.reason))
            for node, past in map([*self._pasts.items()].__getitem__, verdict.chosen):
                past.worker.role, past.switches, past.switched = verdict.role, past.switches + 1, self.clock.now
                self.placer.forget(past.worker)
                past.worker.on_change()
                node.handle_command(SwitchRole(verdict.role))
        self.clock.after(READ_SECONDS, self._read)

    def _health(self, node: SimulatedWorker, past: _WorkerHistory) -> health.HealthReport:
        node.tick()
        load, worker, busy, past.busy = node.core.load(), past.worker, node.busy_seconds - past.busy, node.busy_seconds
        return health.HealthReport(
            role=worker.role,
            incarnation=worker.url,
            max_running=worker.max_running,
            pool_tokens=worker.pool_tokens,
            waiting_tokens=load.num_waiting_tokens,
            blocked_tokens=load.num_blocked_tokens,
            running=load.num_requests - load.num_waiting,
            pool_use=load.pool_usage,
            prefill_rate=node.prefill_rate,
            busy=busy / READ_SECONDS,
            seconds_per_token=node.step_seconds * (load.num_requests > load.num_waiting),
            switches=past.switches,
            switch=health.LastRoleSwitch(self.clock.now - past.switched, "") if past.switches else None,
        )

    def _follow(self, node: SimulatedWorker, cue: MigrationEvent | RequestFailed) -> None:
        past, flight = self._pasts[node], self.flights.get(cue.request_id)
        if cue.request_id in self._holds:
            self._holds.remove(cue.request_id)
            self._cross(node, cue.request_id)
        elif cue.request_id in self._moves and (isinstance(cue, RequestFailed) or cue.kind == "moved"):
            self._arrived(cue.request_id, moved=isinstance(cue, MigrationEvent))
        elif flight is not None:
            unwanted = (cue.request_id == flight.sender) != (past.worker.role == "prefill")
            if flight.sample.first_token is None and (
                isinstance(cue, RequestFailed) or (unwanted and cue.kind == "queued")
            ):
                self.requeue(flight)
            elif unwanted and cue.request_id != flight.sender and flight not in past.leaving:
                past.leaving.append(flight)
                if len(past.leaving) == 1:
                    self._hold(node)

    def _hold(self, node: SimulatedWorker) -> None:
        if leaving := self._pasts[node].leaving:
            self._holds.add(hold := next(self.ids))
            node.handle_command(Pause(hold, [leaving[0].request.id]))

    def _cross(self, node: SimulatedWorker, hold: int) -> None:
        past = self._pasts[node]
        request, job = past.leaving[0].request, past.leaving[0].job
        tokens = sum(sequence.num_output_tokens for sequence in node.core.scheduler.sequences_of(request.id))
        if not (tokens and past.worker.role == "prefill" and (heir := self.placer.place_migration(job, past.worker))):
            self._next(node, hold)
            return
        number = next(self.ids)
        leg = replace(
            request,
            id=number,
            room=Room(node.address, number),
            resumed_tokens=[0] * tokens,
            migration=MigrationSpec(True),
        )
        self._moves[number] = node, hold, heir
        node.handle_command(replace(leg, id=next(self.ids), migration=MigrationSpec(True, request.id), is_sender=True))
        self.nodes[heir.decode].handle_command(leg)

    def _arrived(self, leg: int, *, moved: bool) -> None:
        node, hold, heir = self._moves.pop(leg)
        flight = self._pasts[node].leaving[0]
        if moved:
            self.flights[leg] = self.flights.pop(flight.request.id)
            node.handle_command(Cancel(flight.request.id))
            flight.placement.close()
            flight.placement, flight.request = heir, replace(flight.request, id=leg)
        else:
            heir.close()
        self._next(node, hold)

    def _next(self, node: SimulatedWorker, hold: int) -> None:
        node.handle_command(Cancel(hold))
        self._pasts[node].leaving.popleft()
        self._hold(node)
