"""One simulated run: the balancer's own placement, in front of simulated workers."""

import copy
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from pdserve.config import Address
from pdserve.ipc.messages import Cancel
from pdserve.ipc.request import EngineOutput, EngineRequest, MigrationEvent, RequestFailed, Room
from pdserve.loadgen import sweep
from pdserve.loadgen.results import BenchRun, RequestTiming, Slo
from pdserve.loadgen.workload import BenchRequest, rate_of
from pdserve.planner.clock import SimulatedClock
from pdserve.planner.profile import LinkProfile, WorkerProfile
from pdserve.planner.simulated_worker import NO_DEADLINE, SimulatedWorker, SimulatedWorld
from pdserve.planner.speculation import SpeculationModel
from pdserve.planner.traffic import SimulatedTraffic
from pdserve.sampling.params import SamplingParams
from pdserve.state.layout import CacheGroup
from router.policy.placement import Placement, Placer, RoutingInput
from router.protocol.health import OK, ROLES, Role
from router.settings import DEFAULT_POLICY, RouterSettings
from router.workers.models import ModelIndex
from router.workers.worker import Worker

STARVED_FRACTION = 0.1  # of their time. Prefill workers that wait this long for room show that decode is short.


class RolePool(NamedTuple):
    """The workers of one role, which are all alike."""

    workers: int
    size: WorkerProfile
    chunk: int  # prompt tokens in a step


class ClusterSplit(NamedTuple):
    """How a cluster is divided between the roles. Without prefill workers, the others are colocated."""

    prefill: RolePool | None
    decode: RolePool

    @property
    def pools(self) -> dict[Role, RolePool]:
        return {"decode": self.decode} if self.prefill is None else {"prefill": self.prefill, "decode": self.decode}

    @property
    def devices(self) -> int:
        return sum(pool.workers * pool.size.devices for pool in self.pools.values())


class SimulationSetup(NamedTuple):
    """What all the runs of a plan share."""

    traffic: SimulatedTraffic
    limits: Slo
    link: LinkProfile
    context: int
    policy: str = DEFAULT_POLICY
    speculation: SpeculationModel | None = None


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
    """A request that is on its workers."""

    item: BenchRequest
    routing: RoutingInput
    timing: RequestTiming
    placement: Placement
    decode_request: EngineRequest  # as the worker that answers has it
    prefill_request_id: int | None = None


