"""Real cores that take their steps in turn, with messages that arrive at once. Time is counted in steps."""

from collections import Counter, defaultdict, deque
from itertools import count

from msgspec.structs import replace

from pdserve.handover import messages as m
from pdserve.handover.actions import Abandon, Pair, Send, Session, Verify, Write
from pdserve.handover.routes import routes
from pdserve.protocol import Cancel
from pdserve.request import Address, Output, Request, Room
from pdserve.sampling.params import SCORE, SamplingParams, Token
from pdserve.worker.core import Core

PREFILL = Address("prefill", 1)


class Cores:
    """One worker that does it all, or a `pair` of a prefill and a decode worker."""

    def __init__(self, layout, *, pair, **limits):
        self.layout = layout
        self.decode = Core(layout, vocab=1 << 20, timeout=1e9, **limits)
        self.prefill = Core(layout, vocab=1 << 20, timeout=1e9, **limits) if pair else None
        self.tokens = Counter()  # that the client has got, by request
        self.failures = {}
        self.most_draws = 0  # in one step
        self._cores = [self.prefill, self.decode] if pair else [self.decode]
        self._flights = defaultdict(deque)
        self._writes = deque()  # that wait for their step
        self._session = Session("peer", "peer", layout, "test")
        self._ids = count()

    def submit(self, lengths, new_tokens, choices=1, priority=0, score_from=None):
        """One body, with a prompt of each of these lengths. Returns the ids of its requests."""
        ids = [next(self._ids) for _ in lengths]
        for number, length in zip(ids, lengths, strict=True):
            params = SamplingParams(new_tokens, choices=choices, score_from=score_from)
            request = Request(
                number, [number] * length, params, 0, priority=priority, batch=ids[0] if ids[1:] else None
            )
            if self.prefill:
                request = replace(request, room=Room(PREFILL, number))
                self.prefill.command(replace(request, sends=True), 0.0)
            self.decode.command(request, 0.0)
            self._settle()
        return ids

    def cancel(self, ids):
        for number in ids:
            for core in self._cores:
                core.command(Cancel(number), 0.0)
            self._settle()

    def step(self, times=1):
        for core in self._cores * times:
            flights = self._flights[core]
            while len(flights) < core.scheduler.depth and (step := core.next_step(0.0)):
                flights.append(step)
                self._settle()
            if flights:
                step = flights.popleft()
                draws = sum(len(entry.choices) for entry in step.entries)
                self.most_draws = max(self.most_draws, draws)
                scores = [bytes(SCORE.size * len(rows)) for rows in step.scored.values()]
                core.finish_step(step, [Token(7)] * draws, 0.0, scores)
                while core is self.prefill and self._writes:
                    self._land(self._writes.popleft())
                self._settle()

    def steps_until(self, condition, most=5000):
        for steps in range(most):
            if condition():
                return steps
            self.step()
        raise AssertionError(f"still false after {most} steps")

    def _settle(self):
        while actions := [(core, action) for core in self._cores for action in core.settle(0.0)]:
            for core, action in actions:
                self._perform(core, action)

    def _perform(self, core, action):
        match action:
            case Pair():
                core.receiver.paired(PREFILL, self._session, 0.0)
            case Send(session, message):
                side = self.decode.receiver if core is self.prefill else self.prefill.sender
                side.receive(session, message, 0.0)
            case Write():
                self._writes.append(action)
            case Verify():
                core.receiver.checked(action, True, 0, 0.0)
            case Output():
                self.tokens[action.request] += core is self.decode
            case Abandon():
                pass
            case _:
                self.failures[action.request] = action.failure

    def _land(self, write):
        source, components = write.source, self.layout.components
        parts = [
            m.Part(*key, source.start, source.stop, 0)
            for key, route in routes(self.layout, self.layout).items()
            if components[route.component].state.arena is source.arena
        ]
        self.prefill.sender.written(write, parts, 0, 0.0)
