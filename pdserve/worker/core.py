"""Every decision that a replica takes, behind one pure object. Callers `settle` it after each event."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, takewhile

from pdserve.errors import ABORTED, LOCAL, Failure
from pdserve.handover.actions import Action
from pdserve.handover.receiver import Receiver, pages_in
from pdserve.handover.sender import Sender
from pdserve.protocol import GAP_SECONDS, Cancel, Command, Flush, Hold, Leave, Load, Reject, Switch, Usage
from pdserve.request import Cue, Failed, Output, Receipt, Request
from pdserve.sampling.params import Token, has_nan
from pdserve.scheduler import Scheduler, Sequence, Step
from pdserve.scheduler.scheduler import HEADROOM_TOKENS
from pdserve.state.layout import Layout

CANCELLED = Failure(503, "the request was cancelled on the other worker")
DRAINING = Failure(503, "the worker is restarting, to get back memory that a frozen peer may still write to")
NO_ROOM = Failure(503, "the request does not fit beside the pages that a frozen prefill worker may still write to")
STANDOFF = Failure(503, "the worker has changed its role, and has granted the pages that this prompt needs")
NO_DRAW = Failure(
    500,
    "no token can be drawn: the logits are not finite. A number may be too large for float16 or FP8. "
    "Start the workers with --kv-cache-dtype bfloat16, and if that is not enough with --dtype bfloat16 or float32",
)
STANDOFF_SECONDS = 2.0


@dataclass(slots=True)
class Open:
    request: Request
    arrived: float
    choices: set[int]  # that have not ended


class Core:
    """Unless pages are overdue, no event walks the queue, so a long one costs memory and nothing else."""

    def __init__(
        self,
        layout: Layout,
        *,
        vocab: int,
        chunk: int,
        max_running: int,
        timeout: float,
        overlap: bool = False,
        headroom: int = HEADROOM_TOKENS,
    ) -> None:
        self._layout, self._timeout = layout, timeout
        self._actions: list[Action] = []
        self._open: dict[int, Open] = {}  # oldest first
        self._prompt_tokens = 0
        self._gaps, self._gap_seconds = [0] * (len(GAP_SECONDS) + 1), 0.0
        self.scheduler = Scheduler(layout, chunk, max_running, overlap=overlap, headroom=headroom)
        self.ledger = self.scheduler.ledger
        self.sender = Sender(self.scheduler, timeout, self._emit)
        self.receiver = Receiver(self.scheduler, layout, vocab, self._emit)
        self.draining = False  # to restart
        self._holds: dict[int, list[Sequence]] = {}
        self._unanswered: list[int] = []  # holds whose sequences may be in a step
        self._unstuck = 0.0  # when it last had no prompt to send that waited for granted pages

    def command(self, command: Command, now: float) -> None:
        match command:
            case Request():
                self._submit(command, now)
            case Reject(sends=True):
                self.sender.reject(command.room.number, command.failure, now)
            case Reject():
                self.receiver.reject(command.room, command.failure)
            case Cancel(choice=int(choice)):
                for sequence in self.scheduler.of_request(command.request):
                    if sequence.choice == choice:
                        self.scheduler.end(sequence)
                        self._close(command.request, choice)
            case Cancel() if command.request in self._holds:
                for sequence in self._holds.pop(command.request):
                    sequence.held = False
            case Cancel():
                self._fail(command.request, ABORTED if command.aborted else CANCELLED, now)
            case Flush():
                for stock in self.ledger.values():
                    stock.flush()
                self.scheduler.counts["flushes"] += 1
            case Hold():
                self._holds[command.id] = [
                    s for request in command.requests for s in self.scheduler.of_request(request)
                ]
                for sequence in self._holds[command.id]:
                    sequence.held = True
                self._unanswered.append(command.id)
            case Leave() | Switch():
                for entry in self._open.values():
                    self._emit(Cue(entry.request.id, "running" if self._has_begun(entry.request) else "queued"))

    def settle(self, now: float) -> list[Action]:
        """Make the offers and grants that the last events allow, and hand out everything that is to be done."""
        self.sender.offer()
        self.receiver.grant(now)
        for hold in [hold for hold in self._unanswered if not any(s.steps for s in self._holds.get(hold, ()))]:
            self._unanswered.remove(hold)
            self._emit(Cue(hold, "held"))
        actions, self._actions = self._actions, []
        return actions

    def next_step(self, now: float) -> Step | None:
        step = self.scheduler.schedule(now)
        if step is not None:
            self.sender.scheduled(step)
        return step

    def finish_step(self, step: Step, tokens: list[Token], now: float, scores: Iterable[bytes] = ()) -> None:
        self.scheduler.complete(step)
        for sequence, packed in zip(step.scored, scores, strict=True):
            sequence.scores += packed
            if has_nan(packed) and not sequence.ended:  # a window may leave it behind before a token is drawn
                self._fail_on_nan(sequence, now)
        remaining = iter(tokens)
        for sequence, _, _, choices, _ in step.entries:
            drawn = list(islice(remaining, len(choices)))
            if not drawn or sequence.ended:
                continue
            if sequence.drawn is not None:
                self._gaps[bisect_left(GAP_SECONDS, now - sequence.drawn)] += 1
                self._gap_seconds += now - sequence.drawn
            sequence.drawn, receipt = now, None
            if sequence.is_fresh and (admitted := sequence.admitted) is not None:
                receipt = Receipt(
                    sequence.cached, admitted - sequence.arrived, now - admitted, scores=bytes(sequence.scores)
                )
                sequence.scores.clear()
            if any(token.id < 0 for token in drawn):
                self._fail_on_nan(sequence, now)
            elif sequence.hands_over and receipt is not None:
                self.sender.drew(sequence, drawn, receipt, now)
            else:
                for output in self.scheduler.accept(sequence, drawn, receipt):
                    self._emit(output)

    def masked(self, sequence: Sequence, mask: bytes | Failure, now: float) -> None:
        """Answers each of the scheduler's `unmasked` once."""
        if isinstance(mask, bytes):
            sequence.mask = mask
        elif not sequence.ended:
            self._fail(sequence.request.id, mask, now)

    def tick(self, now: float) -> None:
        """Deadlines, and the limit on quarantined memory."""
        self.sender.expire(now)
        self.receiver.expire(now)
        for entry in list(takewhile(lambda entry: now >= entry.arrived + self._timeout, self._open.values())):
            message = f"the request did not finish within its deadline of {self._timeout:g} s"
            if not self.scheduler.of_request(entry.request.id) and entry.request.room is not None:
                message += ". Its hand-over never began: did both workers get the request?"
            self._fail(entry.request.id, Failure(504, message), now)
        overdue = pages_in(extent for attempt in self.receiver.overdue(now) for extent in attempt.granted)
        for sequence in [*self.receiver.offered(), *self.scheduler.waiting] if overdue else ():
            if not self.scheduler.memory.fits(len(sequence.tokens), overdue):
                self._fail(sequence.request.id, NO_ROOM, now)
        if self.scheduler.memory.over_half(overdue):
            self.draining = True
            for attempt in list(self.receiver.rooms.values()):
                self._fail(attempt.sequence.request.id, DRAINING, now)
        self._break_standoff(now)

    def burden(self) -> tuple[int, int]:
        return len(self._open), self._prompt_tokens

    def load(self) -> Load:
        scheduler = self.scheduler
        running = {sequence.request.id for sequence in scheduler.running if not sequence.ended}
        placed = running | {sequence.request.id for sequence in scheduler.reserved}
        return Load(
            requests=len(self._open),
            waiting=len(self._open) - len(running),
            waiting_tokens=self._prompt_tokens - sum(self._open[request].request.length for request in placed),
            arenas={
                arena.name.lower(): Usage(self._layout.page_tokens(arena), s.capacity, s.held, s.cached, s.quarantined)
                for arena, s in self.ledger.items()
            },
            draining=self.draining,
            counts=dict(scheduler.counts),
            blocked_tokens=self.sender.blocked_tokens(),
            gaps=tuple(self._gaps),
            gap_seconds=self._gap_seconds,
        )

    def _submit(self, request: Request, now: float) -> None:
        self._open[request.id] = Open(request, now, set(range(request.choice, request.choice + request.params.choices)))
        self._prompt_tokens += request.length
        if self.draining and not request.sends:
            self._emit(Failed(request.id, DRAINING))
            if request.room is not None:
                self.command(Reject(request.room, DRAINING), now)
        elif request.room is None:
            self.scheduler.add(Sequence.of(request, now))
        elif request.sends:
            self.sender.submit(request, request.room.number, now)
        elif (
            request.local_below and self.scheduler.uncached(sequence := Sequence.of(request, now)) < request.local_below
        ):
            self.receiver.reject(request.room, LOCAL)
            self.scheduler.add(sequence)
            self.scheduler.counts["local_prefills"] += 1
        else:
            self.receiver.submit(request, request.room, now)

    def _break_standoff(self, now: float) -> None:
        """Two workers that have swapped roles may each have granted the other what its own prompts need."""
        scheduler = self.scheduler
        idle = scheduler.reserved and not scheduler.running
        stuck = [s for s in scheduler.waiting if s.hands_over and s.mask is not None] if idle else []
        if not stuck:
            self._unstuck = now
        for sequence in stuck if now - self._unstuck >= STANDOFF_SECONDS else ():
            self._fail(sequence.request.id, STANDOFF, now)

    def _has_begun(self, request: Request) -> bool:
        if request.room is not None and request.sends:
            return self.sender.has_begun(request.room.number)
        return any(sequence.spans or not sequence.is_fresh for sequence in self.scheduler.of_request(request.id))

    def _fail_on_nan(self, sequence: Sequence, now: float) -> None:
        self.scheduler.memory.uncache_suspect_state(sequence)
        self._fail(sequence.request.id, NO_DRAW, now)

    def _fail(self, request: int, failure: Failure, now: float) -> None:
        room = self._open[request].request.room if request in self._open else None
        if room is not None and self._open[request].request.sends:
            self.sender.cancel(room.number, failure, now)
        elif room is not None:
            self.receiver.cancel(room, request, failure, now)
        if request in self._open:  # it is not in a hand-over, which would have ended it
            for sequence in self.scheduler.of_request(request):
                self.scheduler.end(sequence)
            self._emit(Failed(request, failure))

    def _emit(self, action: Action) -> None:
        self._actions.append(action)
        if isinstance(action, Failed):
            self._close(action.request, *self._open[action.request].choices)
        elif isinstance(action, Output) and action.finish:
            self._close(action.request, action.choice)
        elif isinstance(action, Cue) and action.kind == "moved" and not self.scheduler.of_request(action.request):
            self._close(action.request, *self._open[action.request].choices)

    def _close(self, request: int, *choices: int) -> None:
        self._open[request].choices.difference_update(choices)
        if not self._open[request].choices:
            self._prompt_tokens -= self._open.pop(request).request.length