class SimulatedCluster:
    """Plays the balancer between a workload and simulated workers, for one run."""

    def __init__(self, setup: SimulationSetup, split: ClusterSplit) -> None:
        self.clock = SimulatedClock()
        self.workers: dict[Worker, SimulatedWorker] = {}  # by how the balancer knows each
        self._setup = setup
        self._world = SimulatedWorld(self.clock, setup.link, self._on_output, {}, setup.speculation)
        self._request_ids = count()
        self._requests: dict[int, SimulatedRequest] = {}  # by their ids on both their workers
        self._num_servers = 1 if split.prefill is None else 3  # that a request passes: the balancer and two workers

        workers_by_name: dict[str, Worker] = {}
        models = ModelIndex(workers_by_name, strict_roles=False, complete=True)
        for role, pool in split.pools.items():
            layout = setup.traffic.layout(pool.size)
            for number in range(pool.workers):
                name = f"{role} {number}"
                worker = workers_by_name[name] = Worker(role, name, None, models.invalidate, status=OK)
                worker.pool_tokens = layout.pages[CacheGroup.FULL] * layout.page_size
                worker.max_running = pool.size.max_running
                node = SimulatedWorker(self._world, Address(name, 0), pool.size, layout, pool.chunk)
                self.workers[worker] = self._world.workers[node.address] = node
        policies = dict.fromkeys(ROLES, setup.policy)
        self.placer = Placer(models, RouterSettings(NO_DEADLINE, NO_DEADLINE, random_seed=0, policies=policies))

        self._num_unfinished = 0  # whether or not they have arrived
        # The requests that have missed a limit.
        self._num_late = 0  # with their first token
        self._num_slow = 0  # with the rest
        self._num_refused = 0
        self._max_misses = 0.0

    def run(self, items: list[BenchRequest], needed: float = 0) -> SimulationResult:
        """Runs the traffic's items, at any pace. It gives up once the `needed` fraction cannot meet the limits."""
        timings = [
            RequestTiming(item.due, input_tokens=item.input_tokens, output_tokens=item.output_tokens) for item in items
        ]
        self._num_unfinished = len(items)
        self._max_misses = len(items) * (1 - needed) + 1e-9
        http_seconds = self._num_servers * max(node.size.costs.per_request for node in self.workers.values())
        for item, routing, timing in zip(items, self._setup.traffic.routing_inputs, timings, strict=True):
            self.clock.at(item.due + http_seconds, self._arrive, item, copy.copy(routing), timing)
        self.clock.run()

        run = None
        if not self._has_too_many_misses:
            assert not self._num_unfinished, "the simulated cluster hangs"
            run = BenchRun(rate_of(items), max(timing.start + timing.end for timing in timings), timings)
            run.summary = run.summarize(self._setup.limits)
        prefills = [node for worker, node in self.workers.items() if worker.role == "prefill"]
        starved = sum(node.starved_seconds for node in prefills) > STARVED_FRACTION * self.clock.now * len(prefills)
        bottleneck: Role = "decode" if starved or self._num_slow > self._num_late else "prefill"
        return SimulationResult(run, bottleneck, self._world.sent_bytes, sum(node.busy_seconds for node in prefills))

    def _arrive(self, item: BenchRequest, routing: RoutingInput, timing: RequestTiming) -> None:
        ttft_ms = self._setup.limits.ttft_ms
        if ttft_ms is not None:
            self.clock.at(max(self.clock.now, timing.start + ttft_ms / 1000), self._check_first_token, timing)
        self._send(item, routing, timing)

    def _send(self, item: BenchRequest, routing: RoutingInput, timing: RequestTiming) -> None:
        """Places a request, and gives it to its workers."""
        placement = self.placer.place(routing)
        assert placement is not None
        prefill = None if placement.prefill is None else self.workers[placement.prefill]
        decode = self.workers[placement.decode]
        length = timing.input_tokens + timing.output_tokens
        fits_prefill = prefill is None or prefill.can_hold(timing.input_tokens + 1)
        if length > self._setup.context or not fits_prefill or not decode.can_hold(length):
            timing.error = "it is longer than a worker's context or pool"
            self._finish(placement, timing)
            return

        decode_id = next(self._request_ids)
        room = None if prefill is None else Room(prefill.address, decode_id)
        prompt = self._setup.traffic.tokens(item)
        decode_request = EngineRequest(decode_id, prompt, SamplingParams(item.output_tokens), 0, room)
        request = self._requests[decode_id] = SimulatedRequest(item, routing, timing, placement, decode_request)
        if prefill is not None:
            prefill_id = request.prefill_request_id = next(self._request_ids)
            self._requests[prefill_id] = request
            self.clock.after(0, prefill.handle_command, replace(decode_request, id=prefill_id, is_sender=True))
        self.clock.after(0, decode.handle_command, decode_request)

    def _requeue(self, request: SimulatedRequest) -> None:
        """Takes a request that has no token yet from its workers, and places it again."""
        placement = request.placement
        legs = ((placement.prefill, request.prefill_request_id), (placement.decode, request.decode_request.id))
        for worker, request_id in legs:
            if worker is not None and request_id is not None:
                self._requests.pop(request_id, None)
                self.clock.after(0, self.workers[worker].handle_command, Cancel(request_id))
        placement.close()
        self._send(request.item, request.routing, request.timing)

    def _on_output(self, node: SimulatedWorker, output: EngineOutput) -> None:
        if isinstance(output, MigrationEvent | RequestFailed):
            self._on_migration_event(node, output)
            return
        request = self._requests.get(output.request_id)
        if request is None:
            return
        from_decode = output.request_id == request.decode_request.id
        if from_decode and request.timing.first_token is None:
            request.timing.first_token = self.clock.now - request.timing.start
            request.placement.end_prefill()
        if output.finish_reason:
            del self._requests[output.request_id]
            if from_decode:
                self._finish(request.placement, request.timing)

    def _on_migration_event(self, node: SimulatedWorker, event: MigrationEvent | RequestFailed) -> None:
        """Only workers that switch roles have such outputs."""
        raise AssertionError(event)

    def _check_first_token(self, timing: RequestTiming) -> None:
        if timing.first_token is None and timing.error is None:
            self._num_late += 1
            self._stop_if_decided()

    def _finish(self, placement: Placement, timing: RequestTiming) -> None:
        placement.close()
        timing.end = self.clock.now - timing.start
        self._num_unfinished -= 1
        limits = self._setup.limits
        if timing.error is not None:
            self._num_refused += 1
        if not limits.met_by(timing) and Slo(limits.ttft_ms).met_by(timing):
            self._num_slow += 1
        self._stop_if_decided()

    @property
    def _has_too_many_misses(self) -> bool:
        return self._num_late + self._num_slow + self._num_refused > self._max_misses

    def _stop_if_decided(self) -> None:
        if not self._num_unfinished or self._has_too_many_misses:
            self.clock.stop()
