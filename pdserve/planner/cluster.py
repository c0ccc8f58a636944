"""One simulated run: the balancer's own placement, in front of simulated workers."""

import copy
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from pdserve.loadgen import sweep
from pdserve.loadgen.results import Limits, Run, Sample
from pdserve.loadgen.workload import Item, rate_of
from pdserve.planner.clock import Clock
from pdserve.planner.node import NO_DEADLINE, Node, World
from pdserve.planner.profile import Link, Size
from pdserve.planner.traffic import Traffic
from pdserve.protocol import Cancel
from pdserve.request import Address, Cue, Failed, News, Request, Room
from pdserve.sampling.params import SamplingParams
from pdserve.state.layout import Arena
from router.placement import Job, Placement, Placer
from router.policy import Role
from router.roster import Roster
from router.settings import POLICY, Settings
from router.worker import Worker

STARVED = 0.1  # of a prefill worker's time


class Side(NamedTuple):
    workers: int
    size: Size
    chunk: int


class Split(NamedTuple):
    """Without prefill workers, the others are colocated."""

    prefill: Side | None
    decode: Side

    @property
    def sides(self) -> dict[Role, Side]:
        return {"decode": self.decode} if self.prefill is None else {"prefill": self.prefill, "decode": self.decode}

    @property
    def devices(self) -> int:
        return sum(side.workers * side.size.devices for side in self.sides.values())


class Setting(NamedTuple):
    """What all the runs of a plan share."""

    traffic: Traffic
    limits: Limits
    link: Link
    context: int
    policy: str = POLICY


class Outcome(NamedTuple):
    run: Run | None  # None if it was given up
    short: Role  # the role that more workers would have helped
    sent_bytes: int
    prefill_seconds: float  # for which prefill workers computed, all together

    @property
    def passes(self) -> bool:
        return self.run is not None and sweep.passes(self.run)


@dataclass(eq=False)
class Flight:
    """A request that is open."""

    item: Item
    job: Job
    sample: Sample
    placement: Placement
    request: Request  # as the worker that answers has it
    sender: int | None = None  # the id of its other leg


