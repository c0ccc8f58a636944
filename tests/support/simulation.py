"""The real cores of several workers, joined by a seeded network that delays, repeats and reorders.

A slot's state is a hash of the tokens up to it, and the next token is a hash of all the slots that
a sequence's pages hold. So one stale, missing or late write changes the answer.
"""

import random
from collections import defaultdict
from functools import partial

from pdserve.errors import Failure
from pdserve.handover.actions import Abandon, Close, Pair, Send, Session, Verify, Write
from pdserve.request import Address, Failed, Output, Request, Room
from pdserve.sampling.params import SamplingParams, Token
from pdserve.state.layout import Layout, PagedKV
from pdserve.worker.core import Core
from pdserve.worker.protocol import Cancel, Reject

LOST = Failure(503, "lost")


def state(tokens, at):
    return hash(tuple(tokens[: at + 1]))


def next_token(states, seed, choice):
    return hash((*states, seed, choice)) % 50


def expected(request, choice):
    tokens = list(request.prompt)
    for _ in range(request.params.max_new_tokens):
        tokens.append(next_token([state(tokens, at) for at in range(len(tokens))], request.seed, choice))
    return tokens[len(request.prompt) :]


def slots(placement, start, stop):
    size = placement.layout.page_size
    return [placement.pages[(at - placement.first) // size] * size + at % size for at in range(start, stop)]


class Node:
    def __init__(self, role, page_size, tokens, chunk):
        self.layout = Layout((PagedKV((0,), 1, 1),), "float16", page_size, tokens // page_size)
        self.core = Core(role, self.layout, vocab=50, chunk=chunk, max_running=6, timeout=1e6)
        self.memory = [None] * tokens
        self.step, self.after_step = None, []
        self.tokens, self.ends = defaultdict(list), defaultdict(list)


class Simulation:
    def __init__(self, seed, faults):
        self.random, self.faults, self.now = random.Random(seed), faults, 0.0
        make = partial(lambda role: Node(role, self.random.choice([2, 4, 5]), 120, self.random.choice([5, 16])))
        self.senders = {Address("prefill", port): make("prefill") for port in (1, 2)}
        self.receivers = [make("decode") for _ in range(2)]
        self.nodes = [*self.senders.values(), *self.receivers]
        self.pending = []  # (due, order, callback)
        self.ends = {}  # session: (its node, the other node, the other session, address)
        self.writes = defaultdict(int)  # in flight, by the sender's session
        self.requests = []
        self.cuts = set()  # pairs of nodes

    def later(self, callback, slow=0.1):
        delay = self.random.expovariate(1 / (300 if self.random.random() < slow * self.faults else 3))
        self.pending.append((self.now + delay / 1000, self.random.random(), callback))

    def chance(self, rate):
        return self.faults and self.random.random() < rate

    def submit(self, number):
        stem = [self.random.randrange(3)] * self.random.randrange(1, 30)
        prompt = stem + [self.random.randrange(50) for _ in range(self.random.randrange(15))]
        params = SamplingParams(self.random.choice([1, 3, 40]), choices=self.random.choice([1, 1, 3]))
        address, receiver = self.random.choice(list(self.senders)), self.random.choice(self.receivers)
        request = Request(number, prompt, params, number, Room(address, number))
        self.requests.append((request, self.senders[address], receiver))
        for node in (self.senders[address], receiver):
            self.later(partial(self.arrive, node, request))

    def arrive(self, node, request):
        if self.chance(0.03):
            node.ends[request.id].append("rejected")
            node.core.command(Reject(request.room, Failure(400, "rejected")), self.now)
            return
        node.core.command(request, self.now)
        if self.chance(0.15):
            self.later(lambda: node.core.command(Cancel(request.id), self.now), slow=0.3)

    def run(self, requests):
        for number in range(requests):
            self.pending.append(
                (self.random.random() * self.random.choice([0, 2]), number, partial(self.submit, number))
            )
        for _ in range(2):
            while self.pending:
                event = min(self.pending, key=lambda event: event[:2])
                self.pending.remove(event)
                self.now = event[0]
                event[2]()
                for node in self.nodes:
                    node.core.tick(self.now)
                    self.turn(node)
            if self.faults:  # a leg whose partner was lost with a session waits for its deadline
                self.now += 2e6
                for node in self.nodes:
                    node.core.tick(self.now)
                    self.turn(node)

    def turn(self, node):
        if node.step is None and (step := node.core.next_step(self.now)):
            node.step = step
            self.later(partial(self.finish_step, node), slow=0)
        for action in node.core.settle(self.now):
            match action:
                case Output():
                    node.tokens[action.request, action.choice].append(action.token.id)
                    if action.finish:
                        node.ends[action.request].append(action.choice)
                case Failed():
                    node.ends[action.request].append(action.failure)
                case Pair():
                    self.later(partial(self.pair, node, action.address))
                case Send():
                    for _ in range(2 if self.chance(0.1) else 1):
                        self.later(partial(self.deliver, action))
                    if self.chance(0.004):
                        self.cut(action.session)
                case Close():
                    self.cut(action.session)
                case Write():
                    self.writes[action.session] += 1
                    start = partial(self.later, partial(self.land, node, action), slow=0.2)
                    start() if action.ready else node.after_step.append(start)
                case Verify():
                    self.later(partial(self.verify, node, action))
                case Abandon():
                    pass  # as with a real engine, what has been started still lands

    def finish_step(self, node):
        step, node.step, tokens = node.step, None, []
        for sequence, start, stop, choices in step.entries:
            size = node.layout.page_size
            places = [sequence.pages[at // size] * size + at % size for at in range(stop)]
            for at in range(start, stop):
                node.memory[places[at]] = state(sequence.tokens, at)
            tokens += [Token(next_token([node.memory[p] for p in places], sequence.seed, c)) for c in choices]
        while node.after_step:
            node.after_step.pop()()
        node.core.finish_step(step, tokens, self.now)

    def pair(self, receiver, address):
        sender = self.senders[address]
        inward = Session("prefill", str(address), sender.layout, "simulated")
        outward = Session("decode", "", receiver.layout, "simulated")
        self.ends[inward], self.ends[outward] = (receiver, sender, outward, address), (sender, receiver, inward, None)
        receiver.core.receiver.paired(address, inward, self.now)

    def deliver(self, send):
        _, node, session, _ = self.ends[send.session]
        (node.core.sender if node.core.role == "prefill" else node.core.receiver).receive(
            session, send.message, self.now
        )

    def cut(self, session):
        self.cuts.add(frozenset(self.ends[session][:2]))
        for end in (session, self.ends[session][2]):
            self.later(partial(self.lose, end))

    def lose(self, session):
        node, _, other, address = self.ends[session]
        if session.open and address is None:
            node.core.sender.lost(session, LOST, self.now)
        elif session.open:
            node.core.receiver.lost(address, LOST, self.now)
            self.fence(node, session, other)

    def fence(self, node, session, outward):
        if outward.open or self.writes[outward]:
            self.later(partial(self.fence, node, session, outward))
        else:
            node.core.receiver.fenced(session, self.now)

    def land(self, node, write):
        target = self.ends[write.session][1]
        values = [node.memory[slot] for slot in slots(write.source, write.start, write.stop)]
        damaged = [0, *values[1:]] if self.chance(0.02) else values
        for slot, value in zip(slots(write.destination, write.start, write.stop), damaged, strict=True):
            target.memory[slot] = value
        self.writes[write.session] -= 1
        node.core.sender.written(write, hash(tuple(values)), len(values), self.now)

    def verify(self, node, verify):
        landed = ([node.memory[slot] for slot in slots(verify.destination, p.start, p.stop)] for p in verify.parts)
        intact = [hash(tuple(values)) for values in landed] == [part.checksum for part in verify.parts]
        node.core.receiver.checked(verify, intact, 0, self.now)

    def check(self):
        for request, sender, receiver in self.requests:
            for node in (sender, receiver):
                ends, choices = node.ends[request.id], list(range(request.params.choices))
                failures = [end for end in ends if not isinstance(end, int)]
                assert failures == ends[-1:] if failures else sorted(ends) == choices, f"ended as {ends}"
                assert self.faults or not failures
                late = any(isinstance(end, Failure) and end.status == 504 for end in ends)
                assert not late or frozenset((sender, receiver)) in self.cuts, "hang"
            for choice in choices:
                tokens = receiver.tokens[request.id, choice]
                assert tokens == expected(request, choice)[: None if choice in ends else len(tokens)], "wrong text"
        for node in self.nodes:
            load = node.core.load()
            assert (load.requests, load.held_tokens, load.quarantined_tokens) == (0, 0, 0), "leak"
            assert not node.core.sender.attempts
        assert not any(node.core.scheduler.counts["prefill_tokens"] for node in self.receivers)
