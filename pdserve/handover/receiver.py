"""The receiving side of the hand-over. Pure: events and a time come in, actions go out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from pdserve.errors import Failure
from pdserve.handover import messages as m
from pdserve.handover.actions import Action, Close, Pair, Send, Session, Verify
from pdserve.handover.routes import routes
from pdserve.handover.sender import room_in_use
from pdserve.request import Address, Cue, Failed, Receipt, Request, Room
from pdserve.sampling.params import SCORE
from pdserve.scheduler import Scheduler, Sequence
from pdserve.state.layout import Arena, Extent, Layout

OVERDUE_SECONDS = 5.0
"""A sender that has owed a Stopped for this long gets no new grant."""

FENCE_SECONDS = 30.0
"""After this long its session is closed, to get a fence instead. No timer ever frees a page."""

RESENDS = 1

FULL = Failure(503, "the worker has no room for a running request, and that does not wait")


class Phase(Enum):
    PAIRING = auto()
    ASKED = auto()
    OFFERED = auto()
    GRANTED = auto()
    VERIFYING = auto()
    QUARANTINED = auto()
    ENDED = auto()


class Event(Enum):
    PAIRED = auto()
    OFFER = auto()
    RESERVED = auto()
    COMMIT = auto()
    CHECKED = auto()
    ABORT = auto()  # from the sender, or its session is lost
    CANCEL = auto()  # from this side
    STOPPED = auto()  # or fenced


TRANSITIONS = {
    (Phase.PAIRING, Event.PAIRED): Phase.ASKED,
    (Phase.PAIRING, Event.ABORT): Phase.ENDED,
    (Phase.PAIRING, Event.CANCEL): Phase.ENDED,
    (Phase.ASKED, Event.OFFER): Phase.OFFERED,
    (Phase.ASKED, Event.ABORT): Phase.ENDED,
    (Phase.ASKED, Event.CANCEL): Phase.ENDED,
    (Phase.ASKED, Event.STOPPED): Phase.ENDED,
    (Phase.OFFERED, Event.RESERVED): Phase.GRANTED,
    (Phase.OFFERED, Event.ABORT): Phase.ENDED,
    (Phase.OFFERED, Event.CANCEL): Phase.ENDED,
    (Phase.OFFERED, Event.STOPPED): Phase.ENDED,
    (Phase.GRANTED, Event.COMMIT): Phase.VERIFYING,
    (Phase.GRANTED, Event.ABORT): Phase.QUARANTINED,  # writes may still be in flight
    (Phase.GRANTED, Event.CANCEL): Phase.QUARANTINED,
    (Phase.GRANTED, Event.STOPPED): Phase.ENDED,
    (Phase.VERIFYING, Event.CHECKED): Phase.ENDED,
    (Phase.VERIFYING, Event.CANCEL): Phase.ENDED,  # a commit says that every write has landed
    (Phase.QUARANTINED, Event.COMMIT): Phase.ENDED,
    (Phase.QUARANTINED, Event.STOPPED): Phase.ENDED,
}
"""Any other event is late or repeated, and changes nothing."""


@dataclass(eq=False)
class Peer:
    """A sender's replica while its session lasts. Without one, the lobby of an address that is being paired with."""

    address: Address
    session: Session | None = None
    attempts: dict[int, "Attempt"] = field(default_factory=dict)
    numbered: int = 0
    untold: list[m.Abort] = field(default_factory=list)  # to send once paired

    def number(self) -> int:
        self.numbered += 1
        return self.numbered - 1


@dataclass(eq=False)
class Attempt:
    peer: Peer
    number: int
    room: Room
    sequence: Sequence
    replaces: int | None = None
    resends: int = 0
    phase: Phase = Phase.PAIRING
    granted: list[Extent] = field(default_factory=list)  # the private pages that the sender may write
    commit: m.Commit | None = None
    parts: set[m.Part] = field(default_factory=set)  # that have been given to a Verify
    verifies: int = 0  # not yet answered
    intact: bool = True
    nbytes: int = 0
    since: float = 0.0  # when it entered its phase

    @property
    def session(self) -> Session:
        assert self.peer.session is not None
        return self.peer.session


