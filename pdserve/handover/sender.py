"""The sending side of the hand-over. Pure: events and a time come in, actions go out."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import takewhile

from msgspec.structs import replace

from pdserve.errors import Failure
from pdserve.handover import messages as m
from pdserve.handover.actions import Abandon, Action, Close, Send, Session, Write
from pdserve.handover.offers import Backlog
from pdserve.handover.rooms import Leg, RejectedRooms, SeenAttempts
from pdserve.request import Cue, Failed, Move, Output, Receipt, Request
from pdserve.sampling.params import Token
from pdserve.scheduler import Scheduler, Sequence, Step
from pdserve.scheduler.queue import Queue
from pdserve.state.layout import Arena, Extent, Layout, pages_for

MOVE_SECONDS = 2.0
"""For a receiver to ask for a move. It asks for copies one by one, so these wait for as long as any is in hand."""

UNCLAIMED = Failure(503, "no worker has come for the request")
NOT_RUNNING = Failure(503, "the request is not running, so it has no state to move")


class Phase(Enum):
    ASKED = auto()
    OFFERED = auto()
    WRITING = auto()
    COMMITTED = auto()
    DRAINING = auto()
    ENDED = auto()


class Event(Enum):
    TURN = auto()  # the request nears admission
    GRANT = auto()
    LANDED = auto()  # the first token is drawn and every write has landed
    ACK = auto()
    RESEND = auto()
    ABORT = auto()  # from the receiver, or its session is lost
    CANCEL = auto()  # from this side
    DRAINED = auto()


TRANSITIONS = {
    (Phase.ASKED, Event.TURN): Phase.OFFERED,
    (Phase.ASKED, Event.ABORT): Phase.DRAINING,
    (Phase.ASKED, Event.CANCEL): Phase.DRAINING,
    (Phase.OFFERED, Event.GRANT): Phase.WRITING,
    (Phase.OFFERED, Event.ABORT): Phase.DRAINING,
    (Phase.OFFERED, Event.CANCEL): Phase.DRAINING,
    (Phase.WRITING, Event.LANDED): Phase.COMMITTED,
    (Phase.WRITING, Event.ABORT): Phase.DRAINING,
    (Phase.WRITING, Event.CANCEL): Phase.DRAINING,
    (Phase.COMMITTED, Event.ACK): Phase.ENDED,
    (Phase.COMMITTED, Event.RESEND): Phase.ENDED,
    (Phase.COMMITTED, Event.ABORT): Phase.DRAINING,
    (Phase.COMMITTED, Event.CANCEL): Phase.ENDED,  # the receiver has all it needs, and may go on
    (Phase.DRAINING, Event.DRAINED): Phase.ENDED,
}
"""Any other event is late or repeated, and changes nothing."""


@dataclass(eq=False)
class Guest:
    """This worker's leg of a request."""

    request: Request
    room: int
    arrived: float


@dataclass(eq=False)
class Attempt:
    session: Session
    ask: m.Ask
    arrived: float
    phase: Phase = Phase.ASKED
    request: Request | None = None  # this worker's leg, once both are here
    length: int = 0  # of the prompt, from then on
    pages: Counter[Arena] = field(default_factory=Counter)  # that the prompt needs on this worker
    sequence: Sequence | None = None
    wanted: list[Extent] = field(default_factory=list)
    sent: int = 0  # tokens up to here have been given to writes
    writes: list[Write] = field(default_factory=list)  # not yet drained
    parts: list[m.Part] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    drawn: float | None = None  # when its last write was known
    receipt: Receipt = field(default_factory=Receipt)
    nbytes: int = 0


