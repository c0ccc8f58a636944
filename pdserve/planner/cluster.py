"""One simulated run: the balancer's own placement, in front of simulated workers."""

import copy
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from pdserve.ipc.messages import Cancel
from pdserve.ipc.request import Address, EngineOutput, EngineRequest, MigrationEvent, RequestFailed, Room
from pdserve.loadgen import sweep
from pdserve.loadgen.results import BenchRun, RequestTiming, Slo
from pdserve.loadgen.workload import BenchRequest, rate_of
from pdserve.planner.clock import SimulatedClock
from pdserve.planner.profile import LinkProfile, WorkerProfile
from pdserve.planner.simulated_worker import NO_DEADLINE, SimulatedWorker, SimulatedWorld
from pdserve.planner.traffic import SimulatedTraffic
from pdserve.sampling.params import SamplingParams
from pdserve.state.layout import CacheGroup
from router.policy.placement import Placement, Placer, RoutingInput
from router.protocol.health import Role
from router.settings import DEFAULT_POLICY, RouterSettings
from router.workers.models import ModelIndex
from router.workers.worker import Worker

STARVED = 0.1  # of a prefill worker's time


class RolePool(NamedTuple):
    workers: int
    size: WorkerProfile
    chunk: int


class ClusterSplit(NamedTuple):
    """Without prefill workers, the others are colocated."""

    prefill: RolePool | None
    decode: RolePool

    @property
    def pools(self) -> dict[Role, RolePool]:
        return {"decode": self.decode} if self.prefill is None else {"prefill": self.prefill, "decode": self.decode}

    @property
    def devices(self) -> int:
        return sum(side.workers * side.size.devices for side in self.pools.values())


class SimulationSetup(NamedTuple):
    """What all the runs of a plan share."""

    traffic: SimulatedTraffic
    limits: Slo
    link: LinkProfile
    context: int
    policy: str = DEFAULT_POLICY


class SimulationResult(NamedTuple):
    run: BenchRun | None  # None if it was given up
    bottleneck: Role  # the role that more workers would have helped
    sent_bytes: int
    prefill_seconds: float  # for which prefill workers computed, all together

    @property
    def passes(self) -> bool:
        return self.run is not None and sweep.passes(self.run)


@dataclass(eq=False)
class SimulatedRequest:
    """A request that is open."""

    item: BenchRequest
    job: RoutingInput
    sample: RequestTiming
    placement: Placement
    request: EngineRequest  # as the worker that answers has it
    sender: int | None = None  # the id of its other leg


