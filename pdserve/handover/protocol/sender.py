"""The sender's side of the hand-over: usually a prefill worker, or a worker that migrates its requests away.

Two things must meet in a room, in either order: this worker's own HTTP request, and a receiver's Ask. The sender then
offers the request shortly before its prefill. With the grant it goes to the scheduler, and each step's tokens are
written to the receiver's pages as they are computed. The commit follows once the first token is sampled and every write
has landed. A drafter's state goes along, as far as it was granted and the drafter has computed it.

Start at `Sender.submit`. It is pure: events and a time come in, and actions go out.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import takewhile

from msgspec.structs import replace

from pdserve.errors import Failure
from pdserve.handover.protocol.actions import AbandonAction, Action, CloseAction, SendAction, Session, WriteAction
from pdserve.handover.protocol.messages import (
    Abort,
    Ack,
    Ask,
    Commit,
    Grant,
    Landed,
    LandedRange,
    Offer,
    Stopped,
    ToSender,
    request_digest,
)
from pdserve.handover.protocol.offers import OfferBacklog
from pdserve.handover.protocol.rooms import HandoverSide, RejectedRooms, SeenAttempts, room_in_use
from pdserve.handover.protocol.validation import is_valid_grant
from pdserve.ipc.request import (
    MIGRATION_CLAIM_SECONDS,
    EngineRequest,
    MigrationEvent,
    MigrationSpec,
    PrefillStats,
    RequestFailed,
    TokenOutput,
)
from pdserve.sampling.params import SampledToken
from pdserve.scheduler import Scheduler, SchedulerOutput, Sequence
from pdserve.scheduler.fair_queue import FairQueue
from pdserve.scheduler.sequence import DraftState
from pdserve.state.layout import CacheGroup, Extent, StateLayout

UNCLAIMED = Failure(503, "no worker has come for the request")
NOT_RUNNING = Failure(503, "the request is not running, so it has no state to move")
GONE_ON_RECEIVER = Failure(503, "the state arrived damaged, and the decode worker no longer has the request")
GONE_ON_SENDER = Failure(503, "the state arrived damaged, and the prefill worker no longer has the request")


class SenderPhase(Enum):
    """The states of an attempt on the sender. Their names show in the list of hand-overs."""

    ASKED = auto()  # it waits for this worker's request, and then for its turn
    OFFERED = auto()  # it waits for the receiver's grant
    WRITING = auto()  # it is prefilled and written
    COMMITTED = auto()  # it waits for the receiver's Ack
    DRAINING = auto()  # it has failed, and waits for its writes in flight
    ENDED = auto()


class SenderEvent(Enum):
    TURN = auto()  # the request nears admission
    GRANT = auto()
    LANDED = auto()  # the first token is sampled and every write has landed
    ACK = auto()
    RESEND = auto()  # the receiver found the state damaged, and asks again in a new attempt
    ABORT = auto()  # from the receiver, or its session is lost
    CANCEL = auto()  # from this side
    DRAINED = auto()  # no write is in flight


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
    """This worker's own side of a room. It outlives an attempt whose state arrives damaged."""

    request: EngineRequest
    arrived_at: float


@dataclass(eq=False)
class SenderAttempt:
    """One try at a hand-over, from a receiver's Ask to its end."""

    session: Session
    ask: Ask
    arrived_at: float
    phase: SenderPhase = SenderPhase.ASKED

    # Once this worker's request is here too.
    request: EngineRequest | None = None
    num_tokens: int = 0  # whose state is handed over
    num_pages: Counter[CacheGroup] = field(default_factory=Counter)  # that those need on this worker

    # From the grant on.
    sequence: Sequence | None = None  # a migration has none of its own
    granted: list[Extent] = field(default_factory=list)  # the tokens that the receiver lacks, and its pages for them
    num_sent_tokens: int = 0  # the tokens up to here have been given to writes
    num_sent_draft_tokens: int = 0  # the same for the drafter's positions
    has_sent_hidden_states: bool = False
    writes: list[WriteAction] = field(default_factory=list)  # those that have not drained
    landed: list[LandedRange] = field(default_factory=list)
    num_landed_bytes: int = 0

    # Once it is computed, so that no further write will come.
    computed_at: float | None = None
    first_tokens: list[SampledToken] = field(default_factory=list)
    prefill_stats: PrefillStats = field(default_factory=PrefillStats)

    @property
    def number(self) -> int:
        return self.ask.attempt

    @property
    def room(self) -> int:
        return self.ask.room

    def granted_in(self, cache_group: CacheGroup) -> Extent | None:
        return next((extent for extent in self.granted if extent.cache_group is cache_group), None)


