"""The sending side of the hand-over. Pure: events and a time come in, actions go out."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import takewhile

from msgspec.structs import replace

from pdserve.errors import Failure
from pdserve.handover.protocol import messages as m
from pdserve.handover.protocol.actions import AbandonAction, Action, CloseAction, SendAction, Session, WriteAction
from pdserve.handover.protocol.offers import OfferBacklog
from pdserve.handover.protocol.rooms import HandoverSide, RejectedRooms, SeenAttempts
from pdserve.ipc.request import EngineRequest, MigrationEvent, MigrationSpec, PrefillStats, RequestFailed, TokenOutput
from pdserve.sampling.params import SampledToken
from pdserve.scheduler import Scheduler, SchedulerOutput, Sequence
from pdserve.scheduler.fair_queue import FairQueue
from pdserve.state.layout import CacheGroup, Extent, StateLayout, pages_for

MIGRATION_CLAIM_SECONDS = 2.0
"""For a receiver to ask for a move. It asks for copies one by one, so these wait for as long as any is in hand."""

UNCLAIMED = Failure(503, "no worker has come for the request")
NOT_RUNNING = Failure(503, "the request is not running, so it has no state to move")


class SenderPhase(Enum):
    ASKED = auto()
    OFFERED = auto()
    WRITING = auto()
    COMMITTED = auto()
    DRAINING = auto()
    ENDED = auto()


class SenderEvent(Enum):
    TURN = auto()  # the request nears admission
    GRANT = auto()
    LANDED = auto()  # the first token is drawn and every write has landed
    ACK = auto()
    RESEND = auto()
    ABORT = auto()  # from the receiver, or its session is lost
    CANCEL = auto()  # from this side
    DRAINED = auto()


TRANSITIONS = {
    (SenderPhase.ASKED, SenderEvent.TURN): SenderPhase.OFFERED,
    (SenderPhase.ASKED, SenderEvent.ABORT): SenderPhase.DRAINING,
    (SenderPhase.ASKED, SenderEvent.CANCEL): SenderPhase.DRAINING,
    (SenderPhase.OFFERED, SenderEvent.GRANT): SenderPhase.WRITING,
    (SenderPhase.OFFERED, SenderEvent.ABORT): SenderPhase.DRAINING,
    (SenderPhase.OFFERED, SenderEvent.CANCEL): SenderPhase.DRAINING,
    (SenderPhase.WRITING, SenderEvent.LANDED): SenderPhase.COMMITTED,
    (SenderPhase.WRITING, SenderEvent.ABORT): SenderPhase.DRAINING,
    (SenderPhase.WRITING, SenderEvent.CANCEL): SenderPhase.DRAINING,
    (SenderPhase.COMMITTED, SenderEvent.ACK): SenderPhase.ENDED,
    (SenderPhase.COMMITTED, SenderEvent.RESEND): SenderPhase.ENDED,
    (SenderPhase.COMMITTED, SenderEvent.ABORT): SenderPhase.DRAINING,
    (SenderPhase.COMMITTED, SenderEvent.CANCEL): SenderPhase.ENDED,  # the receiver has all it needs, and may go on
    (SenderPhase.DRAINING, SenderEvent.DRAINED): SenderPhase.ENDED,
}
"""Any other event is late or repeated, and changes nothing."""


@dataclass(eq=False)
class LocalRequest:
    """This worker's leg of a request."""

    request: EngineRequest
    room: int
    arrived: float


@dataclass(eq=False)
class SenderAttempt:
    session: Session
    ask: m.Ask
    arrived: float
    phase: SenderPhase = SenderPhase.ASKED
    request: EngineRequest | None = None  # this worker's leg, once both are here
    length: int = 0  # of the prompt, from then on
    pages: Counter[CacheGroup] = field(default_factory=Counter)  # that the prompt needs on this worker
    sequence: Sequence | None = None
    wanted: list[Extent] = field(default_factory=list)
    sent: int = 0  # tokens up to here have been given to writes
    writes: list[WriteAction] = field(default_factory=list)  # not yet drained
    parts: list[m.LandedRange] = field(default_factory=list)
    tokens: list[SampledToken] = field(default_factory=list)
    drawn: float | None = None  # when its last write was known
    receipt: PrefillStats = field(default_factory=PrefillStats)
    nbytes: int = 0


