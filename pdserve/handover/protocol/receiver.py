"""The receiving side of the hand-over. Pure: events and a time come in, actions go out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from pdserve.errors import Failure
from pdserve.handover.protocol import messages as m
from pdserve.handover.protocol.actions import Action, CloseAction, PairAction, SendAction, Session, VerifyAction
from pdserve.handover.protocol.rank_paths import rank_paths
from pdserve.handover.protocol.sender import room_in_use
from pdserve.ipc.request import Address, EngineRequest, MigrationEvent, PrefillStats, RequestFailed, Room
from pdserve.sampling.params import PACKED_LOGPROB
from pdserve.scheduler import Scheduler, Sequence
from pdserve.state.layout import CacheGroup, Extent, StateLayout

OVERDUE_SECONDS = 5.0
"""A sender that has owed a Stopped for this long gets no new grant."""

FENCE_SECONDS = 30.0
"""After this long its session is closed, to get a fence instead. No timer ever frees a page."""

MAX_RESENDS = 1

NO_ROOM_FOR_MIGRATION = Failure(503, "the worker has no room for a running request, and that does not wait")


class ReceiverPhase(Enum):
    PAIRING = auto()
    ASKED = auto()
    OFFERED = auto()
    GRANTED = auto()
    VERIFYING = auto()
    QUARANTINED = auto()
    ENDED = auto()


class ReceiverEvent(Enum):
    PAIRED = auto()
    OFFER = auto()
    RESERVED = auto()
    COMMIT = auto()
    CHECKED = auto()
    ABORT = auto()  # from the sender, or its session is lost
    CANCEL = auto()  # from this side
    STOPPED = auto()  # or fenced


TRANSITIONS = {
    (ReceiverPhase.PAIRING, ReceiverEvent.PAIRED): ReceiverPhase.ASKED,
    (ReceiverPhase.PAIRING, ReceiverEvent.ABORT): ReceiverPhase.ENDED,
    (ReceiverPhase.PAIRING, ReceiverEvent.CANCEL): ReceiverPhase.ENDED,
    (ReceiverPhase.ASKED, ReceiverEvent.OFFER): ReceiverPhase.OFFERED,
    (ReceiverPhase.ASKED, ReceiverEvent.ABORT): ReceiverPhase.ENDED,
    (ReceiverPhase.ASKED, ReceiverEvent.CANCEL): ReceiverPhase.ENDED,
    (ReceiverPhase.ASKED, ReceiverEvent.STOPPED): ReceiverPhase.ENDED,
    (ReceiverPhase.OFFERED, ReceiverEvent.RESERVED): ReceiverPhase.GRANTED,
    (ReceiverPhase.OFFERED, ReceiverEvent.ABORT): ReceiverPhase.ENDED,
    (ReceiverPhase.OFFERED, ReceiverEvent.CANCEL): ReceiverPhase.ENDED,
    (ReceiverPhase.OFFERED, ReceiverEvent.STOPPED): ReceiverPhase.ENDED,
    (ReceiverPhase.GRANTED, ReceiverEvent.COMMIT): ReceiverPhase.VERIFYING,
    (ReceiverPhase.GRANTED, ReceiverEvent.ABORT): ReceiverPhase.QUARANTINED,  # writes may still be in flight
    (ReceiverPhase.GRANTED, ReceiverEvent.CANCEL): ReceiverPhase.QUARANTINED,
    (ReceiverPhase.GRANTED, ReceiverEvent.STOPPED): ReceiverPhase.ENDED,
    (ReceiverPhase.VERIFYING, ReceiverEvent.CHECKED): ReceiverPhase.ENDED,
    (ReceiverPhase.VERIFYING, ReceiverEvent.CANCEL): ReceiverPhase.ENDED,  # a commit says that every write has landed
    (ReceiverPhase.QUARANTINED, ReceiverEvent.COMMIT): ReceiverPhase.ENDED,
    (ReceiverPhase.QUARANTINED, ReceiverEvent.STOPPED): ReceiverPhase.ENDED,
}
"""Any other event is late or repeated, and changes nothing."""


@dataclass(eq=False)
class SenderPeer:
    """A sender's replica while its session lasts. Without one, the lobby of an address that is being paired with."""

    address: Address
    session: Session | None = None
    attempts: dict[int, "ReceiverAttempt"] = field(default_factory=dict)
    numbered: int = 0
    untold: list[m.Abort] = field(default_factory=list)  # to send once paired

    def number(self) -> int:
        self.numbered += 1
        return self.numbered - 1