class Sender:
    def __init__(self, scheduler: Scheduler, timeout: float, emit: Callable[[Action], None]) -> None:
        self._scheduler, self._timeout, self._emit = scheduler, timeout, emit
        self.guests: dict[int, Guest] = {}  # by room
        self.attempts: dict[tuple[Session, int], Attempt] = {}
        self._claims: dict[int, Attempt] = {}  # the attempt that each room belongs to
        self._queues: defaultdict[Session, Queue[Attempt]] = defaultdict(Queue)  # both legs are here
        self._begun: dict[Attempt, None] = {}  # offered or beyond, and so never many
        self._ungranted: Counter[Session] = Counter()  # tokens that are queued or offered
        self._rejected = RejectedRooms()
        self._moves: dict[int, Guest] = {}  # by room, until they have been seen to be over
        self._last_move = 0.0  # when a receiver last had one in hand
        self._seen: dict[Session, SeenAttempts] = {}

    def submit(self, request: Request, room: int, now: float) -> None:
        if room in self.guests:
            self._emit(Failed(request.id, room_in_use(room)))
        elif (failure := self._rejected.collect(room, Leg.SENDER)) is not None:
            self._emit(Failed(request.id, failure))
        else:
            self.guests[room] = Guest(request, room, now)
            if request.move is not None:
                self._moves[room] = self.guests[room]
            self._enqueue(room)

    def reject(self, room: int, failure: Failure, now: float) -> None:
        """This worker refused its leg at the door."""
        if room not in self.guests:
            self.cancel(room, failure, now)

    def turn_away(self, room: int, failure: Failure, now: float) -> None:
        """A receiver's leg ended before it asked."""
        if room not in self._claims:
            self._dismiss(room, failure, now)

    def cancel(self, room: int, failure: Failure, now: float) -> None:
        if room in self._claims:
            self._stop(self._claims[room], Event.CANCEL, failure, now)
            return
        if guest := self.guests.pop(room, None):
            self._emit(Failed(guest.request.id, failure))
        self._rejected.remember(room, Leg.SENDER, failure, now + self._timeout)

    def receive(self, session: Session, message: m.ToSender, now: float) -> None:
        if not session.open:
            return
        attempt = self.attempts.get((session, message.attempt))
        match message:
            case m.Ask() if self._first_heard(session, message.attempt):
                self._asked(Attempt(session, message, now), now)
            case m.Ask(replaces=int(replaced)) if earlier := self.attempts.get((session, replaced)):
                # Its own Abort overtook it, and nothing else will end the attempt that it replaces.
                failure = Failure(503, "the state arrived damaged, and the decode worker no longer has the request")
                self._stop(earlier, Event.ABORT, failure, now)
            case m.Grant() if attempt and self._move(attempt, Event.GRANT):
                self._granted(attempt, message, now)
            case m.Ack() if attempt and self._move(attempt, Event.ACK):
                self._acknowledged(attempt, now)
            case m.Abort() if attempt:
                self._stop(attempt, Event.ABORT, message.failure, now)
            case m.Abort():
                if self._first_heard(session, message.attempt):
                    self.turn_away(message.room, message.failure, now)
                self._emit(Send(session, m.Stopped(message.attempt)))

    def lost(self, session: Session, failure: Failure, now: float) -> None:
        session.open = False
        self._seen.pop(session, None)
        for attempt in [attempt for attempt in self.attempts.values() if attempt.session is session]:
            self._stop(attempt, Event.ABORT, failure, now)
        self._queues.pop(session, None)

    def offer(self) -> None:
        """Offer a chunk beyond the steps in flight. What a full or slow receiver sits on counts against it alone."""
        if not any(self._queues.values()):
            return
        backlog = self._backlog()
        priorities = {session: next(queue.lanes()).priority for session, queue in self._queues.items() if queue}
        for session in sorted(priorities, key=lambda session: -priorities[session]):
            while (attempt := self._next_offer(session, backlog)) is not None:
                assert attempt.request is not None
                self._queues[session].serve(attempt)
                self._move(attempt, Event.TURN)
                self._begun[attempt] = None
                backlog.add_offer(session, attempt.request, attempt.pages)
                self._emit(Send(session, m.Offer(attempt.ask.attempt)))

    def scheduled(self, step: Step) -> None:
        """Write cache hits at once, and this step's tokens as their layers finish."""
        for sequence, start, stop, _, _ in step.entries:
            if sequence.hands_over:
                attempt = self._attempt_of(sequence)
                self._write(attempt, sequence, start, ready=True)
                self._write(attempt, sequence, stop, ready=False)

    def drew(self, sequence: Sequence, tokens: list[Token], receipt: Receipt, now: float) -> None:
        attempt = self._attempt_of(sequence)
        attempt.tokens, attempt.receipt, attempt.drawn = tokens, receipt, now
        self._scheduler.end(sequence)
        self._settle(attempt, now)

    def written(self, write: Write, parts: list[m.Part] | None, nbytes: int, now: float) -> None:
        """A write has drained on every rank. It has parts only if all of it landed."""
        attempt = self.attempts[write.session, write.attempt]
        attempt.writes.remove(write)
        self._scheduler.ledger.release([write.source])
        if parts is not None:
            attempt.parts += parts
            attempt.nbytes += nbytes
            self._scheduler.counts["transfer_bytes"] += nbytes
            if (
                attempt.phase is Phase.WRITING
                and write.source.arena is not Arena.SLOT
                and write.source.stop < attempt.length
            ):
                self._emit(Send(attempt.session, m.Landed(write.attempt, parts)))
        self._settle(attempt, now)

    def expire(self, now: float) -> None:
        self._rejected.expire(now)
        late = Failure(504, f"the prefill worker got no request for this room within {self._timeout:g} s")
        for attempt in list(takewhile(lambda attempt: now >= attempt.arrived + self._timeout, self._claims.values())):
            if attempt.ask.room not in self.guests:
                self._stop(attempt, Event.CANCEL, late, now)
        self._moves = {room: guest for room, guest in self._moves.items() if self.guests.get(room) is guest}
        if any(room in self._claims for room in self._moves):
            self._last_move = now
        for room, guest in self._moves.items():
            paused = guest.request.move is not None and guest.request.move.whole
            since = guest.arrived if paused else max(guest.arrived, self._last_move)
            if room not in self._claims and now - since >= MOVE_SECONDS:
                self.cancel(room, UNCLAIMED, now)

    def blocked_tokens(self) -> int:
        """Those that wait for a receiver which sits on an offer, and so has no room."""
        return sum(self._ungranted[s] for s in {each.session for each in self._begun if each.phase is Phase.OFFERED})

    def has_begun(self, room: int) -> bool:
        return room in self._claims and self._claims[room].phase in (Phase.WRITING, Phase.COMMITTED)

    def _backlog(self) -> Backlog:
        backlog = Backlog(self._scheduler)
        for attempt in self._begun:
            assert attempt.request is not None
            if attempt.phase is Phase.OFFERED:
                backlog.add_offer(attempt.session, attempt.request, attempt.pages)
            elif attempt.sequence and not attempt.sequence.ended:
                backlog.add_prompt(attempt.request, attempt.sequence.pending)
                backlog.add_pages(attempt.session, attempt.pages)
            elif attempt.writes:
                backlog.add_pages(attempt.session, attempt.pages)
        return backlog

    def _next_offer(self, session: Session, backlog: Backlog) -> Attempt | None:
        """The first in its queue. Only a batch that has offers of its own under way is passed, and not by a lesser."""
        least_priority = None
        for lane in self._queues[session].lanes():
            attempt = lane.first
            assert attempt.request is not None
            if least_priority is not None and lane.priority < least_priority:
                return None
            if attempt.ask.room in self._moves or backlog.needs_more(session, attempt.request, attempt.pages):
                return attempt if backlog.has_pages(session, attempt.pages) else None
            if not backlog.has_any_of(session, attempt.request):
                return None
            least_priority = lane.priority
        return None

    def _first_heard(self, session: Session, attempt: int) -> bool:
        return self._seen.setdefault(session, SeenAttempts()).add(attempt)

    def _attempt_of(self, sequence: Sequence) -> Attempt:
        assert sequence.request.room is not None
        return self._claims[sequence.request.room.number]

    def _move(self, attempt: Attempt, event: Event) -> bool:
        if (attempt.phase, event) not in TRANSITIONS:
            return False
        if attempt.phase is Phase.ASKED:
            self._queues[attempt.session].discard(attempt)
        if attempt.phase in (Phase.ASKED, Phase.OFFERED) and event is not Event.TURN:
            self._ungranted -= Counter({attempt.session: attempt.length})
        attempt.phase = TRANSITIONS[attempt.phase, event]
        if attempt.phase in (Phase.DRAINING, Phase.ENDED) and self._claims.get(attempt.ask.room) is attempt:
            del self._claims[attempt.ask.room]
        if attempt.phase is Phase.ENDED:
            del self.attempts[attempt.session, attempt.ask.attempt]
            self._begun.pop(attempt, None)
        return True

    def _enqueue(self, room: int) -> None:
        if room in self.guests and (attempt := self._claims.get(room)):
            request = attempt.request = self.guests[room].request
            attempt.length, attempt.pages = request.length, self._scheduler.memory.needs(request.length)
            self._queues[attempt.session].add(attempt, request)
            self._ungranted[attempt.session] += attempt.length

    def _asked(self, attempt: Attempt, now: float) -> None:
        ask = attempt.ask
        self.attempts[attempt.session, ask.attempt] = attempt
        if ask.replaces is not None and (earlier := self.attempts.get((attempt.session, ask.replaces))):
            self._move(earlier, Event.RESEND)
        failure = room_in_use(ask.room) if ask.room in self._claims else self._rejected.collect(ask.room, Leg.RECEIVER)
        if failure is None and ask.replaces is not None and ask.room not in self.guests:
            failure = Failure(503, "the state arrived damaged, and the prefill worker no longer has the request")
        if failure is None:
            self._claims[ask.room] = attempt
            self._enqueue(ask.room)
        else:
            self._stop(attempt, Event.CANCEL, failure, now)

    def _granted(self, attempt: Attempt, grant: m.Grant, now: float) -> None:
        guest, peer = self.guests[attempt.ask.room], attempt.session.layout
        if attempt.ask.digest != m.digest(guest.request):
            failure = Failure(409, f"the two legs of room {guest.room} carry different prompts or sampling settings")
            self._stop(attempt, Event.CANCEL, failure, now)
        elif not _is_sound(grant, peer, guest.request):
            self._emit(Close(attempt.session, "it granted pages that do not fit the request or its pool"))
        elif guest.request.move is not None:
            attempt.wanted = grant.wanted
            self._send_running(attempt, guest.request, guest.request.move, now)
        else:
            attempt.wanted = grant.wanted
            attempt.sequence = Sequence.of(guest.request, guest.arrived)
            attempt.sequence.seed, attempt.sequence.hands_over = grant.seed, True
            self._scheduler.add(attempt.sequence)

    def _send_running(self, attempt: Attempt, request: Request, move: Move, now: float) -> None:
        """The sequence stays as it is, so it can go on here if the receiver fails."""
        assert move.source is not None
        source = next((s for s in self._scheduler.of_request(move.source) if s.choice == request.choice), None)
        if source is None or source in self._scheduler.reserved or not _has_state(source, attempt.length, move):
            self._stop(attempt, Event.CANCEL, NOT_RUNNING, now)
            return
        self._write(attempt, source, attempt.length, ready=True)
        attempt.drawn = now
        self._settle(attempt, now)

    def _acknowledged(self, attempt: Attempt, now: float) -> None:
        request, receipt = self.guests.pop(attempt.ask.room).request, attempt.receipt
        for index, token in enumerate(attempt.tokens):
            self._emit(Output(request.id, request.choice + index, token, "length", None if index else receipt))
        if request.move is not None:
            self._last_move = now
            self._scheduler.counts["moved_out"] += request.move.whole
            self._emit(Cue(request.id, "moved"))

    def _write(self, attempt: Attempt, sequence: Sequence, stop: int, *, ready: bool) -> None:
        for wanted in attempt.wanted:
            start, whole = max(attempt.sent, wanted.start), wanted.arena is Arena.SLOT
            if stop < attempt.length if whole else start >= stop:
                continue
            source = self._scheduler.memory.extent(sequence, wanted.arena, start, min(stop, wanted.stop))
            destination = wanted if whole else wanted.cut(start, source.stop, attempt.session.layout.page_size)
            self._scheduler.ledger.retain([source])
            attempt.writes.append(write := Write(attempt.session, attempt.ask.attempt, source, destination, ready))
            self._emit(write)
        attempt.sent = stop

    def _settle(self, attempt: Attempt, now: float) -> None:
        """Say the last word on an attempt, once no write of its is in flight."""
        number, receipt = attempt.ask.attempt, attempt.receipt
        if attempt.writes:
            return
        if attempt.drawn is not None and self._move(attempt, Event.LANDED):
            waited, backend = now - attempt.drawn, attempt.session.backend
            attempt.receipt = replace(receipt, transfer=waited, transfer_bytes=attempt.nbytes, transfer_backend=backend)
            commit = m.Commit(
                number, attempt.tokens, attempt.parts, receipt.cached_tokens, receipt.prefill, waited, receipt.scores
            )
            self._emit(Send(attempt.session, commit))
        # A failed write loses the session first. Its bytes may still be on their way, so it is never called stopped.
        elif self._move(attempt, Event.DRAINED) and attempt.session.open:
            self._emit(Send(attempt.session, m.Stopped(number)))

    def _dismiss(self, room: int, failure: Failure, now: float) -> None:
        """The receiver's leg is over. End ours, now or when it comes."""
        if guest := self.guests.pop(room, None):
            self._emit(Failed(guest.request.id, failure))
        else:
            self._rejected.remember(room, Leg.RECEIVER, failure, now + self._timeout)

    def _stop(self, attempt: Attempt, event: Event, failure: Failure, now: float) -> None:
        room = attempt.ask.room
        owns_room = self._claims.get(room) is attempt
        if not self._move(attempt, event):
            return
        if owns_room and (event is Event.ABORT or room in self.guests):
            self._dismiss(room, failure, now)
        if attempt.phase is Phase.ENDED:
            return
        if event is Event.CANCEL:
            self._emit(Send(attempt.session, m.Abort(attempt.ask.attempt, room, failure)))
        if attempt.sequence and not attempt.sequence.ended:
            self._scheduler.end(attempt.sequence)
        for write in attempt.writes:
            self._emit(Abandon(write))
        self._settle(attempt, now)