class Cluster:
    def __init__(self, setting: Setting, split: Split) -> None:
        self.clock, self._setting, self.ids = Clock(), setting, count()
        self._world = World(self.clock, setting.link, self._hear, {})
        self.nodes: dict[Worker, Node] = {}
        roster = Roster(known := dict[str, Worker](), strict=False, whole=True)
        for role, (workers, size, chunk) in split.sides.items():
            layout = setting.traffic.layout(size)
            for name in (f"{role} {number}" for number in range(workers)):
                worker = known[name] = Worker(role, name, None, roster.changed, status="ok")
                worker.pool_tokens, worker.max_running = layout.pages[Arena.FULL] * layout.page_size, size.max_running
                node = Node(self._world, Address(name, 0), size, layout, chunk)
                self.nodes[worker] = self._world.nodes[node.address] = node
        policies: dict[Role, str] = {"prefill": setting.policy, "decode": setting.policy}
        self.placer = Placer(roster, Settings(NO_DEADLINE, NO_DEADLINE, random_seed=0, policies=policies))
        self.flights: dict[int, Flight] = {}  # by the ids of their legs
        self._servers = 1 if split.prefill is None else 3  # that a request passes: the balancer and two workers
        self.open = 0  # requests that have not ended, whether or not they have come
        self._late = self._slow = self._refused = 0
        self._tolerated = 0.0

    def run(self, items: list[Item], needed: float = 0) -> Outcome:
        """These are the traffic's items, at any pace. It gives up once the `needed` share cannot meet the limits."""
        samples = [Sample(item.due, input_tokens=item.input_tokens, output_tokens=item.output_tokens) for item in items]
        self.open = len(items)
        self._tolerated = len(items) * (1 - needed) + 1e-9
        delay = self._servers * max(node.size.costs.per_request for node in self.nodes.values())
        for item, job, sample in zip(items, self._setting.traffic.jobs, samples, strict=True):
            self.clock.at(item.due + delay, self._arrive, item, copy.copy(job), sample)
        self.clock.run()
        senders, run = [node for worker, node in self.nodes.items() if worker.role == "prefill"], None
        if not self._hopeless:
            assert not self.open, "the simulated cluster hangs"
            run = Run(rate_of(items), max(sample.start + sample.end for sample in samples), samples)
            run.summary = run.figures(self._setting.limits)
        starved = sum(node.starved for node in senders) > STARVED * self.clock.now * len(senders)
        short: Role = "decode" if starved or self._slow > self._late else "prefill"
        return Outcome(run, short, self._world.sent_bytes, sum(node.busy for node in senders))

    def requeue(self, flight: Flight) -> None:
        """Before its first token."""
        placement = flight.placement
        for worker, leg in ((placement.prefill, flight.sender), (placement.decode, flight.request.id)):
            if worker is not None and leg is not None:
                self.flights.pop(leg, None)
                self.clock.after(0, self.nodes[worker].command, Cancel(leg))
        placement.close()
        self._send(flight.item, flight.job, flight.sample)

    def cued(self, node: Node, cue: Cue | Failed) -> None:
        """Only workers that switch roles give such news."""
        raise AssertionError(cue)

    def _arrive(self, item: Item, job: Job, sample: Sample) -> None:
        if (limit := self._setting.limits.ttft_ms) is not None:
            self.clock.at(max(self.clock.now, sample.start + limit / 1000), self._check_first_token, sample)
        self._send(item, job, sample)

    def _send(self, item: Item, job: Job, sample: Sample) -> None:
        placement = self.placer.place(job)
        assert placement is not None
        sender, answerer = placement.prefill and self.nodes[placement.prefill], self.nodes[placement.decode]
        length = sample.input_tokens + sample.output_tokens
        needs = [(answerer, length), *([(sender, sample.input_tokens + 1)] if sender else [])]
        if length > self._setting.context or not all(node.holds(tokens) for node, tokens in needs):
            sample.error = "it is longer than a worker's context or pool"
            self._end(placement, sample)
            return
        number, tokens = next(self.ids), self._setting.traffic.tokens(item)
        room = Room(sender.address, number) if sender else None
        request = Request(number, tokens, SamplingParams(item.output_tokens), 0, room)
        flight = self.flights[number] = Flight(item, job, sample, placement, request)
        if sender:
            flight.sender = leg = next(self.ids)
            self.flights[leg] = flight
            self.clock.after(0, sender.command, replace(request, id=leg, sends=True))
        self.clock.after(0, answerer.command, request)

    def _hear(self, node: Node, news: News) -> None:
        if isinstance(news, Cue | Failed):
            self.cued(node, news)
        elif (flight := self.flights.get(news.request)) is not None:
            sample = flight.sample
            if sample.first_token is None and news.request == flight.request.id:
                sample.first_token = self.clock.now - sample.start
                flight.placement.prefilled()
            if news.finish and self.flights.pop(news.request).request.id == news.request:
                self._end(flight.placement, sample)

    def _check_first_token(self, sample: Sample) -> None:
        if sample.first_token is None and sample.error is None:
            self._late += 1
            self._judge()

    def _end(self, placement: Placement, sample: Sample) -> None:
        placement.close()
        sample.end, self.open, limits = self.clock.now - sample.start, self.open - 1, self._setting.limits
        self._refused += sample.error is not None
        self._slow += not limits.met_by(sample) and Limits(limits.ttft_ms).met_by(sample)
        self._judge()

    @property
    def _hopeless(self) -> bool:
        return self._late + self._slow + self._refused > self._tolerated

    def _judge(self) -> None:
        if not self.open or self._hopeless:
            self.clock.stop()