class Sender:
    def __init__(self, scheduler: Scheduler, timeout: float, emit: Callable[[Action], None]) -> None:
        self._scheduler, self._timeout, self._emit = scheduler, timeout, emit
        self.requests: dict[int, LocalRequest] = {}  # by room
        self.attempts: dict[tuple[Session, int], SenderAttempt] = {}
        self._claims: dict[int, SenderAttempt] = {}  # the attempt that each room belongs to
        self._queues: defaultdict[Session, FairQueue[SenderAttempt]] = defaultdict(FairQueue)  # both legs are here
        self._begun: dict[SenderAttempt, None] = {}  # offered or beyond, and so never many
        self._ungranted: Counter[Session] = Counter()  # tokens that are queued or offered
        self._rejected = RejectedRooms()
        self._moves: dict[int, LocalRequest] = {}  # by room, until they have been seen to be over
        self._last_move = 0.0  # when a receiver last had one in hand
        self._seen: dict[Session, SeenAttempts] = {}

    def submit(self, request: EngineRequest, room: int, now: float) -> None:
        if room in self.requests:
            self._emit(RequestFailed(request.id, room_in_use(room)))
        elif (failure := self._rejected.collect(room, HandoverSide.SENDER)) is not None:
            self._emit(RequestFailed(request.id, failure))
        else:
            self.requests[room] = LocalRequest(request, room, now)
            if request.migration is not None:
                self._moves[room] = self.requests[room]
            self._enqueue(room)

    def reject(self, room: int, failure: Failure, now: float) -> None:
        """This worker refused its leg at the door."""
        if room not in self.requests:
            self.cancel(room, failure, now)

    def on_receiver_failed(self, room: int, failure: Failure, now: float) -> None:
        """A receiver's leg ended before it asked."""
        if room not in self._claims:
            self._dismiss(room, failure, now)

    def cancel(self, room: int, failure: Failure, now: float) -> None:
        if room in self._claims:
            self._stop(self._claims[room], SenderEvent.CANCEL, failure, now)
            return
        if guest := self.requests.pop(room, None):
            self._emit(RequestFailed(guest.request.id, failure))
        self._rejected.remember(room, HandoverSide.SENDER, failure, now + self._timeout)

    def on_message(self, session: Session, message: m.ToSender, now: float) -> None:
        if not session.is_open:
            return
        attempt = self.attempts.get((session, message.attempt))
        match message:
            case m.Ask() if self._first_heard(session, message.attempt):
                self._asked(SenderAttempt(session, message, now), now)
            case m.Ask(replaces=int(replaced)) if earlier := self.attempts.get((session, replaced)):
                # Its own Abort overtook it, and nothing else will end the attempt that it replaces.
                failure = Failure(503, "the state arrived damaged, and the decode worker no longer has the request")
                self._stop(earlier, SenderEvent.ABORT, failure, now)
            case m.Grant() if attempt and self._move(attempt, SenderEvent.GRANT):
                self._granted(attempt, message, now)
            case m.Ack() if attempt and self._move(attempt, SenderEvent.ACK):
                self._acknowledged(attempt, now)
            case m.Abort() if attempt:
                self._stop(attempt, SenderEvent.ABORT, message.failure, now)
            case m.Abort():
                if self._first_heard(session, message.attempt):
                    self.on_receiver_failed(message.room, message.failure, now)
                self._emit(SendAction(session, m.Stopped(message.attempt)))

    def on_session_lost(self, session: Session, failure: Failure, now: float) -> None:
        session.is_open = False
        self._seen.pop(session, None)
        for attempt in [attempt for attempt in self.attempts.values() if attempt.session is session]:
            self._stop(attempt, SenderEvent.ABORT, failure, now)
        self._queues.pop(session, None)

    def make_offers(self) -> None:
        """Offer a chunk beyond the steps in flight. What a full or slow receiver sits on counts against it alone."""
        if not any(self._queues.values()):
            return
        backlog = self._backlog()
        priorities = {session: next(queue.lanes()).priority for session, queue in self._queues.items() if queue}
        for session in sorted(priorities, key=lambda session: -priorities[session]):
            while (attempt := self._next_offer(session, backlog)) is not None:
                assert attempt.request is not None
                self._queues[session].serve(attempt)
                self._move(attempt, SenderEvent.TURN)
                self._begun[attempt] = None
                backlog.add_offer(session, attempt.request, attempt.pages)
                self._emit(SendAction(session, m.Offer(attempt.ask.attempt)))

    def on_step_scheduled(self, step: SchedulerOutput) -> None:
        """Write cache hits at once, and this step's tokens as their layers finish."""
        for sequence, start, stop, _, _ in step.scheduled:
            if sequence.hands_over:
                attempt = self._attempt_of(sequence)
                self._write(attempt, sequence, start, ready=True)
                self._write(attempt, sequence, stop, ready=False)

    def on_first_tokens(
        self, sequence: Sequence, tokens: list[SampledToken], receipt: PrefillStats, now: float
    ) -> None:
        attempt = self._attempt_of(sequence)
        attempt.tokens, attempt.receipt, attempt.drawn = tokens, receipt, now
        self._scheduler.finish(sequence)
        self._settle(attempt, now)

    def on_write_drained(self, write: WriteAction, parts: list[m.LandedRange] | None, nbytes: int, now: float) -> None:
        """A write has drained on every rank. It has parts only if all of it landed."""
        attempt = self.attempts[write.session, write.attempt]
        attempt.writes.remove(write)
        self._scheduler.ledger.release([write.source])
        if parts is not None:
            attempt.parts += parts
            attempt.nbytes += nbytes
            self._scheduler.counts["transfer_bytes"] += nbytes
            if (
                attempt.phase is SenderPhase.WRITING
                and write.source.cache_group is not CacheGroup.RECURRENT
                and write.source.stop < attempt.length
            ):
                self._emit(SendAction(attempt.session, m.Landed(write.attempt, parts)))
        self._settle(attempt, now)

    def expire(self, now: float) -> None:
        self._rejected.expire(now)
        late = Failure(504, f"the prefill worker got no request for this room within {self._timeout:g} s")
        for attempt in list(takewhile(lambda attempt: now >= attempt.arrived + self._timeout, self._claims.values())):
            if attempt.ask.room not in self.requests:
                self._stop(attempt, SenderEvent.CANCEL, late, now)
        self._moves = {room: guest for room, guest in self._moves.items() if self.requests.get(room) is guest}
        if any(room in self._claims for room in self._moves):
            self._last_move = now
        for room, guest in self._moves.items():
            paused = guest.request.migration is not None and guest.request.migration.is_cutover
            since = guest.arrived if paused else max(guest.arrived, self._last_move)
            if room not in self._claims and now - since >= MIGRATION_CLAIM_SECONDS:
                self.cancel(room, UNCLAIMED, now)

    def num_blocked_tokens(self) -> int:
        """Those that wait for a receiver which sits on an offer, and so has no room."""
        return sum(
            self._ungranted[s] for s in {each.session for each in self._begun if each.phase is SenderPhase.OFFERED}
        )

    def has_begun(self, room: int) -> bool:
        return room in self._claims and self._claims[room].phase in (SenderPhase.WRITING, SenderPhase.COMMITTED)

    def _backlog(self) -> OfferBacklog:
        backlog = OfferBacklog(self._scheduler)
        for attempt in self._begun:
            assert attempt.request is not None
            if attempt.phase is SenderPhase.OFFERED:
                backlog.add_offer(attempt.session, attempt.request, attempt.pages)
            elif attempt.sequence and not attempt.sequence.finished:
                backlog.add_prompt(attempt.request, attempt.sequence.num_uncomputed_tokens)
                backlog.add_pages(attempt.session, attempt.pages)
            elif attempt.writes:
                backlog.add_pages(attempt.session, attempt.pages)
        return backlog

    def _next_offer(self, session: Session, backlog: OfferBacklog) -> SenderAttempt | None:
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

    def _attempt_of(self, sequence: Sequence) -> SenderAttempt:
        assert sequence.request.room is not None
        return self._claims[sequence.request.room.number]

    def _move(self, attempt: SenderAttempt, event: SenderEvent) -> bool:
        if (attempt.phase, event) not in TRANSITIONS:
            return False
        if attempt.phase is SenderPhase.ASKED:
            self._queues[attempt.session].discard(attempt)
        if attempt.phase in (SenderPhase.ASKED, SenderPhase.OFFERED) and event is not SenderEvent.TURN:
            self._ungranted -= Counter({attempt.session: attempt.length})
        attempt.phase = TRANSITIONS[attempt.phase, event]
        if attempt.phase in (SenderPhase.DRAINING, SenderPhase.ENDED) and self._claims.get(attempt.ask.room) is attempt:
            del self._claims[attempt.ask.room]
        if attempt.phase is SenderPhase.ENDED:
            del self.attempts[attempt.session, attempt.ask.attempt]
            self._begun.pop(attempt, None)
        return True

    def _enqueue(self, room: int) -> None:
        if room in self.requests and (attempt := self._claims.get(room)):
            request = attempt.request = self.requests[room].request
            attempt.length, attempt.pages = (
                request.num_prefill_tokens,
                self._scheduler.cache_manager.pages_needed(request.num_prefill_tokens),
            )
            self._queues[attempt.session].add(attempt, request)
            self._ungranted[attempt.session] += attempt.length

    def _asked(self, attempt: SenderAttempt, now: float) -> None:
        ask = attempt.ask
        self.attempts[attempt.session, ask.attempt] = attempt
        if ask.replaces is not None and (earlier := self.attempts.get((attempt.session, ask.replaces))):
            self._move(earlier, SenderEvent.RESEND)
        failure = (
            room_in_use(ask.room)
            if ask.room in self._claims
            else self._rejected.collect(ask.room, HandoverSide.RECEIVER)
        )
        if failure is None and ask.replaces is not None and ask.room not in self.requests:
            failure = Failure(503, "the state arrived damaged, and the prefill worker no longer has the request")
        if failure is None:
            self._claims[ask.room] = attempt
            self._enqueue(ask.room)
        else:
            self._stop(attempt, SenderEvent.CANCEL, failure, now)

    def _granted(self, attempt: SenderAttempt, grant: m.Grant, now: float) -> None:
        guest, peer = self.requests[attempt.ask.room], attempt.session.layout
        if attempt.ask.digest != m.request_digest(guest.request):
            failure = Failure(409, f"the two legs of room {guest.room} carry different prompts or sampling settings")
            self._stop(attempt, SenderEvent.CANCEL, failure, now)
        elif not _is_sound(grant, peer, guest.request):
            self._emit(CloseAction(attempt.session, "it granted pages that do not fit the request or its pool"))
        elif guest.request.migration is not None:
            attempt.wanted = grant.wanted
            self._send_running(attempt, guest.request, guest.request.migration, now)
        else:
            attempt.wanted = grant.wanted
            attempt.sequence = Sequence.from_request(guest.request, guest.arrived)
            attempt.sequence.seed, attempt.sequence.hands_over = grant.seed, True
            self._scheduler.add(attempt.sequence)

    def _send_running(self, attempt: SenderAttempt, request: EngineRequest, move: MigrationSpec, now: float) -> None:
        """The sequence stays as it is, so it can go on here if the receiver fails."""
        assert move.source_request_id is not None
        source = next(
            (s for s in self._scheduler.sequences_of(move.source_request_id) if s.choice == request.first_choice), None
        )
        if source is None or source in self._scheduler.reserved or not _has_state(source, attempt.length, move):
            self._stop(attempt, SenderEvent.CANCEL, NOT_RUNNING, now)
            return
        self._write(attempt, source, attempt.length, ready=True)
        attempt.drawn = now
        self._settle(attempt, now)

    def _acknowledged(self, attempt: SenderAttempt, now: float) -> None:
        request, receipt = self.requests.pop(attempt.ask.room).request, attempt.receipt
        for index, token in enumerate(attempt.tokens):
            self._emit(
                TokenOutput(request.id, request.first_choice + index, token, "length", None if index else receipt)
            )
        if request.migration is not None:
            self._last_move = now
            self._scheduler.counts["moved_out"] += request.migration.is_cutover
            self._emit(MigrationEvent(request.id, "moved"))

    def _write(self, attempt: SenderAttempt, sequence: Sequence, stop: int, *, ready: bool) -> None:
        for wanted in attempt.wanted:
            start, whole = max(attempt.sent, wanted.start), wanted.cache_group is CacheGroup.RECURRENT
            if stop < attempt.length if whole else start >= stop:
                continue
            source = self._scheduler.cache_manager.extent(sequence, wanted.cache_group, start, min(stop, wanted.stop))
            destination = wanted if whole else wanted.cut(start, source.stop, attempt.session.layout.page_size)
            self._scheduler.ledger.retain([source])
            attempt.writes.append(
                write := WriteAction(attempt.session, attempt.ask.attempt, source, destination, ready)
            )
            self._emit(write)
        attempt.sent = stop

    def _settle(self, attempt: SenderAttempt, now: float) -> None:
        """Say the last word on an attempt, once no write of its is in flight."""
        number, receipt = attempt.ask.attempt, attempt.receipt
        if attempt.writes:
            return
        if attempt.drawn is not None and self._move(attempt, SenderEvent.LANDED):
            waited, backend = now - attempt.drawn, attempt.session.backend
            attempt.receipt = replace(receipt, transfer=waited, transfer_bytes=attempt.nbytes, transfer_backend=backend)
            commit = m.Commit(
                number, attempt.tokens, attempt.parts, receipt.cached_tokens, receipt.prefill, waited, receipt.scores
            )
            self._emit(SendAction(attempt.session, commit))
        # A failed write loses the session first. Its bytes may still be on their way, so it is never called stopped.
        elif self._move(attempt, SenderEvent.DRAINED) and attempt.session.is_open:
            self._emit(SendAction(attempt.session, m.Stopped(number)))

    def _dismiss(self, room: int, failure: Failure, now: float) -> None:
        """The receiver's leg is over. End ours, now or when it comes."""
        if guest := self.requests.pop(room, None):
            self._emit(RequestFailed(guest.request.id, failure))
        else:
            self._rejected.remember(room, HandoverSide.RECEIVER, failure, now + self._timeout)

    def _stop(self, attempt: SenderAttempt, event: SenderEvent, failure: Failure, now: float) -> None:
        room = attempt.ask.room
        owns_room = self._claims.get(room) is attempt
        if not self._move(attempt, event):
            return
        if owns_room and (event is SenderEvent.ABORT or room in self.requests):
            self._dismiss(room, failure, now)
        if attempt.phase is SenderPhase.ENDED:
            return
        if event is SenderEvent.CANCEL:
            self._emit(SendAction(attempt.session, m.Abort(attempt.ask.attempt, room, failure)))
        if attempt.sequence and not attempt.sequence.finished:
            self._scheduler.finish(attempt.sequence)
        for write in attempt.writes:
            self._emit(AbandonAction(write))
        self._settle(attempt, now)