@dataclass(eq=False)
class ReceiverAttempt:
    peer: SenderPeer
    number: int
    room: Room
    sequence: Sequence
    replaces: int | None = None
    resends: int = 0
    phase: ReceiverPhase = ReceiverPhase.PAIRING
    granted: list[Extent] = field(default_factory=list)  # the private pages that the sender may write
    commit: m.Commit | None = None
    parts: set[m.LandedRange] = field(default_factory=set)  # that have been given to a Verify
    verifies: int = 0  # not yet answered
    intact: bool = True
    nbytes: int = 0
    since: float = 0.0  # when it entered its phase

    @property
    def session(self) -> Session:
        assert self.peer.session is not None
        return self.peer.session


class Receiver:
    def __init__(self, scheduler: Scheduler, layout: StateLayout, vocab: int, emit: Callable[[Action], None]) -> None:
        self._scheduler, self._layout, self._vocab, self._emit = scheduler, layout, vocab, emit
        self.rooms: dict[Room, ReceiverAttempt] = {}  # attempts that still serve a request
        self._begun: dict[
            ReceiverAttempt, None
        ] = {}  # those of them that were offered, in that order, and so never many
        self.quarantine: list[ReceiverAttempt] = []
        self._lobbies: dict[Address, SenderPeer] = {}
        self._sessions: dict[Session, SenderPeer] = {}  # until fenced

    def submit(self, request: EngineRequest, room: Room, now: float) -> None:
        if room in self.rooms:
            self._emit(RequestFailed(request.id, room_in_use(room.number)))
        else:
            peer = self._peer(room)
            self._begin(ReceiverAttempt(peer, peer.number(), room, Sequence.from_request(request, now)), now)

    def reject(self, room: Room, failure: Failure) -> None:
        """This worker refused its leg at the door. The sender should not wait for it."""
        if room not in self.rooms:
            peer = self._peer(room)
            self._tell(peer, m.Abort(peer.number(), room.number, failure))

    def cancel(self, room: Room, request: int, failure: Failure, now: float) -> None:
        if (attempt := self.rooms.get(room)) and attempt.sequence.request.id == request:
            self._fail(attempt, ReceiverEvent.CANCEL, failure, now)

    def on_paired(self, address: Address, session: Session, now: float) -> None:
        """Those in the lobby whose rooms belong to another replica go on to a new lobby."""
        lobby, self._sessions[session] = self._lobbies.pop(address), SenderPeer(address, session)
        for abort in lobby.untold:
            peer = self._peer(Room(address, abort.room))
            self._tell(peer, m.Abort(peer.number(), abort.room, abort.failure))
        for attempt in lobby.attempts.values():
            attempt.peer = self._peer(attempt.room)
            attempt.number = attempt.peer.number()
            self._begin(attempt, now)

    def on_pairing_failed(self, address: Address, failure: Failure, now: float) -> list[m.Abort]:
        """Returns what the sender should be told, if it can be."""
        lobby = self._lobbies.pop(address)
        attempts = list(lobby.attempts.values())
        for attempt in attempts:
            self._fail(attempt, ReceiverEvent.ABORT, failure, now)
        return [*lobby.untold, *(m.Abort(attempt.number, attempt.room.number, failure) for attempt in attempts)]

    def on_session_lost(self, session: Session, failure: Failure, now: float) -> None:
        """The next request pairs anew."""
        session.is_open = False
        for attempt in list(self._sessions[session].attempts.values()):
            self._fail(attempt, ReceiverEvent.ABORT, failure, now)

    def on_fenced(self, session: Session, now: float) -> None:
        for attempt in [attempt for attempt in self.quarantine if attempt.session is session]:
            self._move(attempt, ReceiverEvent.STOPPED, now)
        del self._sessions[session]

    def on_message(self, session: Session, message: m.ToReceiver, now: float) -> None:
        attempt = self._sessions[session].attempts.get(message.attempt) if session.is_open else None
        if attempt is None:
            return
        match message:
            case m.Offer() if self._move(attempt, ReceiverEvent.OFFER, now):
                self._begun[attempt] = None
            case m.Landed() if attempt.phase is ReceiverPhase.GRANTED:
                extents = self._extents(attempt)
                if all(
                    (e := extents.get(p.path_key)) and e.start <= p.start < p.stop <= e.stop for p in message.ranges
                ):
                    self._verify(attempt, message.ranges, last=False)
                else:
                    self._emit(CloseAction(session, "it names state that was not granted"))
            case m.Commit() if attempt.phase is ReceiverPhase.GRANTED and not self._is_whole(attempt, message):
                self._emit(CloseAction(session, "its commit does not cover the request"))
            case m.Commit() if (
                self._move(attempt, ReceiverEvent.COMMIT, now) and attempt.phase is ReceiverPhase.VERIFYING
            ):
                attempt.commit = message
                self._scheduler.ledger.retain(attempt.granted)  # verifying writes to them, and outlasts a cancel
                self._verify(attempt, message.ranges, last=True)
            case m.Abort():
                self._fail(attempt, ReceiverEvent.ABORT, message.failure, now)
            case m.Stopped():
                self._fail(attempt, ReceiverEvent.STOPPED, Failure(503, f"{session.peer} gave up the hand-over"), now)

    def on_verified(self, verify: VerifyAction, intact: bool, nbytes: int, now: float) -> None:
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
        queue = max(0.0, now - sequence.arrived_at - commit.prefill_seconds - transfer)
        self._move(attempt, ReceiverEvent.CHECKED, now)
        self._emit(SendAction(session, m.Ack(attempt.number)))
        self._scheduler.counts["transfer_bytes"] += nbytes
        if (move := sequence.request.migration) is not None:
            self._moved(attempt, move.is_cutover)
            return
        self._scheduler.start_received(sequence)
        receipt = PrefillStats(
            commit.cached_tokens,
            queue,
            commit.prefill_seconds,
            transfer,
            nbytes,
            session.backend,
            commit.prompt_logprobs,
        )
        for output in self._scheduler.append_tokens(sequence, commit.tokens, receipt):
            self._emit(output)

    def make_grants(self, now: float) -> None:
        """Moves first, and then by priority. A move that cannot have its pages at once is refused."""
        offered = [attempt for attempt in self._begun if attempt.phase is ReceiverPhase.OFFERED]
        while offered and (blocked := self._grant(offered, now)):
            newcomers = (attempt.sequence for attempt in blocked if attempt.sequence.request.migration is None)
            if not self._scheduler.preempt_for(newcomers, received=True):
                break
            offered = [attempt for attempt in offered if attempt.phase is ReceiverPhase.OFFERED]
        for attempt in offered:
            if attempt.phase is ReceiverPhase.OFFERED and attempt.sequence.request.migration is not None:
                self._fail(attempt, ReceiverEvent.CANCEL, NO_ROOM_FOR_MIGRATION, now)

    def overdue_attempts(self, now: float) -> list[ReceiverAttempt]:
        return [attempt for attempt in self.quarantine if now - attempt.since >= OVERDUE_SECONDS]

    def offered_sequences(self) -> list[Sequence]:
        return [attempt.sequence for attempt in self._begun if attempt.phase is ReceiverPhase.OFFERED]

    def expire(self, now: float) -> None:
        for attempt in self.quarantine:
            if attempt.session.is_open and now - attempt.since >= FENCE_SECONDS:
                self._emit(CloseAction(attempt.session, f"its writes have not stopped after {FENCE_SECONDS:g} s"))

    def _grant(self, offered: list[ReceiverAttempt], now: float) -> list[ReceiverAttempt]:
        """Passes over senders that are overdue or have half of what there is. Returns those that found no room."""
        shares = self._scheduler.fair_shares()

        def order(attempt: ReceiverAttempt) -> tuple[bool, int, bool]:
            request = attempt.sequence.request
            goes_last = request.first_in_group is not None and self._scheduler.goes_last(attempt.sequence, shares)
            return request.migration is None, -request.priority, goes_last

        offered = sorted(offered, key=order)
        barred = {attempt.session.incarnation for attempt in self.overdue_attempts(now)}
        pages: defaultdict[str, Counter[CacheGroup]] = defaultdict(Counter)
        largest: defaultdict[str, Counter[CacheGroup]] = defaultdict(Counter)
        seats: Counter[str] = Counter()
        passed: set[str] = set()  # so that a sender's small prompts cannot overtake its large one for ever
        for attempt in [*self.quarantine, *self._begun]:
            if attempt.granted:
                for extent in attempt.granted:
                    pages[attempt.session.incarnation][extent.cache_group] += len(extent.pages)
                largest[attempt.session.incarnation] |= count_pages(attempt.granted)
                seats[attempt.session.incarnation] += attempt.phase is not ReceiverPhase.QUARANTINED
        for index, attempt in enumerate(offered):
            sequence, peer = attempt.sequence, attempt.session.incarnation  # all its replicas freeze together
            if peer in passed or peer in barred:
                continue
            wanted = pages[peer] + self._scheduler.cache_manager.pages_needed(len(sequence.token_ids))
            memory = self._scheduler.cache_manager
            capped = memory.exceeds_half_of_pool(wanted) and not memory.is_small_share(wanted - largest[peer])
            capped = capped or 2 * (seats[peer] + 1) > self._scheduler.max_running
            if (pages[peer] and capped) or not self._scheduler.could_fit(sequence):
                passed.add(peer)
                continue
            if (granted := self._scheduler.reserve(sequence)) is None:
                return [each for each in offered[index:] if each.session.incarnation not in passed | barred]
            attempt.granted = granted
            pages[peer] += count_pages(granted)
            largest[peer] |= count_pages(granted)
            seats[peer] += 1
            self._move(attempt, ReceiverEvent.RESERVED, now)
            self._emit(SendAction(attempt.session, m.Grant(attempt.number, sequence.seed, granted)))
        return []

    def _peer(self, room: Room) -> SenderPeer:
        for session, peer in self._sessions.items():
            if session.is_open and peer.address == room.server and session.serves(room.number):
                return peer
        if room.server not in self._lobbies:
            self._lobbies[room.server] = SenderPeer(room.server)
            self._emit(PairAction(room))
        return self._lobbies[room.server]

    def _tell(self, peer: SenderPeer, abort: m.Abort) -> None:
        if peer.session is None:
            peer.untold.append(abort)
        else:
            self._emit(SendAction(peer.session, abort))

    def _move(self, attempt: ReceiverAttempt, event: ReceiverEvent, now: float) -> bool:
        before = attempt.phase
        if (before, event) not in TRANSITIONS:
            return False
        attempt.phase, attempt.since = TRANSITIONS[before, event], now
        if before is ReceiverPhase.QUARANTINED:
            self.quarantine.remove(attempt)
            self._scheduler.ledger.lift_quarantine(attempt.granted)
        elif attempt.phase in (ReceiverPhase.QUARANTINED, ReceiverPhase.ENDED):
            del self.rooms[attempt.room]
            self._begun.pop(attempt, None)
        if attempt.phase is ReceiverPhase.QUARANTINED:
            self.quarantine.append(attempt)
            self._scheduler.ledger.quarantine(attempt.granted)
        elif attempt.phase is ReceiverPhase.ENDED:
            del attempt.peer.attempts[attempt.number]
        return True

    def _begin(self, attempt: ReceiverAttempt, now: float) -> None:
        self.rooms[attempt.room] = attempt.peer.attempts[attempt.number] = attempt
        if attempt.peer.session is not None:
            self._ask(attempt, now)

    def _ask(self, attempt: ReceiverAttempt, now: float) -> None:
        request = attempt.sequence.request
        self._move(attempt, ReceiverEvent.PAIRED, now)
        about = m.request_digest(request), request.params.num_choices, len(request.resumed_tokens)
        self._emit(SendAction(attempt.session, m.Ask(attempt.number, attempt.room.number, *about, attempt.replaces)))

    def _fail(self, attempt: ReceiverAttempt, event: ReceiverEvent, failure: Failure, now: float) -> None:
        served = attempt.phase is not ReceiverPhase.QUARANTINED
        if self._move(attempt, event, now) and served:
            self._scheduler.finish(attempt.sequence)
            self._emit(RequestFailed(attempt.sequence.request.id, failure))
            if event is ReceiverEvent.CANCEL:
                self._tell(attempt.peer, m.Abort(attempt.number, attempt.room.number, failure))

    def _verify(self, attempt: ReceiverAttempt, parts: list[m.LandedRange], *, last: bool) -> None:
        fresh = [part for part in parts if part not in attempt.parts]
        attempt.parts.update(fresh)
        attempt.verifies += 1
        self._emit(VerifyAction(attempt.session, attempt.number, attempt.granted, fresh, last))

    def _moved(self, attempt: ReceiverAttempt, whole: bool) -> None:
        if whole:
            self._scheduler.start_received(attempt.sequence)
            self._scheduler.counts["moved_in"] += 1
        else:
            for extent in attempt.granted:
                self._scheduler.cache_manager.publish(
                    attempt.sequence, extent.cache_group, extent.stop // self._layout.page_size
                )
            self._scheduler.finish(attempt.sequence)
        self._emit(MigrationEvent(attempt.sequence.request.id, "moved"))

    def _resend(self, attempt: ReceiverAttempt, now: float) -> None:
        self._scheduler.counts["transfer_corruptions"] += 1
        if attempt.resends >= MAX_RESENDS or not attempt.session.is_open:
            failure = Failure(502, f"the state from {attempt.session.peer} failed its checksum")
            self._fail(attempt, ReceiverEvent.CANCEL, failure, now)
            return
        self._move(attempt, ReceiverEvent.CHECKED, now)
        self._scheduler.finish(attempt.sequence)
        again, peer = Sequence.from_request(attempt.sequence.request, attempt.sequence.arrived_at), attempt.peer
        self._begin(ReceiverAttempt(peer, peer.number(), attempt.room, again, attempt.number, attempt.resends + 1), now)

    def _extents(self, attempt: ReceiverAttempt) -> dict[tuple[int, int, int], Extent]:
        """What each route must bring."""
        granted, components = {extent.cache_group: extent for extent in attempt.granted}, self._layout.components
        ways = rank_paths(attempt.session.layout, self._layout)
        arenas = {key: components[route.component].state.cache_group for key, route in ways.items()}
        return {key: granted[arena] for key, arena in arenas.items() if arena in granted}

    def _is_whole(self, attempt: ReceiverAttempt, commit: m.Commit) -> bool:
        """A token for each choice, the logprobs asked for, and parts that tile what was granted, by every route."""
        request, extents = attempt.sequence.request, self._extents(attempt)
        params = request.params
        reached = {key: extent.start for key, extent in extents.items()}
        for part in sorted(commit.ranges, key=lambda part: part.start):
            if reached.get(key := part.path_key) != part.start or part.stop <= part.start:
                return False
            reached[key] = part.stop
        return (
            all(reached[key] == extent.stop for key, extent in extents.items())
            and len(commit.tokens) == (0 if request.migration else params.num_choices)
            and all(
                len(token.packed_top_logprobs) == (params.top_logprobs or 0) * PACKED_LOGPROB.size
                for token in commit.tokens
            )
            and all(
                len(token.packed_requested_logprobs) == len(params.logprob_ids) * PACKED_LOGPROB.size
                for token in commit.tokens
            )
            and len(commit.prompt_logprobs)
            == len(params.prompt_logprob_rows(len(request.prompt))) * params.logprobs_per_token * PACKED_LOGPROB.size
            and all(token.is_within(self._vocab) for token in commit.tokens)
        )


def count_pages(extents: Iterable[Extent]) -> Counter[CacheGroup]:
    pages: Counter[CacheGroup] = Counter()
    for extent in extents:
        pages[extent.cache_group] += len(extent.pages)
    return pages