class Receiver:
    def __init__(self, scheduler: Scheduler, layout: Layout, vocab: int, emit: Callable[[Action], None]) -> None:
        self._scheduler, self._layout, self._vocab, self._emit = scheduler, layout, vocab, emit
        self.rooms: dict[Room, Attempt] = {}  # attempts that still serve a request
        self._begun: dict[Attempt, None] = {}  # those of them that were offered, in that order, and so never many
        self.quarantine: list[Attempt] = []
        self._lobbies: dict[Address, Peer] = {}
        self._sessions: dict[Session, Peer] = {}  # until fenced

    def submit(self, request: Request, room: Room, now: float) -> None:
        if room in self.rooms:
            self._emit(Failed(request.id, room_in_use(room.number)))
        else:
            peer = self._peer(room)
            self._begin(Attempt(peer, peer.number(), room, Sequence.of(request, now)), now)

    def reject(self, room: Room, failure: Failure) -> None:
        """This worker refused its leg at the door. The sender should not wait for it."""
        if room not in self.rooms:
            peer = self._peer(room)
            self._tell(peer, m.Abort(peer.number(), room.number, failure))

    def cancel(self, room: Room, request: int, failure: Failure, now: float) -> None:
        if (attempt := self.rooms.get(room)) and attempt.sequence.request.id == request:
            self._fail(attempt, Event.CANCEL, failure, now)

    def paired(self, address: Address, session: Session, now: float) -> None:
        """Those in the lobby whose rooms belong to another replica go on to a new lobby."""
        lobby, self._sessions[session] = self._lobbies.pop(address), Peer(address, session)
        for abort in lobby.untold:
            peer = self._peer(Room(address, abort.room))
            self._tell(peer, m.Abort(peer.number(), abort.room, abort.failure))
        for attempt in lobby.attempts.values():
            attempt.peer = self._peer(attempt.room)
            attempt.number = attempt.peer.number()
            self._begin(attempt, now)

    def unpaired(self, address: Address, failure: Failure, now: float) -> list[m.Abort]:
        """Returns what the sender should be told, if it can be."""
        lobby = self._lobbies.pop(address)
        attempts = list(lobby.attempts.values())
        for attempt in attempts:
            self._fail(attempt, Event.ABORT, failure, now)
        return [*lobby.untold, *(m.Abort(attempt.number, attempt.room.number, failure) for attempt in attempts)]

    def lost(self, session: Session, failure: Failure, now: float) -> None:
        """The next request pairs anew."""
        session.open = False
        for attempt in list(self._sessions[session].attempts.values()):
            self._fail(attempt, Event.ABORT, failure, now)

    def fenced(self, session: Session, now: float) -> None:
        for attempt in [attempt for attempt in self.quarantine if attempt.session is session]:
            self._move(attempt, Event.STOPPED, now)
        del self._sessions[session]

    def receive(self, session: Session, message: m.ToReceiver, now: float) -> None:
        attempt = self._sessions[session].attempts.get(message.attempt) if session.open else None
        if attempt is None:
            return
        match message:
            case m.Offer() if self._move(attempt, Event.OFFER, now):
                self._begun[attempt] = None
            case m.Landed() if attempt.phase is Phase.GRANTED:
                extents = self._extents(attempt)
                if all((e := extents.get(p.route)) and e.start <= p.start < p.stop <= e.stop for p in message.parts):
                    self._verify(attempt, message.parts, last=False)
                else:
                    self._emit(Close(session, "it names state that was not granted"))
            case m.Commit() if attempt.phase is Phase.GRANTED and not self._is_whole(attempt, message):
                self._emit(Close(session, "its commit does not cover the request"))
            case m.Commit() if self._move(attempt, Event.COMMIT, now) and attempt.phase is Phase.VERIFYING:
                attempt.commit = message
                self._scheduler.ledger.retain(attempt.granted)  # verifying writes to them, and outlasts a cancel
                self._verify(attempt, message.parts, last=True)
            case m.Abort():
                self._fail(attempt, Event.ABORT, message.failure, now)
            case m.Stopped():
                self._fail(attempt, Event.STOPPED, Failure(503, f"{session.peer} gave up the hand-over"), now)

    def checked(self, verify: Verify, intact: bool, nbytes: int, now: float) -> None:
        """Answers each Verify once, even if its request has ended since."""
        if verify.last:
            self._scheduler.ledger.release(verify.granted)
        matches = (a for a in self._begun if a.peer.session is verify.session and a.number == verify.attempt)
        if (attempt := next(matches, None)) is None:
            return
        attempt.verifies, attempt.nbytes = attempt.verifies - 1, attempt.nbytes + nbytes
        attempt.intact &= intact
        if attempt.verifies or attempt.commit is None:
            return
        sequence, commit, session, nbytes = attempt.sequence, attempt.commit, attempt.session, attempt.nbytes
        if not attempt.intact:
            self._resend(attempt, now)
            return
        transfer = commit.transfer_seconds + now - attempt.since
        queue = max(0.0, now - sequence.arrived - commit.prefill_seconds - transfer)
        self._move(attempt, Event.CHECKED, now)
        self._emit(Send(session, m.Ack(attempt.number)))
        self._scheduler.counts["transfer_bytes"] += nbytes
        if (move := sequence.request.move) is not None:
            self._moved(attempt, move.whole)
            return
        self._scheduler.activate(sequence)
        receipt = Receipt(
            commit.cached_tokens, queue, commit.prefill_seconds, transfer, nbytes, session.backend, commit.scores
        )
        for output in self._scheduler.accept(sequence, commit.tokens, receipt):
            self._emit(output)

    def grant(self, now: float) -> None:
        """Moves first, and then by priority. A move that cannot have its pages at once is refused."""
        offered = [attempt for attempt in self._begun if attempt.phase is Phase.OFFERED]
        while offered and (blocked := self._grant(offered, now)):
            newcomers = (attempt.sequence for attempt in blocked if attempt.sequence.request.move is None)
            if not self._scheduler.make_room(newcomers, received=True):
                break
            offered = [attempt for attempt in offered if attempt.phase is Phase.OFFERED]
        for attempt in offered:
            if attempt.phase is Phase.OFFERED and attempt.sequence.request.move is not None:
                self._fail(attempt, Event.CANCEL, FULL, now)

    def overdue(self, now: float) -> list[Attempt]:
        return [attempt for attempt in self.quarantine if now - attempt.since >= OVERDUE_SECONDS]

    def offered(self) -> list[Sequence]:
        return [attempt.sequence for attempt in self._begun if attempt.phase is Phase.OFFERED]

    def expire(self, now: float) -> None:
        for attempt in self.quarantine:
            if attempt.session.open and now - attempt.since >= FENCE_SECONDS:
                self._emit(Close(attempt.session, f"its writes have not stopped after {FENCE_SECONDS:g} s"))

    def _grant(self, offered: list[Attempt], now: float) -> list[Attempt]:
        """Passes over senders that are overdue or have half of what there is. Returns those that found no room."""
        shares = self._scheduler.shares()

        def order(attempt: Attempt) -> tuple[bool, int, bool]:
            request = attempt.sequence.request
            goes_last = request.batch is not None and self._scheduler.goes_last(attempt.sequence, shares)
            return request.move is None, -request.priority, goes_last

        offered = sorted(offered, key=order)
        barred = {attempt.session.incarnation for attempt in self.overdue(now)}
        pages: defaultdict[str, Counter[Arena]] = defaultdict(Counter)
        largest: defaultdict[str, Counter[Arena]] = defaultdict(Counter)
        seats: Counter[str] = Counter()
        passed: set[str] = set()  # so that a sender's small prompts cannot overtake its large one for ever
        for attempt in [*self.quarantine, *self._begun]:
            if attempt.granted:
                for extent in attempt.granted:
                    pages[attempt.session.incarnation][extent.arena] += len(extent.pages)
                largest[attempt.session.incarnation] |= pages_in(attempt.granted)
                seats[attempt.session.incarnation] += attempt.phase is not Phase.QUARANTINED
        for index, attempt in enumerate(offered):
            sequence, peer = attempt.sequence, attempt.session.incarnation  # all its replicas freeze together
            if peer in passed or peer in barred:
                continue
            wanted = pages[peer] + self._scheduler.memory.needs(len(sequence.tokens))
            memory = self._scheduler.memory
            capped = memory.over_half(wanted) and not memory.is_little(wanted - largest[peer])
            capped = capped or 2 * (seats[peer] + 1) > self._scheduler.max_running
            if (pages[peer] and capped) or not self._scheduler.could_fit(sequence):
                passed.add(peer)
                continue
            if (granted := self._scheduler.reserve(sequence)) is None:
                return [each for each in offered[index:] if each.session.incarnation not in passed | barred]
            attempt.granted = granted
            pages[peer] += pages_in(granted)
            largest[peer] |= pages_in(granted)
            seats[peer] += 1
            self._move(attempt, Event.RESERVED, now)
            self._emit(Send(attempt.session, m.Grant(attempt.number, sequence.seed, granted)))
        return []

    def _peer(self, room: Room) -> Peer:
        for session, peer in self._sessions.items():
            if session.open and peer.address == room.server and session.serves(room.number):
                return peer
        if room.server not in self._lobbies:
            self._lobbies[room.server] = Peer(room.server)
            self._emit(Pair(room))
        return self._lobbies[room.server]

    def _tell(self, peer: Peer, abort: m.Abort) -> None:
        if peer.session is None:
            peer.untold.append(abort)
        else:
            self._emit(Send(peer.session, abort))

    def _move(self, attempt: Attempt, event: Event, now: float) -> bool:
        before = attempt.phase
        if (before, event) not in TRANSITIONS:
            return False
        attempt.phase, attempt.since = TRANSITIONS[before, event], now
        if before is Phase.QUARANTINED:
            self.quarantine.remove(attempt)
            self._scheduler.ledger.lift_quarantine(attempt.granted)
        elif attempt.phase in (Phase.QUARANTINED, Phase.ENDED):
            del self.rooms[attempt.room]
            self._begun.pop(attempt, None)
        if attempt.phase is Phase.QUARANTINED:
            self.quarantine.append(attempt)
            self._scheduler.ledger.quarantine(attempt.granted)
        elif attempt.phase is Phase.ENDED:
            del attempt.peer.attempts[attempt.number]
        return True

    def _begin(self, attempt: Attempt, now: float) -> None:
        self.rooms[attempt.room] = attempt.peer.attempts[attempt.number] = attempt
        if attempt.peer.session is not None:
            self._ask(attempt, now)

    def _ask(self, attempt: Attempt, now: float) -> None:
        request = attempt.sequence.request
        self._move(attempt, Event.PAIRED, now)
        about = m.digest(request), request.params.choices, len(request.resumed)
        self._emit(Send(attempt.session, m.Ask(attempt.number, attempt.room.number, *about, attempt.replaces)))

    def _fail(self, attempt: Attempt, event: Event, failure: Failure, now: float) -> None:
        served = attempt.phase is not Phase.QUARANTINED
        if self._move(attempt, event, now) and served:
            self._scheduler.end(attempt.sequence)
            self._emit(Failed(attempt.sequence.request.id, failure))
            if event is Event.CANCEL:
                self._tell(attempt.peer, m.Abort(attempt.number, attempt.room.number, failure))

    def _verify(self, attempt: Attempt, parts: list[m.Part], *, last: bool) -> None:
        fresh = [part for part in parts if part not in attempt.parts]
        attempt.parts.update(fresh)
        attempt.verifies += 1
        self._emit(Verify(attempt.session, attempt.number, attempt.granted, fresh, last))

    def _moved(self, attempt: Attempt, whole: bool) -> None:
        if whole:
            self._scheduler.activate(attempt.sequence)
            self._scheduler.counts["moved_in"] += 1
        else:
            for extent in attempt.granted:
                self._scheduler.memory.publish(attempt.sequence, extent.arena, extent.stop // self._layout.page_size)
            self._scheduler.end(attempt.sequence)
        self._emit(Cue(attempt.sequence.request.id, "moved"))

    def _resend(self, attempt: Attempt, now: float) -> None:
        self._scheduler.counts["transfer_corruptions"] += 1
        if attempt.resends >= RESENDS or not attempt.session.open:
            failure = Failure(502, f"the state from {attempt.session.peer} failed its checksum")
            self._fail(attempt, Event.CANCEL, failure, now)
            return
        self._move(attempt, Event.CHECKED, now)
        self._scheduler.end(attempt.sequence)
        again, peer = Sequence.of(attempt.sequence.request, attempt.sequence.arrived), attempt.peer
        self._begin(Attempt(peer, peer.number(), attempt.room, again, attempt.number, attempt.resends + 1), now)

    def _extents(self, attempt: Attempt) -> dict[tuple[int, int, int], Extent]:
        """What each route must bring."""
        granted, components = {extent.arena: extent for extent in attempt.granted}, self._layout.components
        ways = routes(attempt.session.layout, self._layout)
        arenas = {key: components[route.component].state.arena for key, route in ways.items()}
        return {key: granted[arena] for key, arena in arenas.items() if arena in granted}

    def _is_whole(self, attempt: Attempt, commit: m.Commit) -> bool:
        """A token for each choice, the logprobs asked for, and parts that tile what was granted, by every route."""
        request, extents = attempt.sequence.request, self._extents(attempt)
        params = request.params
        reached = {key: extent.start for key, extent in extents.items()}
        for part in sorted(commit.parts, key=lambda part: part.start):
            if reached.get(key := part.route) != part.start or part.stop <= part.start:
                return False
            reached[key] = part.stop
        return (
            all(reached[key] == extent.stop for key, extent in extents.items())
            and len(commit.tokens) == (0 if request.move else params.choices)
            and all(len(token.top_scores) == (params.top_logprobs or 0) * SCORE.size for token in commit.tokens)
            and all(len(token.asked_scores) == len(params.logprob_ids) * SCORE.size for token in commit.tokens)
            and len(commit.scores) == len(params.scored_rows(len(request.prompt))) * params.score_width * SCORE.size
            and all(token.is_within(self._vocab) for token in commit.tokens)
        )


def pages_in(extents: Iterable[Extent]) -> Counter[Arena]:
    pages: Counter[Arena] = Counter()
    for extent in extents:
        pages[extent.arena] += len(extent.pages)
    return pages