def room_in_use(room: int) -> Failure:
    return Failure(409, f"bootstrap_room {room} is in use by another request")


def _has_state(source: Sequence, length: int, move: MigrationSpec) -> bool:
    if move.is_cutover:
        return source.paused and source.num_launched_tokens == source.num_computed_tokens == length
    # A choice gets the last page of its prompt as a copy, which its first step makes.
    return source.num_computed_tokens >= length and (
        source.num_computed_tokens > len(source.request.prompt) or not source.num_steps_in_flight
    )


def _is_sound(grant: m.Grant, layout: StateLayout, request: EngineRequest) -> bool:
    length, arenas = request.num_prefill_tokens, layout.cache_groups
    if request.migration is not None and not request.migration.is_cutover:
        length, arenas = (length - 1) // layout.page_size * layout.page_size, [CacheGroup.FULL] * len(grant.wanted[:1])

    def fits(extent: Extent) -> bool:
        arena, size, pages = extent.cache_group, layout.tokens_per_page(extent.cache_group), extent.pages
        first, stop = layout.first_needed_token(arena, length), 1 if arena is CacheGroup.RECURRENT else length
        return (
            first <= extent.start < extent.stop == stop
            and (extent.start == first or extent.start % size == 0)
            and len(set(pages)) == len(pages) == pages_for(stop, size) - extent.start // size
            and all(0 <= page < layout.pages[arena] for page in pages)
        )

    return [extent.cache_group for extent in grant.wanted] == arenas and all(map(fits, grant.wanted))