class SimulatedCluster:
    def __init__(self, setting: SimulationSetup, split: ClusterSplit) -> None:
        self.clock, self._setting, self.ids = SimulatedClock(), setting, count()
        self._world = SimulatedWorld(self.clock, setting.link, self._hear, {})
        self.nodes: dict[Worker, SimulatedWorker] = {}
        roster = ModelIndex(known := dict[str, Worker](), strict_roles=False, complete=True)
        for role, (workers, size, chunk) in split.pools.items():
            layout = setting.traffic.layout(size)
            for name in (f"{role} {number}" for number in range(workers)):
                worker = known[name] = Worker(role, name, None, roster.invalidate, status="ok")
                worker.pool_tokens, worker.max_running = (
                    layout.pages[CacheGroup.FULL] * layout.page_size,
                    size.max_running,
                )
                node = SimulatedWorker(self._world, Address(name, 0), size, layout, chunk)
                self.nodes[worker] = self._world.workers[node.address] = node
        policies: dict[Role, str] = {"prefill": setting.policy, "decode": setting.policy}
        self.placer = Placer(roster, RouterSettings(NO_DEADLINE, NO_DEADLINE, random_seed=0, policies=policies))
        self.flights: dict[int, SimulatedRequest] = {}  # by the ids of their legs
        self._servers = 1 if split.prefill is None else 3  # that a request passes: the balancer and two workers
        self.open = 0  # requests that have not ended, whether or not they have come
        self._late = self._slow = self._refused = 0
        self._tolerated = 0.0

    def run(self, items: list[BenchRequest], needed: float = 0) -> SimulationResult:
        """These are the traffic's items, at any pace. It gives up once the `needed` share cannot meet the limits."""
        samples = [
            RequestTiming(item.due, input_tokens=item.input_tokens, output_tokens=item.output_tokens) for item in items
        ]
        self.open = len(items)
        self._tolerated = len(items) * (1 - needed) + 1e-9
        delay = self._servers * max(node.size.costs.per_request for node in self.nodes.values())
        for item, job, sample in zip(items, self._setting.traffic.routing_inputs, samples, strict=True):
            self.clock.at(item.due + delay, self._arrive, item, copy.copy(job), sample)
        self.clock.run()
        senders, run = [node for worker, node in self.nodes.items() if worker.role == "prefill"], None
        if not self._hopeless:
            assert not self.open, "the simulated cluster hangs"
            run = BenchRun(rate_of(items), max(sample.start + sample.end for sample in samples), samples)
            run.summary = run.summarize(self._setting.limits)
        starved = sum(node.starved_seconds for node in senders) > STARVED * self.clock.now * len(senders)
        short: Role = "decode" if starved or self._slow > self._late else "prefill"
        return SimulationResult(run, short, self._world.sent_bytes, sum(node.busy_seconds for node in senders))

    def requeue(self, flight: SimulatedRequest) -> None:
        """Before its first token."""
        placement = flight.placement
        for worker, leg in ((placement.prefill, flight.sender), (placement.decode, flight.request.id)):
            if worker is not None and leg is not None:
                self.flights.pop(leg, None)
                self.clock.after(0, self.nodes[worker].handle_command, Cancel(leg))
        placement.close()
        self._send(flight.item, flight.job, flight.sample)

    def cued(self, node: SimulatedWorker, cue: MigrationEvent | RequestFailed) -> None:
        """Only workers that switch roles give such news."""
        raise AssertionError(cue)

    def _arrive(self, item: BenchRequest, job: RoutingInput, sample: RequestTiming) -> None:
        if (limit := self._setting.limits.ttft_ms) is not None:
            self.clock.at(max(self.clock.now, sample.start + limit / 1000), self._check_first_token, sample)
        self._send(item, job, sample)

    def _send(self, item: BenchRequest, job: RoutingInput, sample: RequestTiming) -> None:
        placement = self.placer.place(job)
        assert placement is not None
        sender, answerer = placement.prefill and self.nodes[placement.prefill], self.nodes[placement.decode]
        length = sample.input_tokens + sample.output_tokens
        needs = [(answerer, length), *([(sender, sample.input_tokens + 1)] if sender else [])]
        if length > self._setting.context or not all(node.can_hold(tokens) for node, tokens in needs):
            sample.error = "it is longer than a worker's context or pool"
            self._end(placement, sample)
            return
        number, tokens = next(self.ids), self._setting.traffic.tokens(item)
        room = Room(sender.address, number) if sender else None
        request = EngineRequest(number, tokens, SamplingParams(item.output_tokens), 0, room)
        flight = self.flights[number] = SimulatedRequest(item, job, sample, placement, request)
        if sender:
            flight.sender = leg = next(self.ids)
            self.flights[leg] = flight
            self.clock.after(0, sender.handle_command, replace(request, id=leg, is_sender=True))
        self.clock.after(0, answerer.handle_command, request)

    def _hear(self, node: SimulatedWorker, news: EngineOutput) -> None:
        if isinstance(news, MigrationEvent | RequestFailed):
            self.cued(node, news)
        elif (flight := self.flights.get(news.request_id)) is not None:
            sample = flight.sample
            if sample.first_token is None and news.request_id == flight.request.id:
                sample.first_token = self.clock.now - sample.start
                flight.placement.end_prefill()
            if news.finish_reason and self.flights.pop(news.request_id).request.id == news.request_id:
                self._end(flight.placement, sample)

    def _check_first_token(self, sample: RequestTiming) -> None:
        if sample.first_token is None and sample.error is None:
            self._late += 1
            self._judge()

    def _end(self, placement: Placement, sample: RequestTiming) -> None:
        placement.close()
        sample.end, self.open, limits = self.clock.now - sample.start, self.open - 1, self._setting.limits
        self._refused += sample.error is not None
        self._slow += not limits.met_by(sample) and Slo(limits.ttft_ms).met_by(sample)
        self._judge()

    @property
    def _hopeless(self) -> bool:
        return self._late + self._slow + self._refused > self._tolerated

    def _judge(self) -> None:
        if not self.open or self._hopeless:
            self.clock.stop()
