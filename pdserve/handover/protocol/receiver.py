"""The receiver's side of the hand-over: usually a decode worker.

The receiver asks the sender for each request's KV cache, and reserves pages only when the sender offers it. It grants
those pages, verifies what the sender says has landed in them, and starts decoding from the commit.

Granted pages are dangerous: the sender writes to them directly, and may do so long after the request has failed here.
So they stay in *quarantine* until the sender says Stopped or Commit, or until a *fence* makes further writes
impossible. No timer ever frees them.

Start at `Receiver.submit`. It is pure: events and a time come in, and actions go out.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from pdserve.config import Address
from pdserve.errors import Failure
from pdserve.handover.protocol.actions import Action, CloseAction, PairAction, SendAction, Session, VerifyAction
from pdserve.handover.protocol.grants import GrantTally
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
    ToReceiver,
    request_digest,
)
from pdserve.handover.protocol.rooms import room_in_use
from pdserve.handover.protocol.validation import (
    committed_extents,
    granted_by_path,
    has_valid_draft_state,
    is_complete_commit,
    is_within_grant,
)
from pdserve.ipc.request import EngineRequest, MigrationEvent, PrefillStats, RequestFailed, Room
from pdserve.scheduler import Scheduler, Sequence
from pdserve.state.layout import Extent, StateLayout

OVERDUE_SECONDS = 5.0
"""A sender that has owed a Stopped for this long gets no new grant."""

FENCE_SECONDS = 30.0
"""After this long its session is closed, to get a fence instead."""

MAX_RESENDS = 1
"""How often a request asks again for state that has arrived damaged."""

NO_PAGES_FOR_MIGRATION = Failure(503, "the worker has no room for a running request, and that does not wait")


class ReceiverPhase(Enum):
    """The states of an attempt on the receiver. Their names show in the list of hand-overs."""

    PAIRING = auto()  # it waits for a session with its sender
    ASKED = auto()  # it waits for the sender's offer
    OFFERED = auto()  # it waits for pages
    GRANTED = auto()  # it waits for the sender's writes and commit
    VERIFYING = auto()  # it waits for the ranks to compare the checksums
    QUARANTINED = auto()  # it has failed, and the sender may still write to its pages
    ENDED = auto()


class ReceiverEvent(Enum):
    PAIRED = auto()
    OFFER = auto()
    RESERVED = auto()  # the scheduler has given it pages
    COMMIT = auto()
    VERIFIED = auto()  # whether or not the checksums match
    ABORT = auto()  # from the sender, or its session is lost
    CANCEL = auto()  # from this side
    STOPPED = auto()  # from the sender, or its session is fenced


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
    (ReceiverPhase.VERIFYING, ReceiverEvent.VERIFIED): ReceiverPhase.ENDED,
    (ReceiverPhase.VERIFYING, ReceiverEvent.CANCEL): ReceiverPhase.ENDED,  # a commit says that every write has landed
    (ReceiverPhase.QUARANTINED, ReceiverEvent.COMMIT): ReceiverPhase.ENDED,
    (ReceiverPhase.QUARANTINED, ReceiverEvent.STOPPED): ReceiverPhase.ENDED,
}
"""Any other event is late or repeated, and changes nothing."""


@dataclass(eq=False)
class SenderPeer:
    """One replica of a sender, and the attempts with it. Without a session, an address that is being paired with."""

    address: Address  # of its bootstrap server
    session: Session | None = None
    attempts: dict[int, "ReceiverAttempt"] = field(default_factory=dict)  # by number, until they end
    unsent_aborts: list[Abort] = field(default_factory=list)  # to send once it is paired
    num_attempts_numbered: int = 0

    def next_number(self) -> int:
        """A number for an attempt, which this session has not used."""
        number = self.num_attempts_numbered
        self.num_attempts_numbered += 1
        return number


@dataclass(eq=False)
class ReceiverAttempt:
    """One try at getting a request's KV cache."""

    peer: SenderPeer
    number: int
    room: Room
    sequence: Sequence
    replaces: int | None = None  # the number of an attempt whose state arrived damaged
    num_resends: int = 0
    phase: ReceiverPhase = ReceiverPhase.PAIRING
    phase_since: float = 0.0

    # From the grant on.
    granted: list[Extent] = field(default_factory=list)  # the private pages that the sender may write
    commit: Commit | None = None
    ranges: set[LandedRange] = field(default_factory=set)  # those that have been given to a verification
    num_verifications_in_flight: int = 0
    num_verified_bytes: int = 0
    is_intact: bool = True  # no checksum has failed so far

    @property
    def session(self) -> Session:
        assert self.peer.session is not None
        return self.peer.session


