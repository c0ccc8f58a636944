"""Time and chance. Everything that happens follows from the seed."""

import random
from collections import Counter
from heapq import heappop, heappush
from itertools import count

HEARTBEAT_SECONDS = 4.0

RATES = {
    "delay": 0.08,  # of anything, and so reordering
    "repeat": 0.1,  # these three: of a message
    "drop": 0.03,
    "gap": 0.008,  # a drop that the channel notices, so that the session ends
    "failed pairing": 0.15,
    "failed write": 0.03,  # these three: of a part of a write
    "stalled write": 0.02,
    "corruption": 0.06,
    "freeze": 0.006,  # these two: of a worker, at any event
    "crash": 0.004,
    "rejection": 0.04,  # these two: of a leg
    "cancel": 0.2,
    "stop string": 0.02,  # of a token
    "failed sample": 0.005,  # of a step
    "reused room": 0.08,  # these three: of a request
    "swapped roles": 0.4,
    "local prefill": 0.2,
    "migration": 0.3,  # of a token
}
"""A seed turns on only some kinds, since a common fault hides the states that a rare one needs."""

SILENCING = ("drop", "gap", "failed pairing", "failed write", "freeze", "crash", "reused room")
"""After one of these a leg may rightly wait for its deadline. Seeds without them show the waits that are wrong."""


class World:
    def __init__(self, seed, faulty):
        self.random, self.now = random.Random(seed), 0.0
        self.roll = self.random.random
        self.draft_random = random.Random(f"drafts {seed}")  # so that a seed without drafts does not depend on them
        pick = self.random.choice
        if not faulty:
            self.calm()
        elif self.roll() < 0.15:
            self.rates = {kind: 0 if kind in SILENCING else rate * pick([1, 3]) for kind, rate in RATES.items()}
        else:
            share = pick([0.2, 0.5, 0.9])
            self.rates = {kind: rate * pick([0.5, 1, 2]) * (self.roll() < share) for kind, rate in RATES.items()}
        self.faults, self.outcomes = Counter(), Counter()
        self._events, self._order = [], count()

    def strikes(self, kind, detail=None):
        if self.roll() >= self.rates[kind]:
            return False
        self.faults[kind if detail is None else f"{kind} of {detail}"] += 1
        return True

    def calm(self):
        self.rates = dict.fromkeys(RATES, 0)

    def latency(self):
        return self.roll() * (0.5 if self.strikes("delay") else 0.006)

    def outage(self):
        """Shorter than the heartbeat timeout, longer than it and a Stopped's grace, or past the fence timer."""
        return self.random.uniform(*self.random.choice([(0, 4), (4, 15), (30, 60)]))

    def after(self, delay, callback, *arguments):
        heappush(self._events, (self.now + delay, next(self._order), callback, arguments))

    def run(self, seconds):
        """Until nothing is left to happen, which must be within this long."""
        events, horizon, handled = self._events, self.now + seconds, 0
        while events:
            self.now, _, callback, arguments = heappop(events)
            handled += 1
            assert self.now < horizon and handled < 100_000, "hang: the cluster never comes to rest"
            callback(*arguments)
        self.outcomes["events"] += handled
