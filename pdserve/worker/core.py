"""Every decision that a worker takes, behind one pure object. Callers collect `actions` after each event."""

from itertools import islice

from pdserve.config import Role
from pdserve.errors import Failure
from pdserve.handover.actions import Action
from pdserve.handover.receiver import Receiver
from pdserve.handover.sender import Sender
from pdserve.request import Failed, Receipt, Request
from pdserve.sampling.params import Token
from pdserve.scheduler import Scheduler, Sequence, Step
from pdserve.state.layout import Layout
from pdserve.state.ledger import Ledger
from pdserve.worker.protocol import Cancel, Command, Load, Reject

CANCELLED = Failure(503, "the request was cancelled on the other worker")
DRAINING = Failure(503, "the worker is restarting, to get back memory that a frozen peer may still write to")
NO_DRAW = Failure(500, "no token can be drawn: the logits are not finite. If the model overflows, try --dtype float32")


class Core:
    def __init__(self, role: Role, layout: Layout, *, vocab: int, chunk: int, max_running: int, timeout: float) -> None:
        self.role, self._timeout = role, timeout
        self.actions: list[Action] = []
        self.ledger = Ledger(layout.pages, layout.page_size)
        self.scheduler = Scheduler(self.ledger, chunk, max_running)
        self.sender = Sender(self.scheduler, layout, timeout, self.actions.append)
        self.receiver = Receiver(self.scheduler, layout, vocab, self.actions.append)
        self.draining = False

    def command(self, command: Command, now: float) -> None:
        match command:
            case Request() if self.draining:
                self.actions.append(Failed(command.id, DRAINING))
                if command.room is not None:
                    self.command(Reject(command.room, DRAINING), now)
            case Request(room=None):
                self.scheduler.add(Sequence.of(command, now))
            case Request(room=room) if room is not None and self.role == "prefill":
                self.sender.submit(command, room.number, now)
            case Request(room=room) if room is not None:
                self.receiver.submit(command, room, now)
            case Reject() if self.role == "prefill":
                self.sender.reject(command.room.number, command.failure, now)
            case Reject():
                self.receiver.reject(command.room, command.failure)
            case Cancel():
                self._fail(command.request, CANCELLED, now, command.choice)

    def settle(self, now: float) -> list[Action]:
        """Make the offers and grants that the last events allow, and hand out everything that is to be done."""
        self.sender.offer()
        self.receiver.grant(now)
        actions = list(self.actions)
        self.actions.clear()
        return actions

    def next_step(self, now: float) -> Step | None:
        step = self.scheduler.schedule(now)
        if step is not None:
            self.sender.scheduled(step)
        return step

    def finish_step(self, step: Step, tokens: list[Token], now: float) -> None:
        self.scheduler.complete(step)
        remaining = iter(tokens)
        for sequence, _, _, choices in step.entries:
            drawn = list(islice(remaining, len(choices)))
            if not drawn or sequence.ended:
                continue
            receipt = None
            if not sequence.generated and (admitted := sequence.admitted) is not None:
                receipt = Receipt(sequence.cached, admitted - sequence.arrived, now - admitted)
            if any(token.id < 0 for token in drawn):
                self._fail(sequence.request.id, NO_DRAW, now)
            elif sequence.hands_over and receipt is not None:
                self.sender.drew(sequence, drawn, receipt, now)
            else:
                self.actions.extend(self.scheduler.accept(sequence, drawn, receipt))

    def tick(self, now: float) -> None:
        """Deadlines, and the limit on quarantined memory."""
        self.sender.expire(now)
        self.receiver.expire(now)
        late = Failure(504, f"the request did not finish within its deadline of {self._timeout:g} s")
        alone = Failure(
            504, f"the hand-over did not finish within {self._timeout:g} s; did both workers get the request?"
        )
        for failure, arrivals in (
            (alone, self._handing_over()),
            (late, {s.request.id: s.arrived for s in self.scheduler.sequences()}),
        ):
            for request, arrived in arrivals.items():
                if now >= arrived + self._timeout:
                    self._fail(request, failure, now)
        if 2 * sum(len(attempt.granted) for attempt in self.receiver.overdue(now)) > self.ledger.capacity:
            self.draining = True
            for request in self._handing_over():
                self._fail(request, DRAINING, now)

    def load(self) -> Load:
        scheduler, size = self.scheduler, self.ledger.page_size
        requests = {sequence.request.id: sequence.request for sequence in scheduler.sequences()}
        requests.update((guest.request.id, guest.request) for guest in self.sender.guests.values())
        requests.update((a.sequence.request.id, a.sequence.request) for a in self.receiver.rooms.values())
        waiting = requests.keys() - {sequence.request.id for sequence in scheduler.running}
        unplaced = waiting - {sequence.request.id for sequence in scheduler.reserved}
        return Load(
            requests=len(requests),
            waiting=len(waiting),
            waiting_tokens=sum(len(requests[request].prompt) for request in unplaced),
            held_tokens=self.ledger.held * size,
            cached_tokens=self.ledger.cached * size,
            quarantined_tokens=self.ledger.quarantined * size,
            draining=self.draining,
            counts=dict(scheduler.counts),
        )

    def _handing_over(self) -> dict[int, float]:
        """When each request that is in a hand-over arrived."""
        arrivals = {guest.request.id: guest.arrived for guest in self.sender.guests.values()}
        return arrivals | {a.sequence.request.id: a.sequence.arrived for a in self.receiver.rooms.values()}

    def _fail(self, request: int, failure: Failure, now: float, choice: int | None = None) -> None:
        if choice is None:
            self.sender.cancel(request, failure, now)
            self.receiver.cancel(request, failure, now)
        live = [s for s in self.scheduler.sequences() if s.request.id == request and not s.ended]
        for sequence in live:
            if choice in (None, sequence.choice):
                self.scheduler.end(sequence)
        if live and choice is None:
            self.actions.append(Failed(request, failure))