class Receiver:
    """The receiving side of all the hand-overs of one replica."""

    def __init__(
        self, scheduler: Scheduler, layout: StateLayout, vocab_size: int, emit: Callable[[Action], None]
    ) -> None:
        """Actions go to `emit`."""
        self._scheduler = scheduler
        self._draft_cache = scheduler.cache_manager.draft_cache
        self._layout = layout
        self._vocab_size = vocab_size
        self._emit = emit

        self.rooms: dict[Room, ReceiverAttempt] = {}  # the attempts that still serve a request
        self._under_way: dict[ReceiverAttempt, None] = {}  # those of them from their offer on, and so never many
        self.quarantine: list[ReceiverAttempt] = []
        self._pairing: dict[Address, SenderPeer] = {}
        self._peers: dict[Session, SenderPeer] = {}  # until the session is fenced

    # Events from this worker's own requests.

    def submit(self, request: EngineRequest, room: Room, now: float) -> None:
        """Take a request whose KV cache the sender of this room will write."""
        if room in self.rooms:
            self._emit(RequestFailed(request.id, room_in_use(room.number)))
            return
        peer = self._peer_for(room)
        self._begin(ReceiverAttempt(peer, peer.next_number(), room, Sequence.from_request(request, now)), now)

    def reject(self, room: Room, failure: Failure) -> None:
        """This worker has refused a request, or serves it alone. Its sender should not wait for an Ask."""
        if room not in self.rooms:
            self._abort_without_ask(room, failure)

    def cancel(self, room: Room, request_id: int, failure: Failure, now: float) -> None:
        """Fail a request that is in a hand-over, and tell its sender."""
        attempt = self.rooms.get(room)
        if attempt is not None and attempt.sequence.request.id == request_id:
            self._fail_attempt(attempt, ReceiverEvent.CANCEL, failure, now)

    def _peer_for(self, room: Room) -> SenderPeer:
        """The sender's replica that serves a room. If there is no open session with it, pairing begins."""
        for session, peer in self._peers.items():
            if session.is_open and peer.address == room.server and session.serves(room.number):
                return peer
        if room.server not in self._pairing:
            self._pairing[room.server] = SenderPeer(room.server)
            self._emit(PairAction(room))
        return self._pairing[room.server]

    def _begin(self, attempt: ReceiverAttempt, now: float) -> None:
        """Register an attempt, and send its Ask if its sender is paired."""
        self.rooms[attempt.room] = attempt
        attempt.peer.attempts[attempt.number] = attempt
        if attempt.peer.session is None:
            return
        self._transition(attempt, ReceiverEvent.PAIRED, now)
        request = attempt.sequence.request
        ask = Ask(
            attempt=attempt.number,
            room=attempt.room.number,
            digest=request_digest(request),
            num_choices=request.params.num_choices,
            num_resumed_tokens=len(request.resumed_tokens),
            replaces=attempt.replaces,
        )
        self._emit(SendAction(attempt.session, ask))

    # Events from sessions.

    def on_paired(self, address: Address, session: Session, now: float) -> None:
        """Send what has waited for a session. Rooms of the sender's other replicas go on to a pairing of their own."""
        waiting = self._pairing.pop(address)
        self._peers[session] = SenderPeer(address, session)
        for abort in waiting.unsent_aborts:
            self._abort_without_ask(Room(address, abort.room), abort.failure)
        for attempt in waiting.attempts.values():
            attempt.peer = self._peer_for(attempt.room)
            attempt.number = attempt.peer.next_number()
            self._begin(attempt, now)

    def on_pairing_failed(self, address: Address, failure: Failure, now: float) -> list[Abort]:
        """Fail the requests that waited for a session. Returns what the sender should be told, if it can be."""
        waiting = self._pairing.pop(address)
        aborts = list(waiting.unsent_aborts)
        for attempt in list(waiting.attempts.values()):
            self._fail_attempt(attempt, ReceiverEvent.ABORT, failure, now)
            aborts.append(Abort(attempt.number, attempt.room.number, failure))
        return aborts

    def on_session_lost(self, session: Session, failure: Failure, now: float) -> None:
        """Fail all the attempts of a session that has ended. The next request for that sender pairs anew."""
        session.is_open = False
        for attempt in list(self._peers[session].attempts.values()):
            self._fail_attempt(attempt, ReceiverEvent.ABORT, failure, now)

    def on_fenced(self, session: Session, now: float) -> None:
        """No write of a lost session can land any more, so its quarantined pages are free."""
        for attempt in [attempt for attempt in self.quarantine if attempt.session is session]:
            self._transition(attempt, ReceiverEvent.STOPPED, now)
        del self._peers[session]

    def on_message(self, session: Session, message: ToReceiver, now: float) -> None:
        """Handle a sender's message. It may be late, repeated or out of order."""
        if not session.is_open:
            return
        attempt = self._peers[session].attempts.get(message.attempt)
        if attempt is None:
            return
        match message:
            case Offer():
                if self._transition(attempt, ReceiverEvent.OFFER, now):
                    self._under_way[attempt] = None  # `make_grants` finds it there
            case Landed():
                self._on_landed(attempt, message)
            case Commit():
                self._on_commit(attempt, message, now)
            case Abort():
                self._fail_attempt(attempt, ReceiverEvent.ABORT, message.failure, now)
            case Stopped():
                failure = Failure(503, f"{session.peer} gave up the hand-over")
                self._fail_attempt(attempt, ReceiverEvent.STOPPED, failure, now)

    # Grants.

    def make_grants(self, now: float) -> None:
        """Reserve pages for the offers that fit, and grant them. A migration that does not fit at once is refused."""
        offers = self._unanswered_offers()
        while offers:
            without_pages = self._grant_in_order(offers, now)
            if not without_pages:
                break
            newcomers = (attempt.sequence for attempt in without_pages if attempt.sequence.request.migration is None)
            if not self._scheduler.preempt_for(newcomers, received=True):
                break
            offers = self._unanswered_offers()
        for attempt in offers:
            if attempt.phase is ReceiverPhase.OFFERED and attempt.sequence.request.migration is not None:
                self._fail_attempt(attempt, ReceiverEvent.CANCEL, NO_PAGES_FOR_MIGRATION, now)

    def _unanswered_offers(self) -> list[ReceiverAttempt]:
        """Oldest first."""
        return [attempt for attempt in self._under_way if attempt.phase is ReceiverPhase.OFFERED]

    def _grant_in_order(self, offers: list[ReceiverAttempt], now: float) -> list[ReceiverAttempt]:
        """Grant offers until one does not fit, and return that one with those behind it.

        Senders that are overdue or at their cap are passed over.
        """
        offers = self._in_grant_order(offers)
        tallies: defaultdict[str, GrantTally] = defaultdict(GrantTally)  # by the sender's incarnation
        for attempt in [*self.quarantine, *self._under_way]:
            if attempt.granted:
                is_quarantined = attempt.phase is ReceiverPhase.QUARANTINED
                tallies[attempt.session.incarnation].add(attempt.granted, quarantined=is_quarantined)

        passed_over = {attempt.session.incarnation for attempt in self.overdue_attempts(now)}
        for index, attempt in enumerate(offers):
            sequence = attempt.sequence
            sender = attempt.session.incarnation
            if sender in passed_over:
                continue
            exceeds_cap = tallies[sender].exceeds_cap_with(sequence, self._scheduler)
            if exceeds_cap or not self._scheduler.cache_manager.could_fit(sequence):
                passed_over.add(sender)  # its later offers too, or its small prompts could overtake this one for ever
                continue
            granted = self._scheduler.reserve(sequence)
            if granted is None:
                return [later for later in offers[index:] if later.session.incarnation not in passed_over]
            has_same_drafter = self._layout.has_drafter_of(attempt.session.layout)
            if self._draft_cache is not None and has_same_drafter and self._scheduler.wants_draft_state:
                granted += self._draft_cache.allocate_for_receive(sequence)
            attempt.granted = granted
            self._transition(attempt, ReceiverEvent.RESERVED, now)
            tallies[sender].add(granted)
            self._emit(SendAction(attempt.session, Grant(attempt.number, sequence.seed, granted)))
        return []

    def _in_grant_order(self, offers: list[ReceiverAttempt]) -> list[ReceiverAttempt]:
        """Migrations first, and then by priority. Within one, request groups that have their share come last."""
        policy = self._scheduler.policy
        shares = policy.fair_shares()

        def order(attempt: ReceiverAttempt) -> tuple[bool, int, bool]:
            request = attempt.sequence.request
            goes_last = request.first_in_group is not None and policy.goes_last(attempt.sequence, shares)
            return request.migration is None, -request.priority, goes_last

        return sorted(offers, key=order)

    # Verification.

    def _on_landed(self, attempt: ReceiverAttempt, landed: Landed) -> None:
        """Verify early chunks while the sender computes the rest."""
        if attempt.phase is not ReceiverPhase.GRANTED:
            return
        granted = granted_by_path(attempt.granted, attempt.session.layout, self._layout)
        if not is_within_grant(landed.ranges, granted):
            self._emit(CloseAction(attempt.session, "it names state that was not granted"))
            return
        self._verify(attempt, attempt.granted, landed.ranges, last=False)

    def _on_commit(self, attempt: ReceiverAttempt, commit: Commit, now: float) -> None:
        """Verify the rest. For a quarantined attempt, a commit only shows that no write is in flight."""
        committed = committed_extents(attempt.granted, commit, self._layout.page_size)
        if attempt.phase is ReceiverPhase.GRANTED:
            request = attempt.sequence.request
            by_path = granted_by_path(committed, attempt.session.layout, self._layout)
            is_complete = is_complete_commit(commit, by_path, request, self._vocab_size)
            if not is_complete or not has_valid_draft_state(commit, attempt.granted, request):
                self._emit(CloseAction(attempt.session, "its commit does not cover the request"))
                return
        if self._transition(attempt, ReceiverEvent.COMMIT, now) and attempt.phase is ReceiverPhase.VERIFYING:
            attempt.commit = commit
            self._scheduler.ledger.retain(committed)  # the last verification may write, and outlasts a cancel
            self._verify(attempt, committed, commit.ranges, last=True)

    def _verify(
        self, attempt: ReceiverAttempt, extents: list[Extent], ranges: list[LandedRange], *, last: bool
    ) -> None:
        """Have the ranks verify those of these ranges that they have not been given before."""
        new_ranges = [each for each in ranges if each not in attempt.ranges]
        attempt.ranges.update(new_ranges)
        attempt.num_verifications_in_flight += 1
        self._emit(VerifyAction(attempt.session, attempt.number, extents, new_ranges, last))

    def on_verified(self, verify: VerifyAction, intact: bool, nbytes: int, now: float) -> None:
        """The answer to a VerifyAction. Each gets one, even if its request has ended since."""
        if verify.last:
            self._scheduler.ledger.release(verify.granted)
        # It is not looked up by its peer, since a committed attempt outlasts the loss and the fence of its session.
        matches = (each for each in self._under_way if each.session is verify.session and each.number == verify.attempt)
        attempt = next(matches, None)
        if attempt is None:
            return
        attempt.num_verifications_in_flight -= 1
        attempt.num_verified_bytes += nbytes
        attempt.is_intact = attempt.is_intact and intact
        if attempt.num_verifications_in_flight or attempt.commit is None:
            return
        if attempt.is_intact:
            self._accept(attempt, attempt.commit, now)
        else:
            self._ask_again(attempt, now)

    def _accept(self, attempt: ReceiverAttempt, commit: Commit, now: float) -> None:
        """The state is verified: acknowledge it, and start decoding from the sender's first tokens."""
        sequence = attempt.sequence
        transfer_seconds = commit.transfer_seconds + now - attempt.phase_since  # with the time to verify
        self._transition(attempt, ReceiverEvent.VERIFIED, now)
        self._emit(SendAction(attempt.session, Ack(attempt.number)))
        self._scheduler.counts["transfer_bytes"] += attempt.num_verified_bytes
        if self._draft_cache is not None:
            self._draft_cache.on_received(sequence, commit.num_draft_tokens, commit.has_hidden_states)
        if sequence.request.migration is not None:
            self._accept_migration(attempt, sequence.request.migration.is_cutover)
            return

        prefill_stats = PrefillStats(
            cached_tokens=commit.cached_tokens,
            queue=max(0.0, now - sequence.arrived_at - commit.prefill_seconds - transfer_seconds),
            prefill=commit.prefill_seconds,
            transfer=transfer_seconds,
            transfer_bytes=attempt.num_verified_bytes,
            transfer_backend=attempt.session.backend,
            prompt_logprobs=commit.prompt_logprobs,
        )
        self._scheduler.start_received(sequence)
        for output in self._scheduler.append_tokens(sequence, commit.tokens, prefill_stats):
            self._emit(output)

    def _accept_migration(self, attempt: ReceiverAttempt, is_cutover: bool) -> None:
        """A cutover goes on running here. The copy ahead of it only leaves its pages in the prefix cache."""
        sequence = attempt.sequence
        if is_cutover:
            self._scheduler.start_received(sequence)
            self._scheduler.counts["moved_in"] += 1
        else:
            for extent in attempt.granted:
                if not extent.cache_group.is_draft:
                    num_pages = extent.stop // self._layout.page_size
                    self._scheduler.cache_manager.publish(sequence, extent.cache_group, num_pages)
            self._scheduler.finish(sequence)
        self._emit(MigrationEvent(sequence.request.id, "moved"))

    def _ask_again(self, attempt: ReceiverAttempt, now: float) -> None:
        """The state has arrived damaged. Replace the attempt with a new one, or fail the request."""
        self._scheduler.counts["transfer_corruptions"] += 1
        if attempt.num_resends >= MAX_RESENDS or not attempt.session.is_open:
            failure = Failure(502, f"the state from {attempt.session.peer} failed its checksum")
            self._fail_attempt(attempt, ReceiverEvent.CANCEL, failure, now)
            return
        self._transition(attempt, ReceiverEvent.VERIFIED, now)
        self._scheduler.finish(attempt.sequence)
        replacement = ReceiverAttempt(
            peer=attempt.peer,
            number=attempt.peer.next_number(),
            room=attempt.room,
            sequence=Sequence.from_request(attempt.sequence.request, attempt.sequence.arrived_at),
            replaces=attempt.number,
            num_resends=attempt.num_resends + 1,
        )
        self._begin(replacement, now)

    # Deadlines and failures.

    def expire(self, now: float) -> None:
        """Close the session of a sender that has owed a Stopped for too long. Its fence then frees the pages."""
        for attempt in self.quarantine:
            if attempt.session.is_open and now - attempt.phase_since >= FENCE_SECONDS:
                self._emit(CloseAction(attempt.session, f"its writes have not stopped after {FENCE_SECONDS:g} s"))

    def overdue_attempts(self, now: float) -> list[ReceiverAttempt]:
        """The quarantined attempts whose Stopped is overdue."""
        return [attempt for attempt in self.quarantine if now - attempt.phase_since >= OVERDUE_SECONDS]

    def offered_sequences(self) -> list[Sequence]:
        """The sequences that have been offered, and wait for pages."""
        return [attempt.sequence for attempt in self._unanswered_offers()]

    def _fail_attempt(self, attempt: ReceiverAttempt, event: ReceiverEvent, failure: Failure, now: float) -> None:
        """End an attempt early, and fail its request unless that has been done."""
        has_failed_before = attempt.phase is ReceiverPhase.QUARANTINED
        if not self._transition(attempt, event, now) or has_failed_before:
            return
        self._scheduler.finish(attempt.sequence)
        self._emit(RequestFailed(attempt.sequence.request.id, failure))
        if event is ReceiverEvent.CANCEL:
            self._send_abort(attempt.peer, Abort(attempt.number, attempt.room.number, failure))

    def _abort_without_ask(self, room: Room, failure: Failure) -> None:
        peer = self._peer_for(room)
        self._send_abort(peer, Abort(peer.next_number(), room.number, failure))

    def _send_abort(self, peer: SenderPeer, abort: Abort) -> None:
        """Send an Abort, now or once the peer is paired."""
        if peer.session is None:
            peer.unsent_aborts.append(abort)
        else:
            self._emit(SendAction(peer.session, abort))

    def _transition(self, attempt: ReceiverAttempt, event: ReceiverEvent, now: float) -> bool:
        """Apply an event to an attempt and keep the indexes in step. Returns False if it is not in TRANSITIONS."""
        before = attempt.phase
        if (before, event) not in TRANSITIONS:
            return False
        after = TRANSITIONS[before, event]
        attempt.phase = after
        attempt.phase_since = now

        if before is ReceiverPhase.QUARANTINED:
            self.quarantine.remove(attempt)
            self._scheduler.ledger.lift_quarantine(attempt.granted)
        elif after in (ReceiverPhase.QUARANTINED, ReceiverPhase.ENDED):  # it stops serving its request
            del self.rooms[attempt.room]
            self._under_way.pop(attempt, None)

        if after is ReceiverPhase.QUARANTINED:
            self.quarantine.append(attempt)
            self._scheduler.ledger.quarantine(attempt.granted)
        elif after is ReceiverPhase.ENDED:
            del attempt.peer.attempts[attempt.number]
        return True
