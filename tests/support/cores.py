"""Real cores that take their steps in turn, with messages that arrive at once. Time is counted in steps."""

from collections import Counter, defaultdict, deque
from itertools import count

from msgspec.structs import replace

from pdserve.config import Address
from pdserve.engine.core import EngineCore
from pdserve.handover.protocol import messages as m
from pdserve.handover.protocol.actions import AbandonAction, PairAction, SendAction, Session, VerifyAction, WriteAction
from pdserve.handover.protocol.rank_paths import rank_paths
from pdserve.ipc.messages import Cancel
from pdserve.ipc.request import EngineRequest, Room, TokenOutput
from pdserve.sampling.params import PACKED_LOGPROB, SampledToken, SamplingParams

PREFILL = Address("prefill", 1)


class Cores:
    """One worker that does it all, or a `pair` of a prefill and a decode worker."""

    def __init__(self, layout, *, pair, **limits):
        self.layout = layout
        self.decode = EngineCore(layout, vocab_size=1 << 20, timeout=1e9, **limits)
        self.prefill = EngineCore(layout, vocab_size=1 << 20, timeout=1e9, **limits) if pair else None
        self.tokens = Counter()  # that the client has got, by request
        self.failures = {}
        self.max_samples_in_step = 0  # in one step
        self._cores = [self.prefill, self.decode] if pair else [self.decode]
        self._steps_in_flight = defaultdict(deque)
        self._writes = deque()  # that wait for their step
        self._session = Session("peer", "peer", layout, "test")
        self._ids = count()

    def submit(self, lengths, new_tokens, choices=1, priority=0, score_from=None):
        """One request group, with a prompt of each of these lengths. Returns the ids of its requests."""
        ids = [next(self._ids) for _ in lengths]
        for number, length in zip(ids, lengths, strict=True):
            params = SamplingParams(new_tokens, num_choices=choices, prompt_logprobs_from=score_from)
            request = EngineRequest(
                number, [number] * length, params, 0, priority=priority, first_in_group=ids[0] if ids[1:] else None
            )
            if self.prefill:
                request = replace(request, room=Room(PREFILL, number))
                self.prefill.handle_command(replace(request, is_sender=True), 0.0)
            self.decode.handle_command(request, 0.0)
            self._perform_actions()
        return ids

    def cancel(self, ids):
        for number in ids:
            for core in self._cores:
                core.handle_command(Cancel(number), 0.0)
            self._perform_actions()

    def step(self, times=1):
        for core in self._cores * times:
            steps = self._steps_in_flight[core]
            while len(steps) < core.scheduler.max_steps_in_flight and (step := core.schedule(0.0)):
                steps.append(step)
                self._perform_actions()
            if steps:
                step = steps.popleft()
                samples = sum(len(entry.choices) for entry in step.scheduled)
                self.max_samples_in_step = max(self.max_samples_in_step, samples)
                scores = [bytes(PACKED_LOGPROB.size * len(rows)) for rows in step.prompt_logprob_rows.values()]
                core.update_from_output(step, [SampledToken(7)] * samples, 0.0, scores)
                while core is self.prefill and self._writes:
                    self._land(self._writes.popleft())
                self._perform_actions()

    def steps_until(self, condition, most=5000):
        for steps in range(most):
            if condition():
                return steps
            self.step()
        raise AssertionError(f"still false after {most} steps")

    def _perform_actions(self):
        while actions := [(core, action) for core in self._cores for action in core.take_actions(0.0)]:
            for core, action in actions:
                self._perform(core, action)

    def _perform(self, core, action):
        match action:
            case PairAction():
                core.receiver.on_paired(PREFILL, self._session, 0.0)
            case SendAction(session, message):
                side = self.decode.receiver if core is self.prefill else self.prefill.sender
                side.on_message(session, message, 0.0)
            case WriteAction():
                self._writes.append(action)
            case VerifyAction():
                core.receiver.on_verified(action, True, 0, 0.0)
            case TokenOutput():
                self.tokens[action.request_id] += core is self.decode
            case AbandonAction():
                pass
            case _:
                self.failures[action.request_id] = action.failure

    def _land(self, write):
        source, components = write.source, self.layout.components
        parts = [
            m.LandedRange(*key, source.start, source.stop, 0)
            for key, path in rank_paths(self.layout, self.layout).items()
            if components[path.component].state.cache_group is source.cache_group
        ]
        self.prefill.sender.on_write_drained(write, parts, 0, 0.0)