def room_in_use(room: int) -> Failure:
    return Failure(409, f"bootstrap_room {room} is in use by another request")


def _has_state(source: Sequence, length: int, move: Move) -> bool:
    if move.whole:
        return source.held and source.launched == source.computed == length
    # A choice gets the last page of its prompt as a copy, which its first step makes.
    return source.computed >= length and (source.computed > len(source.request.prompt) or not source.steps)


def _is_sound(grant: m.Grant, layout: Layout, request: Request) -> bool:
    length, arenas = request.length, layout.arenas
    if request.move is not None and not request.move.whole:
        length, arenas = (length - 1) // layout.page_size * layout.page_size, [Arena.FULL] * len(grant.wanted[:1])

    def fits(extent: Extent) -> bool:
        arena, size, pages = extent.arena, layout.page_tokens(extent.arena), extent.pages
        first, stop = layout.first_kept(arena, length), 1 if arena is Arena.SLOT else length
        return (
            first <= extent.start < extent.stop == stop
            and (extent.start == first or extent.start % size == 0)
            and len(set(pages)) == len(pages) == pages_for(stop, size) - extent.start // size
            and all(0 <= page < layout.pages[arena] for page in pages)
        )

    return [extent.arena for extent in grant.wanted] == arenas and all(map(fits, grant.wanted))