class Sender:
    """The sending side of all the hand-overs of one replica."""

    def __init__(
        self, scheduler: Scheduler, layout: StateLayout, timeout: float, emit: Callable[[Action], None]
    ) -> None:
        """One side of a room waits `timeout` seconds for the other. Actions go to `emit`."""
        self._scheduler = scheduler
        self._layout = layout
        self._timeout = timeout
        self._emit = emit

        self.requests: dict[int, LocalRequest] = {}  # by room
        self.attempts: dict[tuple[Session, int], SenderAttempt] = {}  # by session and number, until they end
        self._room_owners: dict[int, SenderAttempt] = {}  # the attempt that each room belongs to, oldest first
        self._queues: defaultdict[Session, FairQueue[SenderAttempt]] = defaultdict(FairQueue)  # to be offered
        self._under_way: dict[SenderAttempt, None] = {}  # from their offer on, and so never many
        self._ungranted_tokens: Counter[Session] = Counter()  # of the attempts that are queued or OFFERED

        self._rejected_rooms = RejectedRooms()
        self._seen_attempts: dict[Session, SeenAttempts] = {}

        self._migrations: dict[int, LocalRequest] = {}  # by room, until `expire` sees that they are over
        self._migration_active_at = 0.0  # when a receiver was last seen to be busy with one

    # Events from this worker's own requests.

    def submit(self, request: EngineRequest, room: int, now: float) -> None:
        """Take this worker's request for a room."""
        if room in self.requests:
            self._emit(RequestFailed(request.id, room_in_use(room)))
            return
        receiver_failure = self._rejected_rooms.collect(room, HandoverSide.SENDER)
        if receiver_failure is not None:
            self._emit(RequestFailed(request.id, receiver_failure))
            return
        self.requests[room] = LocalRequest(request, now)
        if request.migration is not None:
            self._migrations[room] = self.requests[room]
        self._enqueue_if_both_here(room)

    def reject(self, room: int, failure: Failure, now: float) -> None:
        """This worker has refused a request before it reached the engine. Its receiver should not wait for it."""
        if room not in self.requests:
            self.cancel(room, failure, now)

    def cancel(self, room: int, failure: Failure, now: float) -> None:
        """Fail this worker's request for a room, and tell the receiver, now or when it asks."""
        if room in self._room_owners:
            self._fail_attempt(self._room_owners[room], SenderEvent.CANCEL, failure, now)
            return
        local = self.requests.pop(room, None)
        if local is not None:
            self._emit(RequestFailed(local.request.id, failure))
        self._rejected_rooms.remember(room, HandoverSide.SENDER, failure, now + self._timeout)

    # Events from receivers.

    def on_message(self, session: Session, message: ToSender, now: float) -> None:
        """Handle a receiver's message. It may be late, repeated or out of order."""
        if not session.is_open:
            return
        attempt = self.attempts.get((session, message.attempt))
        match message:
            case Ask():
                self._on_ask(session, message, now)
            case Grant() if attempt is not None:
                self._on_grant(attempt, message, now)
            case Ack() if attempt is not None:
                self._on_ack(attempt, now)
            case Abort() if attempt is not None:
                self._fail_attempt(attempt, SenderEvent.ABORT, message.failure, now)
            case Abort():
                # The attempt is over, or its Ask has not come. Marking it as seen bars it for good.
                if self._mark_seen(session, message.attempt):
                    self.on_receiver_failed(message.room, message.failure, now)
                self._emit(SendAction(session, Stopped(message.attempt)))

    def on_receiver_failed(self, room: int, failure: Failure, now: float) -> None:
        """The receiver's side of a room has ended before it asked."""
        if room not in self._room_owners:
            self._fail_local_request(room, failure, now)

    def on_session_lost(self, session: Session, failure: Failure, now: float) -> None:
        """Fail all the attempts of a session that has ended."""
        session.is_open = False
        self._seen_attempts.pop(session, None)
        for attempt in [attempt for attempt in self.attempts.values() if attempt.session is session]:
            self._fail_attempt(attempt, SenderEvent.ABORT, failure, now)
        self._queues.pop(session, None)

    def _on_ask(self, session: Session, ask: Ask, now: float) -> None:
        """Begin an attempt, and give it its room unless it must fail at once."""
        replaced = None if ask.replaces is None else self.attempts.get((session, ask.replaces))
        if not self._mark_seen(session, ask.attempt):
            if replaced is not None:
                # This Ask's own Abort has overtaken it, and nothing else will end the attempt that it replaces.
                self._fail_attempt(replaced, SenderEvent.ABORT, GONE_ON_RECEIVER, now)
            return

        attempt = SenderAttempt(session, ask, now)
        self.attempts[session, ask.attempt] = attempt
        if replaced is not None:
            self._transition(replaced, SenderEvent.RESEND)
        failure = self._reason_to_refuse(ask)
        if failure is not None:
            self._fail_attempt(attempt, SenderEvent.CANCEL, failure, now)
            return
        self._room_owners[ask.room] = attempt
        self._enqueue_if_both_here(ask.room)

    def _reason_to_refuse(self, ask: Ask) -> Failure | None:
        if ask.room in self._room_owners:
            return room_in_use(ask.room)
        local_failure = self._rejected_rooms.collect(ask.room, HandoverSide.RECEIVER)
        if local_failure is not None:
            return local_failure
        if ask.replaces is not None and ask.room not in self.requests:
            return GONE_ON_SENDER
        return None

    def _on_grant(self, attempt: SenderAttempt, grant: Grant, now: float) -> None:
        """Check a grant, and then give the prompt to the scheduler, or send the state of a migrating sequence."""
        if not self._transition(attempt, SenderEvent.GRANT):
            return
        local = self.requests[attempt.room]
        request = local.request
        if attempt.ask.digest != request_digest(request):
            failure = Failure(409, f"the two legs of room {attempt.room} carry different prompts or sampling settings")
            self._fail_attempt(attempt, SenderEvent.CANCEL, failure, now)
            return
        if not is_valid_grant(grant, self._layout, attempt.session.layout, request):
            self._emit(CloseAction(attempt.session, "it granted pages that do not fit the request or its pool"))
            return

        attempt.granted = grant.wanted
        if request.migration is not None:
            self._send_running_sequence(attempt, request, request.migration, now)
            return
        attempt.sequence = Sequence.from_request(request, local.arrived_at)
        attempt.sequence.seed = grant.seed
        attempt.sequence.hands_over = True
        attempt.sequence.uses_drafter = any(extent.cache_group.is_draft for extent in grant.wanted)
        self._scheduler.add(attempt.sequence)

    def _on_ack(self, attempt: SenderAttempt, now: float) -> None:
        """End this worker's request. It asked for one token of each choice, so each ends at its length limit."""
        if not self._transition(attempt, SenderEvent.ACK):
            return
        request = self.requests.pop(attempt.room).request
        for index, token in enumerate(attempt.first_tokens):
            prefill_stats = attempt.prefill_stats if index == 0 else None
            self._emit(TokenOutput(request.id, request.first_choice + index, token, "length", prefill_stats))
        if request.migration is not None:
            self._migration_active_at = now
            self._scheduler.counts["moved_out"] += 1 if request.migration.is_cutover else 0
            self._emit(MigrationEvent(request.id, "moved"))

    def _mark_seen(self, session: Session, number: int) -> bool:
        """Remember an attempt's number, and return whether it was new."""
        return self._seen_attempts.setdefault(session, SeenAttempts()).add(number)

    # Offers.

    def _enqueue_if_both_here(self, room: int) -> None:
        """Queue a room's attempt to be offered, if both this worker's request and the Ask have come."""
        attempt = self._room_owners.get(room)
        if attempt is None or room not in self.requests:
            return
        request = self.requests[room].request
        attempt.request = request
        attempt.num_tokens = request.num_prefill_tokens
        attempt.num_pages = self._scheduler.cache_manager.pages_needed(attempt.num_tokens)
        self._queues[attempt.session].add(attempt, request)
        self._ungranted_tokens[attempt.session] += attempt.num_tokens

    def make_offers(self) -> None:
        """Offer each receiver the requests that are due. A receiver's unanswered offers delay only its own requests."""
        if not any(self._queues.values()):
            return
        backlog = self._tally_backlog()
        top_priority = {session: next(queue.lanes()).priority for session, queue in self._queues.items() if queue}
        for session in sorted(top_priority, key=lambda session: -top_priority[session]):
            while (attempt := self._next_to_offer(session, backlog)) is not None:
                assert attempt.request is not None
                self._queues[session].serve(attempt)
                self._transition(attempt, SenderEvent.TURN)
                self._under_way[attempt] = None
                backlog.add_offer(session, attempt.request, attempt.num_pages)
                self._emit(SendAction(session, Offer(attempt.number)))

    def _tally_backlog(self) -> OfferBacklog:
        """Count what has been offered and is not yet sent."""
        backlog = OfferBacklog(self._scheduler)
        for attempt in self._under_way:
            assert attempt.request is not None
            if attempt.phase is SenderPhase.OFFERED:
                backlog.add_offer(attempt.session, attempt.request, attempt.num_pages)
            elif attempt.sequence is not None and not attempt.sequence.finished:
                backlog.add_granted(attempt.request, attempt.sequence.num_uncomputed_tokens)
                backlog.add_pages(attempt.session, attempt.num_pages)
            elif attempt.writes:
                backlog.add_pages(attempt.session, attempt.num_pages)
        return backlog

    def _next_to_offer(self, session: Session, backlog: OfferBacklog) -> SenderAttempt | None:
        """The first attempt in a session's queue, if it is due.

        Only a request group that has offers of its own under way can be passed, and not by a lower priority.
        """
        passed_priority = None
        for lane in self._queues[session].lanes():
            if passed_priority is not None and lane.priority < passed_priority:
                return None
            attempt = lane.first
            assert attempt.request is not None
            # A migration needs no step and no page. The prompts that fill the cap may wait for its paused sequence.
            if attempt.room in self._migrations:
                return attempt
            if backlog.is_due(session, attempt.request, attempt.num_pages):
                return attempt if backlog.is_within_page_cap(session, attempt.num_pages) else None
            if not backlog.has_others_of_group(session, attempt.request):
                return None
            passed_priority = lane.priority
        return None

    # Writes and the commit.

    def on_step_scheduled(self, output: SchedulerOutput) -> None:
        """Write a sequence's cache hits at once, and this step's tokens as their layers finish."""
        drafting_starts = {drafting.sequence: drafting.start for drafting in output.drafting}
        for entry in output.scheduled:
            sequence = entry.sequence
            if sequence.hands_over:
                attempt = self._attempt_of(sequence)
                self._write_up_to(attempt, sequence, entry.start, already_computed=True)  # any cache hits
                self._write_up_to(attempt, sequence, entry.stop, already_computed=False)  # the step's own tokens
                if (state := sequence.draft_state) is not None:
                    num_earlier_tokens = drafting_starts.get(sequence, state.num_tokens)
                    self._write_draft_cache(attempt, state, num_earlier_tokens, already_computed=True)
                    self._write_draft_cache(attempt, state, state.num_tokens, already_computed=False)
                    if entry.stop >= attempt.num_tokens:
                        self._write_hidden_states(attempt, state, already_computed=False)

    def on_first_tokens(
        self, sequence: Sequence, tokens: list[SampledToken], prefill_stats: PrefillStats, now: float
    ) -> None:
        """A prefill is over. Its sequence ends here, while its writes keep hold of the pages that they read."""
        attempt = self._attempt_of(sequence)
        attempt.first_tokens = tokens
        attempt.prefill_stats = prefill_stats
        attempt.computed_at = now
        self._scheduler.finish(sequence)
        self._conclude_if_drained(attempt, now)

    def on_write_drained(self, write: WriteAction, ranges: list[LandedRange] | None, nbytes: int, now: float) -> None:
        """No rank reads a write's source any more. `ranges` is None unless all of it has landed."""
        attempt = self.attempts[write.session, write.attempt]
        attempt.writes.remove(write)
        self._scheduler.ledger.release([write.source])
        if ranges is not None:
            attempt.landed += ranges
            attempt.num_landed_bytes += nbytes
            self._scheduler.counts["transfer_bytes"] += nbytes
            # The commit follows the last chunk at once, so only earlier ones are worth a message.
            granted = attempt.granted_in(write.source.cache_group)
            is_last_chunk = granted is None or write.source.stop >= granted.stop
            if attempt.phase is SenderPhase.WRITING and not is_last_chunk:
                self._emit(SendAction(attempt.session, Landed(attempt.number, ranges)))
        self._conclude_if_drained(attempt, now)

    def _attempt_of(self, sequence: Sequence) -> SenderAttempt:
        assert sequence.request.room is not None
        return self._room_owners[sequence.request.room.number]

    def _send_running_sequence(
        self, attempt: SenderAttempt, request: EngineRequest, migration: MigrationSpec, now: float
    ) -> None:
        """Write the state of a sequence that migrates. It stays as it is, so it can go on if the receiver fails."""
        assert migration.source_request_id is not None
        choices = self._scheduler.sequences_of(migration.source_request_id)
        source = next((sequence for sequence in choices if sequence.choice == request.first_choice), None)
        if source is None or source in self._scheduler.reserved or not _has_state(source, attempt, migration):
            self._fail_attempt(attempt, SenderEvent.CANCEL, NOT_RUNNING, now)
            return
        self._write_up_to(attempt, source, attempt.num_tokens, already_computed=True)
        state = source.draft_state
        if state is not None and source.num_steps_in_flight:
            # Those steps may still be computing the drafter's latest positions. What it has published is complete.
            num_published = state.page_tables[CacheGroup.DRAFT].published_stop * self._layout.page_size
            self._write_draft_cache(attempt, state, num_published, already_computed=True)
        elif state is not None:
            self._write_draft_cache(attempt, state, state.num_tokens, already_computed=True)
            self._write_hidden_states(attempt, state, already_computed=True)
        attempt.computed_at = now
        self._conclude_if_drained(attempt, now)

    def _write_up_to(self, attempt: SenderAttempt, sequence: Sequence, stop: int, *, already_computed: bool) -> None:
        """Start a write in each of the target's cache groups, for the granted and unsent tokens before `stop`."""
        for granted in attempt.granted:
            start = max(attempt.num_sent_tokens, granted.start)
            is_recurrent = granted.cache_group is CacheGroup.RECURRENT
            # Recurrent state changes with every token, so it crosses once, after the last.
            has_work = stop >= attempt.num_tokens if is_recurrent else start < stop
            if not has_work or granted.cache_group.is_draft:
                continue
            source = self._scheduler.cache_manager.extent(sequence, granted.cache_group, start, min(stop, granted.stop))
            self._start_write(attempt, source, granted, already_computed)
        attempt.num_sent_tokens = stop

    def _write_draft_cache(
        self, attempt: SenderAttempt, state: DraftState, stop: int, *, already_computed: bool
    ) -> None:
        """Start a write for the drafter's positions before `stop` that are granted and not yet sent.

        A grant stops one position short of what the receiver can compute, since that one gives its first draft.
        """
        granted = attempt.granted_in(CacheGroup.DRAFT)
        if granted is None:
            return
        start = max(attempt.num_sent_draft_tokens, granted.start)
        stop = min(stop, granted.stop)
        if start < stop:
            whole_table = Extent(CacheGroup.DRAFT, 0, stop, state.page_tables[CacheGroup.DRAFT].pages)
            self._start_write(attempt, whole_table.cut(start, stop, self._layout.page_size), granted, already_computed)
        attempt.num_sent_draft_tokens = max(attempt.num_sent_draft_tokens, stop)

    def _write_hidden_states(self, attempt: SenderAttempt, state: DraftState, *, already_computed: bool) -> None:
        """Start the write of a head's page of hidden states, unless it lacks some that the head has yet to read."""
        granted = attempt.granted_in(CacheGroup.HIDDEN)
        if granted is not None and not state.is_lost:
            source = Extent(CacheGroup.HIDDEN, 0, 1, list(state.page_tables[CacheGroup.HIDDEN].pages))
            self._start_write(attempt, source, granted, already_computed)
            attempt.has_sent_hidden_states = True

    def _start_write(self, attempt: SenderAttempt, source: Extent, granted: Extent, already_computed: bool) -> None:
        """Write some tokens to their part of a granted extent."""
        page_size = attempt.session.layout.tokens_per_page(granted.cache_group)
        destination = granted.cut(source.start, source.stop, page_size)
        self._scheduler.ledger.retain([source])  # until the write has drained
        write = WriteAction(attempt.session, attempt.number, source, destination, already_computed)
        attempt.writes.append(write)
        self._emit(write)

    def _conclude_if_drained(self, attempt: SenderAttempt, now: float) -> None:
        """Once no write is in flight, send the Commit of an attempt that is computed, or Stopped for a failed one."""
        if attempt.writes:
            return
        if attempt.computed_at is not None and self._transition(attempt, SenderEvent.LANDED):
            self._commit(attempt, now - attempt.computed_at)
        # Stopped promises that no byte can land any more. A write that failed cannot promise that, and has closed the
        # session by now. The receiver then waits for a fence instead.
        elif self._transition(attempt, SenderEvent.DRAINED) and attempt.session.is_open:
            self._emit(SendAction(attempt.session, Stopped(attempt.number)))

    def _commit(self, attempt: SenderAttempt, transfer_seconds: float) -> None:
        attempt.prefill_stats = replace(
            attempt.prefill_stats,
            transfer=transfer_seconds,
            transfer_bytes=attempt.num_landed_bytes,
            transfer_backend=attempt.session.backend,
        )
        commit = Commit(
            attempt=attempt.number,
            tokens=attempt.first_tokens,
            ranges=attempt.landed,
            cached_tokens=attempt.prefill_stats.cached_tokens,
            prefill_seconds=attempt.prefill_stats.prefill,
            transfer_seconds=transfer_seconds,
            prompt_logprobs=attempt.prefill_stats.prompt_logprobs,
            num_draft_tokens=attempt.num_sent_draft_tokens,
            has_hidden_states=attempt.has_sent_hidden_states,
        )
        self._emit(SendAction(attempt.session, commit))

    # Deadlines and failures.

    def expire(self, now: float) -> None:
        """Fail the Asks whose request has not come, and the migrations that no receiver asks for."""
        self._rejected_rooms.expire(now)
        late = Failure(504, f"the prefill worker got no request for this room within {self._timeout:g} s")
        overdue = takewhile(lambda attempt: now >= attempt.arrived_at + self._timeout, self._room_owners.values())
        for attempt in list(overdue):
            if attempt.room not in self.requests:
                self._fail_attempt(attempt, SenderEvent.CANCEL, late, now)
        self._expire_migrations(now)

    def _expire_migrations(self, now: float) -> None:
        self._migrations = {room: local for room, local in self._migrations.items() if self.requests.get(room) is local}
        if any(room in self._room_owners for room in self._migrations):
            self._migration_active_at = now
        for room, local in self._migrations.items():
            assert local.request.migration is not None
            # A receiver asks for copies one by one, so these wait for as long as it is busy with any. The sequence of
            # a cutover is paused, and must not wait that long.
            waiting_since = local.arrived_at
            if not local.request.migration.is_cutover:
                waiting_since = max(waiting_since, self._migration_active_at)
            if room not in self._room_owners and now - waiting_since >= MIGRATION_CLAIM_SECONDS:
                self.cancel(room, UNCLAIMED, now)

    def _fail_attempt(self, attempt: SenderAttempt, event: SenderEvent, failure: Failure, now: float) -> None:
        """End an attempt early, on an ABORT from the receiver or a CANCEL from this side."""
        owns_room = self._room_owners.get(attempt.room) is attempt
        if not self._transition(attempt, event):
            return
        if owns_room and (event is SenderEvent.ABORT or attempt.room in self.requests):
            self._fail_local_request(attempt.room, failure, now)
        if attempt.phase is SenderPhase.ENDED:
            return
        if event is SenderEvent.CANCEL:
            self._emit(SendAction(attempt.session, Abort(attempt.number, attempt.room, failure)))
        if attempt.sequence is not None and not attempt.sequence.finished:
            self._scheduler.finish(attempt.sequence)
        for write in attempt.writes:
            self._emit(AbandonAction(write))
        self._conclude_if_drained(attempt, now)

    def _fail_local_request(self, room: int, failure: Failure, now: float) -> None:
        """The receiver's side of a room is over. Fail this worker's request, now or when it comes."""
        local = self.requests.pop(room, None)
        if local is not None:
            self._emit(RequestFailed(local.request.id, failure))
        else:
            self._rejected_rooms.remember(room, HandoverSide.RECEIVER, failure, now + self._timeout)

    def _transition(self, attempt: SenderAttempt, event: SenderEvent) -> bool:
        """Apply an event to an attempt and keep the indexes in step. Returns False if it is not in TRANSITIONS."""
        before = attempt.phase
        if (before, event) not in TRANSITIONS:
            return False
        after = TRANSITIONS[before, event]
        attempt.phase = after

        if before is SenderPhase.ASKED:
            self._queues[attempt.session].discard(attempt)
        if before in (SenderPhase.ASKED, SenderPhase.OFFERED) and after is not SenderPhase.OFFERED:
            self._ungranted_tokens -= Counter({attempt.session: attempt.num_tokens})  # which drops a count of 0
        if after in (SenderPhase.DRAINING, SenderPhase.ENDED) and self._room_owners.get(attempt.room) is attempt:
            del self._room_owners[attempt.room]
        if after is SenderPhase.ENDED:
            del self.attempts[attempt.session, attempt.number]
            self._under_way.pop(attempt, None)
        return True

    # Questions from the engine's core.

    def num_blocked_tokens(self) -> int:
        """The prompt tokens that wait for a receiver which has left an offer unanswered, and so has no free pages."""
        full_sessions = {attempt.session for attempt in self._under_way if attempt.phase is SenderPhase.OFFERED}
        return sum(self._ungranted_tokens[session] for session in full_sessions)

    def has_begun(self, room: int) -> bool:
        """Whether the request of a room has been granted."""
        attempt = self._room_owners.get(room)
        return attempt is not None and attempt.phase in (SenderPhase.WRITING, SenderPhase.COMMITTED)


def _has_state(source: Sequence, attempt: SenderAttempt, migration: MigrationSpec) -> bool:
    """Whether a running sequence's pages hold the state that a migration is to send."""
    if migration.is_cutover:
        return source.paused and source.num_launched_tokens == source.num_computed_tokens == attempt.num_tokens
    if source.num_computed_tokens < attempt.num_tokens:
        return False
    # A forked choice gets the last page of its prompt as a copy, which its first step makes.
    return source.num_computed_tokens > len(source.request.prompt) or not source.num_steps_in_flight
