"""A simulated cluster under --auto-balance, with the balancer's own rules and the workers' own moves."""

from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from pdserve.planner.cluster import Cluster, Flight, Setting, Split
from pdserve.planner.node import Node
from pdserve.protocol import Cancel, Hold, Switch
from pdserve.request import Cue, Failed, Move, Room
from router import health
from router.balance import READ_SECONDS, Balance, Rules
from router.placement import Placement
from router.policy import Role
from router.worker import Worker


@dataclass
class _Past:
    """Of a worker."""

    worker: Worker
    busy: float = 0.0  # at the last reading
    switches: int = 0
    switched: float = 0.0
    leaving: deque[Flight] = field(default_factory=deque)  # the first is on its way


class Balanced(Cluster):
    """A request moves whole while it is paused, where a real one is copied first. So its pause is too long here."""

    def __init__(self, setting: Setting, split: Split, rules: Rules) -> None:
        super().__init__(setting, split)
        self._balance, self._pasts = Balance(rules), {node: _Past(worker) for worker, node in self.nodes.items()}
        self._holds: set[int] = set()
        self._moves: dict[int, tuple[Node, int, Placement]] = {}  # by the receiving leg: its source, hold and heir
        self.history: list[tuple[float, Role, int, str]] = []  # when, to which role, how many, and why
        self.clock.after(READ_SECONDS, self._read)

    def cued(self, node: Node, cue: Cue | Failed) -> None:
        self.clock.after(0, self._follow, node, cue)

    def _read(self) -> None:
        verdict = self._balance.decide([self._health(node, past) for node, past in self._pasts.items()], self.clock.now)
        if verdict.role is not None:
            self.history.append((self.clock.now, verdict.role, len(verdict.chosen), verdict.reason))
            for node, past in map([*self._pasts.items()].__getitem__, verdict.chosen):
                past.worker.role, past.switches, past.switched = verdict.role, past.switches + 1, self.clock.now
                self.placer.forget(past.worker)
                past.worker.changed()
                node.command(Switch(verdict.role))
        self.clock.after(READ_SECONDS, self._read)

    def _health(self, node: Node, past: _Past) -> health.Health:
        node.tick()
        load, worker, busy, past.busy = node.core.load(), past.worker, node.busy - past.busy, node.busy
        return health.Health(
            role=worker.role,
            incarnation=worker.url,
            max_running=worker.max_running,
            pool_tokens=worker.pool_tokens,
            waiting_tokens=load.waiting_tokens,
            blocked_tokens=load.blocked_tokens,
            running=load.requests - load.waiting,
            pool_use=load.pool_use,
            prefill_rate=node.prefill_rate,
            busy=busy / READ_SECONDS,
            seconds_per_token=node.step_seconds * (load.requests > load.waiting),
            switches=past.switches,
            switch=health.Switch(self.clock.now - past.switched, "") if past.switches else None,
        )

    def _follow(self, node: Node, cue: Cue | Failed) -> None:
        past, flight = self._pasts[node], self.flights.get(cue.request)
        if cue.request in self._holds:
            self._holds.remove(cue.request)
            self._cross(node, cue.request)
        elif cue.request in self._moves and (isinstance(cue, Failed) or cue.kind == "moved"):
            self._arrived(cue.request, moved=isinstance(cue, Cue))
        elif flight is not None:
            unwanted = (cue.request == flight.sender) != (past.worker.role == "prefill")
            if flight.sample.first_token is None and (isinstance(cue, Failed) or (unwanted and cue.kind == "queued")):
                self.requeue(flight)
            elif unwanted and cue.request != flight.sender and flight not in past.leaving:
                past.leaving.append(flight)
                if len(past.leaving) == 1:
                    self._hold(node)

    def _hold(self, node: Node) -> None:
        if leaving := self._pasts[node].leaving:
            self._holds.add(hold := next(self.ids))
            node.command(Hold(hold, [leaving[0].request.id]))

    def _cross(self, node: Node, hold: int) -> None:
        past = self._pasts[node]
        request, job = past.leaving[0].request, past.leaving[0].job
        tokens = sum(sequence.generated for sequence in node.core.scheduler.of_request(request.id))
        if not (tokens and past.worker.role == "prefill" and (heir := self.placer.successor(job, past.worker))):
            self._next(node, hold)
            return
        number = next(self.ids)
        leg = replace(request, id=number, room=Room(node.address, number), resumed=[0] * tokens, move=Move(True))
        self._moves[number] = node, hold, heir
        node.command(replace(leg, id=next(self.ids), move=Move(True, request.id), sends=True))
        self.nodes[heir.decode].command(leg)

    def _arrived(self, leg: int, *, moved: bool) -> None:
        node, hold, heir = self._moves.pop(leg)
        flight = self._pasts[node].leaving[0]
        if moved:
            self.flights[leg] = self.flights.pop(flight.request.id)
            node.command(Cancel(flight.request.id))
            flight.placement.close()
            flight.placement, flight.request = heir, replace(flight.request, id=leg)
        else:
            heir.close()
        self._next(node, hold)

    def _next(self, node: Node, hold: int) -> None:
        node.command(Cancel(hold))
        self._pasts[node].leaving.popleft()
        self._hold(node)
