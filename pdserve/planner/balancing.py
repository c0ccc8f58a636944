"""A simulated cluster under --auto-balance, with the balancer's own rules and the workers' own migrations."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from pdserve.ipc.messages import Cancel, Pause, SwitchRole
from pdserve.ipc.request import MigrationEvent, MigrationSpec, RequestFailed, Room
from pdserve.planner.cluster import ClusterSplit, SimulatedCluster, SimulatedRequest, SimulationSetup
from pdserve.planner.simulated_worker import SimulatedWorker
from router.autobalance.rules import READ_SECONDS, RoleBalancer
from router.policy.placement import Placement
from router.protocol.health import HealthReport, LastRoleSwitch, Role
from router.settings import AutoBalanceSettings
from router.workers.worker import Worker


@dataclass
class _WorkerHistory:
    """What a real worker's HTTP process would keep: its switches, and the requests that it has to migrate."""

    worker: Worker
    busy_seconds: float = 0.0  # at the last reading
    num_switches: int = 0
    switched_at: float = 0.0
    leaving: deque[SimulatedRequest] = field(default_factory=deque)  # the first is on its way


class _SimulatedMigration(NamedTuple):
    source: SimulatedWorker
    pause_id: int
    target: Placement


class AutoBalancedCluster(SimulatedCluster):
    """A cluster whose workers switch roles. Its migrations have no precopy, so their pauses are too long."""

    def __init__(self, setup: SimulationSetup, split: ClusterSplit, settings: AutoBalanceSettings) -> None:
        super().__init__(setup, split)
        self.switches: list[tuple[float, Role, int, str]] = []  # of switches: when, to which role, how many, and why
        self._balancer = RoleBalancer(settings)
        self._histories = {node: _WorkerHistory(worker) for worker, node in self.workers.items()}
        self._pause_ids: set[int] = set()  # of those that have yet to take effect
        self._migrations: dict[int, _SimulatedMigration] = {}  # by the request's id on the target
        self.clock.after(READ_SECONDS, self._balance)

    def _balance(self) -> None:
        nodes = list(self._histories)
        decision = self._balancer.decide([self._health(node) for node in nodes], self.clock.now)
        if decision.role is not None:
            self.switches.append((self.clock.now, decision.role, len(decision.chosen), decision.reason))
            for position in decision.chosen:
                self._switch_role(nodes[position], decision.role)
        self.clock.after(READ_SECONDS, self._balance)

    def _switch_role(self, node: SimulatedWorker, role: Role) -> None:
        history = self._histories[node]
        history.num_switches += 1
        history.switched_at = self.clock.now
        history.worker.role = role
        history.worker.on_change()
        self.placer.forget(history.worker)
        node.handle_command(SwitchRole(role))

    def _health(self, node: SimulatedWorker) -> HealthReport:
        """What the worker's /health would say. Its busy time is counted from the last call."""
        node.tick()
        history = self._histories[node]
        worker = history.worker
        busy_seconds = node.busy_seconds - history.busy_seconds
        history.busy_seconds = node.busy_seconds
        load = node.core.load()
        num_running = load.num_requests - load.num_waiting
        return HealthReport(
            role=worker.role,
            incarnation=worker.url,
            max_running=worker.max_running,
            pool_tokens=worker.pool_tokens,
            waiting_tokens=load.num_waiting_tokens,
            blocked_tokens=load.num_blocked_tokens,
            running=num_running,
            pool_use=load.pool_usage,
            prefill_rate=node.prefill_rate,
            busy=busy_seconds / READ_SECONDS,
            seconds_per_token=node.step_seconds if num_running > 0 else 0.0,
            switches=history.num_switches,
            switch=LastRoleSwitch(self.clock.now - history.switched_at, "") if history.num_switches else None,
        )

    # A worker that has switched gives up the requests of its old role, one migration at a time.

    def _on_migration_event(self, node: SimulatedWorker, event: MigrationEvent | RequestFailed) -> None:
        self.clock.after(0, self._act_on_event, node, event)

    def _act_on_event(self, node: SimulatedWorker, event: MigrationEvent | RequestFailed) -> None:
        request_id = event.request_id
        kind = "failed" if isinstance(event, RequestFailed) else event.kind
        if request_id in self._pause_ids:
            self._pause_ids.remove(request_id)
            self._start_migration(node, pause_id=request_id)
            return
        if request_id in self._migrations and kind in ("moved", "failed"):
            self._end_migration(request_id, succeeded=kind == "moved")
            return
        request = self._requests.get(request_id)
        if request is None:
            return

        history = self._histories[node]
        role_in_request = "prefill" if request_id == request.prefill_request_id else "decode"
        is_unwanted = role_in_request != history.worker.role
        if request.timing.first_token is None and (kind == "failed" or (is_unwanted and kind == "queued")):
            self._requeue(request)
        elif is_unwanted and role_in_request == "decode" and request not in history.leaving:
            history.leaving.append(request)
            if len(history.leaving) == 1:
                self._pause_first_leaving(node)

    def _pause_first_leaving(self, node: SimulatedWorker) -> None:
        leaving = self._histories[node].leaving
        if leaving:
            pause_id = next(self._request_ids)
            self._pause_ids.add(pause_id)
            node.handle_command(Pause(pause_id, [leaving[0].decode_request.id]))

    def _start_migration(self, source: SimulatedWorker, pause_id: int) -> None:
        """Hands the paused request over, unless it has ended, is wanted again, or has nowhere to go."""
        history = self._histories[source]
        running = history.leaving[0].decode_request
        num_tokens = sum(sequence.num_output_tokens for sequence in source.core.scheduler.sequences_of(running.id))
        target = None
        if num_tokens and history.worker.role == "prefill":
            target = self.placer.place_migration(history.leaving[0].routing, history.worker)
        if target is None:
            self._go_on_to_next(source, pause_id)
            return

        target_id = next(self._request_ids)
        receiving = replace(
            running,
            id=target_id,
            room=Room(source.address, target_id),
            resumed_tokens=[0] * num_tokens,
            migration=MigrationSpec(is_cutover=True),
        )
        from_running = MigrationSpec(is_cutover=True, source_request_id=running.id)
        sending = replace(receiving, id=next(self._request_ids), migration=from_running, is_sender=True)
        self._migrations[target_id] = _SimulatedMigration(source, pause_id, target)
        source.handle_command(sending)
        self.workers[target.decode].handle_command(receiving)

    def _end_migration(self, target_id: int, *, succeeded: bool) -> None:
        source, pause_id, target = self._migrations.pop(target_id)
        request = self._histories[source].leaving[0]
        if succeeded:
            source_id = request.decode_request.id
            self._requests[target_id] = self._requests.pop(source_id)
            source.handle_command(Cancel(source_id))
            request.placement.close()
            request.placement = target
            request.decode_request = replace(request.decode_request, id=target_id)
        else:
            target.close()
        self._go_on_to_next(source, pause_id)

    def _go_on_to_next(self, node: SimulatedWorker, pause_id: int) -> None:
        node.handle_command(Cancel(pause_id))
        self._histories[node].leaving.popleft()
        self._pause_first_leaving(node)
