"""One seed: requests under faults, then fresh ones without, and the checks after each."""

from itertools import count, product

from msgspec.structs import replace

from pdserve.config import Address
from pdserve.errors import Failure
from pdserve.ipc.messages import Cancel, Reject
from pdserve.ipc.request import EngineRequest, Room
from pdserve.sampling.params import SamplingParams
from tests.support.simulation.connection import Connection
from tests.support.simulation.drafter import NO_SPECULATION, SPECULATIONS
from tests.support.simulation.leaks import leaks
from tests.support.simulation.legs import Leg
from tests.support.simulation.model import KINDS, VOCAB, components
from tests.support.simulation.node import SMALLEST_POOL, Node
from tests.support.simulation.world import HEARTBEAT_SECONDS, World

PREFILLS = [Address("prefill", port) for port in (1, 2)]
DECODES = [Address("decode", port) for port in (1, 2)]
UNPAIRED, REJECTED = Failure(503, "cannot pair"), Failure(400, "rejected")

PATIENT = 2000.0
"""A deadline that outlasts all outages, so that only a leg that waits for nothing reaches it."""

HARMLESS = {"delay", "repeat", "stalled write", "stop string"}
"""Faults that by themselves must fail no request."""


class Simulation:
    def __init__(self, seed, *, faulty=True, requests=8, speculation=None):
        self.world, self._requests = World(seed, faulty), requests
        self.timeout = self.world.random.choice([0.4, 10.0, PATIENT, PATIENT]) if faulty else PATIENT
        self._skew = self.world.random.choice([0.5, 2, 4])  # of prompt lengths, towards short ones
        self.components = components(self.world.random.choice(KINDS))
        usual = self.world.draft_random.choice(SPECULATIONS)
        # In every other seed workers speculate, most of them alike.
        self.speculations = [NO_SPECULATION] if seed % 2 else [*[usual] * 20, *SPECULATIONS, NO_SPECULATION]
        if speculation is not None:
            self.speculations = [speculation]
        self.nodes, self.legs = {}, []
        self.number, self._incarnations, self.migration_legs = count().__next__, count(), []
        self._parted = set()  # pairs of addresses that could not always talk
        self._rooms, self._reused, self._first_tries = [], set(), set()
        for address in (*PREFILLS, *DECODES):
            self._boot(address)

    def run(self):
        """Raises at the first thing that is wrong."""
        self._storm()
        self._aftermath()
        return self

    def pair(self, receiver, address):
        world, sender = self.world, self.nodes[address]
        silent = sender.wakes > world.now + HEARTBEAT_SECONDS
        if silent or not sender.alive or world.strikes("failed pairing"):
            self._parted.add(frozenset((address, receiver.address)))
            delay = HEARTBEAT_SECONDS if silent else world.latency()
            receiver.post(delay, lambda: receiver.core.receiver.on_pairing_failed(address, UNPAIRED, world.now))
        else:
            receiver.core.receiver.on_paired(address, Connection(world, sender, receiver).inward, world.now)

    def restart(self, node):
        self._retire(node)
        self._parted.update(frozenset((node.address, other)) for other in self.nodes)
        self.world.after(self.world.random.choice([0.01, 5]) * self.world.roll(), self._boot, node.address)

    def retry(self, leg):
        """Some failed requests come once more, and so meet the pool as the failure left it."""
        world, request = self.world, leg.request
        if request.id in self._first_tries and world.roll() < (
            1 if leg.node.core.receiver.quarantine or any(leg.tokens.values()) else 0.1
        ):
            others = DECODES if leg.node.address in PREFILLS else PREFILLS
            delay, prefill = world.roll() * world.random.choice([0.1, 10]), world.random.choice(others)
            choice = world.random.choice(sorted(leg.unfinished))
            if leg.tokens[choice]:
                world.outcomes["requests resumed"] += 1
                request = replace(
                    request,
                    params=replace(request.params, num_choices=1),
                    first_choice=choice,
                    resumed_tokens=leg.tokens[choice],
                )
            world.after(delay, self._submit, prefill, leg.node.address, request)

    def _boot(self, address):
        self.nodes[address] = Node(self, address.host, address, str(next(self._incarnations)))

    def _retire(self, node):
        counts = node.core.scheduler.counts
        local = node.role == "prefill" or counts["local_prefills"] or self.world.faults["swapped roles"]
        assert local or not counts["prefill_tokens"], "a decode worker computed a prompt"
        self.world.outcomes["preemptions"] += counts["preemptions"]
        self.world.outcomes["drafts accepted"] += counts["spec_accepted_tokens"]
        self.world.outcomes["drafts rejected"] += counts["spec_draft_tokens"] - counts["spec_accepted_tokens"]
        self.world.outcomes["failed checksums"] += counts["transfer_corruptions"]

    def _storm(self):
        world, pick = self.world, self.world.random.choice
        waves = [0, 0, world.roll() * pick([0.1, 1, 10, 50])]
        batches = [None, None, self.number(), self.number()]
        for _ in range(self._requests):
            params = SamplingParams(pick([1, 3, 10, 10]), num_choices=pick([1, 1, 1, 3]))
            pair = (pick(PREFILLS), pick(DECODES))[:: -1 if world.strikes("swapped roles") else 1]
            request = EngineRequest(0, self._prompt(), params, self.number(), priority=pick([0, 0, 0, 1, -1]))
            request = replace(
                request, local_prefill_threshold=20 * world.strikes("local prefill"), first_in_group=pick(batches)
            )
            if self.speculations != [NO_SPECULATION] and params.max_new_tokens == 10:  # drafts end it too soon
                max_new_tokens = min(25, SMALLEST_POOL - len(request.prompt))
                request = replace(request, params=replace(params, max_new_tokens=max_new_tokens))
            world.after(pick(waves) + world.roll() * 0.03, self._first_try, *pair, request)
        if world.roll() < 0.2:
            blank = EngineRequest(self.number(), self._prompt(), SamplingParams(5), 0, fake_transfer=True)
            world.after(pick(waves), self._arrive, pick(DECODES), None, blank)
        self._come_to_rest()
        if self.timeout == PATIENT:
            self._check_failures()
        for leg in self.legs:
            ending = "served" if not leg.failed else "ended by a crash or at the door"
            world.outcomes[f"legs {ending if leg.failure is None else f'failed with {leg.failure.status}'}"] += 1

    def _aftermath(self):
        self.world.calm()
        self.legs = []
        for prefill, decode in product(PREFILLS, DECODES):
            self._submit(prefill, decode, EngineRequest(0, self._prompt(), SamplingParams(2), 0))
        self._come_to_rest()
        assert len(self.legs) == 8 and not any(leg.failed for leg in self.legs), "a pair has not recovered"
        for node in self.nodes.values():
            self._retire(node)

    def _prompt(self):
        """Prompts share stems, so that both caches have hits. The longest all but fills the smallest pool."""
        roll = self.world.roll
        stem = [int(roll() * 3)] * (1 + int(roll() ** self._skew * (SMALLEST_POOL - 20)))
        return stem + [int(roll() * VOCAB) for _ in range(int(roll() * 11))]

    def _first_try(self, *arguments):
        self._first_tries.add(self._submit(*arguments))

    def _submit(self, prefill, decode, request):
        world, number = self.world, self.number()
        room = Room(prefill, number)
        if (earlier := [each for each in self._rooms if each.server != decode]) and world.strikes("reused room"):
            room = world.random.choice(earlier)
            self._reused.add(room)
        self._rooms.append(room)
        request = replace(request, id=number, room=room)
        world.outcomes["requests"] += 1
        world.after(world.latency(), self._arrive, room.server, decode, replace(request, is_sender=True))
        world.after(world.latency(), self._arrive, decode, room.server, request)
        return number

    def _arrive(self, address, partner, request):
        node = self.nodes[address]
        leg = Leg(request, node, partner)
        self.legs.append(leg)
        if not node.alive:
            leg.fail(None)
        elif request.room is not None and self.world.strikes("rejection"):
            leg.fail(None)
            node.post(0, node.handle_command, Reject(request.room, REJECTED, request.is_sender))
        else:
            node.post(0, self._admit, node, request)

    def _admit(self, node, request):
        node.handle_command(request)
        if self.world.strikes("cancel"):
            node.post(
                self.world.roll() * self.world.random.choice([0.02, 0.06, 0.5]), node.handle_command, Cancel(request.id)
            )

    def _come_to_rest(self):
        self.world.run(1000 + 10 * self.timeout)
        self.world.now += self.timeout  # for the rooms that are remembered
        for node in self.nodes.values():
            node.tick()
            assert not (left := leaks(node)), f"leak on {node.address}: {', '.join(left)}"
        for leg in self.migration_legs:
            leg.check_text()
        for leg in self.legs:
            if not leg.request.is_sender or leg.request.room not in self._reused:  # it may have met the other's seed
                leg.check_text()

    def _check_failures(self):
        """Only a leg whose partner could not tell it anything may wait for its deadline."""
        faults = self.world.faults
        dropped = any(kind.startswith("drop") for kind in faults)  # what it holds up may belong to any pair
        for leg in self.legs:
            assert not leg.failed or faults.keys() - HARMLESS, f"a request fails for no reason: {leg.failure}"
            if leg.failure is not None and leg.failure.status == 504 and not dropped:
                assert self._was_parted(leg) or leg.request.room in self._reused, f"hang: request {leg.request.id}"

    def _was_parted(self, leg):
        severed = {end.address for c in leg.node.connections.values() if c.severed for end in (c.sender, c.receiver)}
        return leg.partner in severed or frozenset((leg.node.address, leg.partner)) in self._parted
