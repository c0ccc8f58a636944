"""One core against a peer that the test plays by hand."""

import pickle
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve.config import Address
from pdserve.engine.core import DEADLOCK_SECONDS, ROLE_SWAP_DEADLOCK, EngineCore
from pdserve.errors import Failure
from pdserve.handover.protocol import messages as m
from pdserve.handover.protocol.actions import CloseAction, PairAction, SendAction, Session, VerifyAction, WriteAction
from pdserve.handover.protocol.rank_paths import rank_paths
from pdserve.handover.protocol.receiver import FENCE_SECONDS, NO_PAGES_FOR_MIGRATION, OVERDUE_SECONDS
from pdserve.handover.protocol.rooms import SeenAttempts
from pdserve.handover.protocol.sender import NOT_RUNNING, UNCLAIMED
from pdserve.ipc.messages import Cancel, Drain, Pause, Reject
from pdserve.ipc.request import (
    MIGRATION_CLAIM_SECONDS,
    EngineRequest,
    MigrationEvent,
    MigrationSpec,
    RequestFailed,
    Room,
)
from pdserve.sampling.params import SampledToken, SamplingParams
from pdserve.state.layout import CacheGroup, Component, Extent, StateLayout, StateSpec
from tests.support.layouts import plain

LAYOUT = plain(page_size=4, pages=20)
STATES = StateSpec("a", 2, 2, 1), StateSpec("w", 2, 2, 1, window=3), StateSpec("m", 1, 1, 1, recurrent=True)
HYBRID = StateLayout(tuple(Component(state, (0, 1)) for state in STATES), "float16", 4, (20, 20, 4), 2)
A, B = Address("a", 1), Address("b", 1)
GONE = Failure(503, "gone")


def new_core(layout=LAYOUT):
    return EngineCore(layout, vocab_size=50, chunk_size=8, max_running=8, timeout=100)


def new_session(name="a"):
    return Session(name, name, LAYOUT, "test")


def request(number, length=8, address=A, sends=False):
    return EngineRequest(number, [number] * length, SamplingParams(2), 0, Room(address, number), is_sender=sends)


def grant(pages, start=0, stop=8):
    return m.Grant(0, 0, [Extent(CacheGroup.FULL, start, stop, pages)])


def said(core, now=0.0):
    return [action.message if isinstance(action, SendAction) else action for action in core.take_actions(now)]


def kinds(core, now=0.0):
    return [type(action) for action in said(core, now)]


def offered(core, session, number, attempt, length=8, address=A, now=0.0):
    """What a receiver does when this request is offered."""
    core.handle_command(request(number, length, address), now)
    if attempt == 0:
        core.receiver.on_paired(address, session, now)
    core.take_actions(now)
    core.receiver.on_message(session, m.Offer(attempt), now)
    return said(core, now)


def asked(core, session, number, attempt, length=8):
    core.handle_command(request(number, length, sends=True), 0.0)
    core.sender.on_message(session, m.Ask(attempt, number, m.request_digest(request(number, length))), 0.0)
    return said(core)


def test_no_page_is_reserved_before_the_offer():
    core = new_core()
    core.handle_command(request(1), 0.0)
    core.receiver.on_paired(A, new_session(), 0.0)
    assert kinds(core)[-1] is m.Ask
    assert core.ledger[CacheGroup.FULL].num_held == 0


def test_a_sender_offers_by_priority_across_its_receivers():
    core, sessions = new_core(), [new_session("a"), new_session("b")]
    for number, priority in enumerate([0, 0, 1, 3, 2, 0]):
        leg = msgspec.structs.replace(request(number, 16, sends=True), priority=priority)
        core.handle_command(leg, 0.0)
        core.sender.on_message(sessions[number % 2], m.Ask(number, number, m.request_digest(leg)), 0.0)
    assert said(core) == [m.Offer(3), m.Offer(4)]


def test_tokens_that_wait_for_a_full_receiver_are_told_apart():
    core, session = new_core(), new_session()
    for number in range(4):
        asked(core, session, number, number, 16)
    assert (core.load().num_waiting_tokens, core.load().num_blocked_tokens) == (64, 64)
    core.handle_command(Cancel(3), 0.0)
    assert core.load().num_blocked_tokens == 48
    core.sender.on_message(session, grant([0, 1, 2, 3], stop=16), 0.0)
    assert said(core).count(m.Offer(1)) == 0
    assert (core.load().num_waiting_tokens, core.load().num_blocked_tokens) == (48, 0)


def test_a_prompt_does_not_wait_for_ever_behind_pages_that_its_worker_has_granted():
    core, session = new_core(), new_session("b")
    assert [type(action) for action in offered(core, new_session(), 1, 0, length=60)] == [m.Grant]
    asked(core, session, 2, 0, length=40)
    core.sender.on_message(session, grant([*range(10)], stop=40), 0.0)
    assert core.schedule(0.0) is None
    core.tick(DEADLOCK_SECONDS / 2)
    assert said(core) == []
    core.tick(DEADLOCK_SECONDS)
    assert said(core) == [RequestFailed(2, ROLE_SWAP_DEADLOCK), m.Abort(0, 2, ROLE_SWAP_DEADLOCK), m.Stopped(0)]


def test_a_migration_that_is_pending_brings_no_prompt_forward():
    core, session = new_core(), new_session()
    core.handle_command(
        msgspec.structs.replace(request(9, sends=True), resumed_tokens=[5], migration=MigrationSpec(False, 8)), 0.0
    )
    assert [said for number in range(3) for said in asked(core, session, number, number)] == [m.Offer(0), m.Offer(1)]


def test_a_cutover_does_not_wait_behind_a_prompt_that_waits_for_its_pages():
    core, session = new_core(), new_session()
    core.handle_command(EngineRequest(1, [1] * 44, SamplingParams(9), 0), 0.0)
    while not said(core):
        step = core.schedule(0.0)
        core.update_from_output(step, [SampledToken(5)] * len(step.scheduled[0].choices), 0.0)
    core.handle_command(Pause(3, [1]), 0.0)
    asked(core, session, 2, 0, length=44)
    core.sender.on_message(session, grant([*range(11)], stop=44), 0.0)
    assert core.schedule(0.0) is None

    cutover = msgspec.structs.replace(request(4, 44, sends=True), resumed_tokens=[5], migration=MigrationSpec(True, 1))
    core.handle_command(cutover, 0.0)
    core.sender.on_message(session, m.Ask(1, 4, m.request_digest(cutover)), 0.0)
    assert said(core) == [m.Offer(1)]


def test_a_migration_never_waits_for_memory():
    core, session = new_core(), new_session()
    assert [type(action) for action in offered(core, new_session("b"), 1, 0, length=60, address=B)] == [m.Grant]
    core.handle_command(msgspec.structs.replace(request(2, 30), resumed_tokens=[1], migration=MigrationSpec(True)), 0.0)
    core.receiver.on_paired(A, session, 0.0)
    core.take_actions(0.0)
    core.receiver.on_message(session, m.Offer(0), 0.0)
    assert said(core) == [RequestFailed(2, NO_PAGES_FOR_MIGRATION), m.Abort(0, 2, NO_PAGES_FOR_MIGRATION)]


def test_a_pause_is_answered_after_the_last_token_and_a_migration_that_nobody_asks_for_is_given_up():
    core = new_core()
    for number in (1, 2):
        core.handle_command(EngineRequest(number, [number] * 8, SamplingParams(9), 0), 0.0)
    step = core.schedule(0.0)
    core.handle_command(Drain(), 0.0)
    core.handle_command(Pause(3, [1]), 0.0)
    assert said(core) == [MigrationEvent(1, "running"), MigrationEvent(2, "queued")]
    core.update_from_output(step, [SampledToken(5)], 0.0)
    assert said(core)[1:] == [MigrationEvent(3, "paused")]
    core.handle_command(
        EngineRequest(
            4,
            [1] * 8,
            SamplingParams(9),
            0,
            Room(A, 4),
            resumed_tokens=[5],
            migration=MigrationSpec(True, 1),
            is_sender=True,
        ),
        0.0,
    )
    core.tick(MIGRATION_CLAIM_SECONDS)
    assert said(core) == [RequestFailed(4, UNCLAIMED)]
    assert [entry.sequence.request.id for entry in core.schedule(0.0).scheduled] == [2]
    core.handle_command(Cancel(3), 0.0)
    assert [entry.sequence.request.id for entry in core.schedule(0.0).scheduled] == [1]


def test_a_paused_request_does_not_wait_for_the_migrations_of_others():
    core = new_core()
    for number, is_cutover in ((1, True), (2, False), (3, False)):
        core.handle_command(
            msgspec.structs.replace(
                request(number), resumed_tokens=[5], migration=MigrationSpec(is_cutover, 9), is_sender=True
            ),
            0.0,
        )
    core.sender.on_message(new_session(), m.Ask(0, 2, b""), 0.0)
    core.take_actions(0.0)
    core.tick(MIGRATION_CLAIM_SECONDS)
    assert said(core) == [RequestFailed(1, UNCLAIMED)]


def test_state_that_has_only_been_granted_does_not_migrate_on():
    core, session = new_core(HYBRID), Session("b", "b", HYBRID, "test")
    core.handle_command(EngineRequest(1, [1] * 8, SamplingParams(1), 0), 0.0)
    # This caches every page of what follows, but no recurrent state.
    core.update_from_output(core.schedule(0.0), [SampledToken(5)], 0.0)
    resumed = EngineRequest(2, [1] * 8, SamplingParams(9), 0, Room(A, 2), resumed_tokens=[5])
    core.handle_command(resumed, 0.0)
    core.receiver.on_paired(A, Session("a", "a", HYBRID, "test"), 0.0)
    (sender,) = {action.session for action in core.take_actions(0.0) if isinstance(action, SendAction)}
    core.receiver.on_message(sender, m.Offer(0), 0.0)
    assert kinds(core) == [m.Grant]
    core.handle_command(Pause(3, [2]), 0.0)
    cutover = msgspec.structs.replace(resumed, id=4, room=Room(A, 4), migration=MigrationSpec(True, 2), is_sender=True)
    core.handle_command(cutover, 0.0)
    core.sender.on_message(session, m.Ask(0, 4, m.request_digest(cutover)), 0.0)
    core.take_actions(0.0)
    kept = HYBRID.first_needed_token(CacheGroup.WINDOW, 8)
    wanted = [
        Extent(CacheGroup.FULL, 0, 8, [1, 2]),
        Extent(CacheGroup.WINDOW, kept, 8, [1]),
        Extent(CacheGroup.RECURRENT, 0, 1, [1]),
    ]
    core.sender.on_message(session, m.Grant(0, 0, wanted), 0.0)
    assert said(core)[0] == RequestFailed(4, NOT_RUNNING)


def test_a_sender_writes_no_page_that_its_step_has_yet_to_copy():
    core, session = new_core(), new_session()
    core.handle_command(EngineRequest(1, [1] * 6, SamplingParams(1, num_choices=2), 0), 0.0)
    core.update_from_output(core.schedule(0.0), [SampledToken(5), SampledToken(6)], 0.0)  # caches the whole prompt
    resumed = EngineRequest(2, [1] * 6, SamplingParams(9), 0, Room(A, 2), resumed_tokens=[5], is_sender=True)
    core.handle_command(resumed, 0.0)
    core.sender.on_message(session, m.Ask(0, 2, m.request_digest(resumed)), 0.0)
    core.take_actions(0.0)
    core.sender.on_message(session, grant([1, 2], stop=7), 0.0)
    assert core.schedule(0.0).pages_to_copy == []
    assert [(write.source.stop, write.already_computed) for write in said(core)] == [(4, True), (7, False)]


def test_an_answer_that_is_resumed_past_its_length_ends_at_its_next_token():
    core = new_core()
    core.handle_command(EngineRequest(1, [1] * 4, SamplingParams(1), 0, resumed_tokens=[5, 5]), 0.0)
    core.update_from_output(core.schedule(0.0), [SampledToken(5)], 0.0)
    assert [output.finish_reason for output in said(core)] == ["length"]


def test_time_never_frees_granted_pages_but_a_fence_does():
    core, session = new_core(), new_session()
    offered(core, session, 1, 0)
    core.handle_command(Cancel(1), 0.0)
    core.take_actions(0.0)
    core.tick(FENCE_SECONDS)
    assert kinds(core) == [CloseAction]
    core.receiver.on_session_lost(session, GONE, FENCE_SECONDS)
    core.tick(1e9)
    assert core.ledger[CacheGroup.FULL].num_held == core.ledger[CacheGroup.FULL].num_quarantined == 2
    core.receiver.on_fenced(session, 1e9)
    assert core.ledger[CacheGroup.FULL].num_held == 0


def test_a_sender_whose_stopped_is_overdue_gets_no_grant_and_others_do():
    core, slow, other = new_core(), new_session("a"), new_session("b")
    offered(core, slow, 1, 0)
    core.handle_command(Cancel(1), 0.0)
    assert offered(core, slow, 2, 1, now=OVERDUE_SECONDS) == []
    assert [type(action) for action in offered(core, other, 3, 0, address=B, now=OVERDUE_SECONDS)] == [m.Grant]
    core.receiver.on_message(slow, m.Stopped(0), OVERDUE_SECONDS)
    assert kinds(core, OVERDUE_SECONDS) == [m.Grant]


def test_one_sender_cannot_hold_more_than_half_the_pool():
    core, greedy = new_core(), new_session("a")
    assert [len(offered(core, greedy, number, number, length=16)) for number in range(4)] == [1, 1, 0, 0]
    assert len(offered(core, new_session("b"), 9, 0, length=16, address=B)) == 1


def test_nor_can_all_its_replicas_together():
    core = new_core()
    replicas = [Session("a", "a", LAYOUT, "test", replica=number, num_replicas=3) for number in range(3)]
    assert [len(offered(core, session, session.replica, 0, length=16)) for session in replicas] == [1, 1, 0]


def test_small_prompts_do_not_overtake_a_large_one_that_waits_for_the_cap():
    core, session = new_core(), new_session()
    assert [len(offered(core, session, n, n, length)) for n, length in enumerate([4, 48, 4])] == [1, 0, 0]


def test_a_request_that_overdue_pages_leave_no_room_for_fails_and_frees_its_senders_queue():
    core, healthy = new_core(), new_session("b")
    offered(core, gone := new_session("a"), 1, 0, length=32)
    core.receiver.on_session_lost(gone, GONE, 0.0)
    assert offered(core, healthy, 2, 0, length=60, address=B) == []
    assert offered(core, healthy, 3, 1, address=B) == []
    core.tick(OVERDUE_SECONDS)
    assert kinds(core, OVERDUE_SECONDS) == [RequestFailed, m.Abort, m.Grant]


def test_a_stalled_receiver_cannot_hold_more_than_half_of_a_senders_pool():
    core, stalled = new_core(), new_session("a")
    asked(core, stalled, 1, 0, length=36)
    core.sender.on_message(stalled, grant(list(range(9)), stop=36), 0.0)
    while step := core.schedule(0.0):
        core.update_from_output(step, [SampledToken(1)], 0.0)
    core.take_actions(0.0)
    assert asked(core, stalled, 2, 1, length=36) == []
    assert asked(core, new_session("a"), 4, 0, length=36) == []  # another of its replicas
    assert asked(core, new_session("b"), 3, 0, length=36) == [m.Offer(0)]


def test_past_half_the_pool_in_quarantine_the_engine_is_to_restart():
    core = new_core()
    offered(core, gone := new_session(), 1, 0, length=44)
    core.receiver.on_session_lost(gone, GONE, 0.0)
    core.tick(OVERDUE_SECONDS - 1)
    assert not core.load().restart_pending
    core.tick(OVERDUE_SECONDS)
    assert core.load().restart_pending


@pytest.mark.parametrize(
    ("spans", "tokens", "outcome"),
    [
        ([(4, 8), (0, 4)], [3], VerifyAction),
        ([], [3], CloseAction),
        ([(0, 7)], [3], CloseAction),
        ([(0, 3), (4, 8)], [3], CloseAction),
        ([(0, 9)], [3], CloseAction),
        ([(0, 8)], [], CloseAction),
        ([(0, 8)], [50], CloseAction),
    ],
)
def test_only_a_commit_that_covers_the_request_is_verified(spans, tokens, outcome):
    core, session = new_core(), new_session()
    offered(core, session, 1, 0)
    parts = [m.LandedRange(0, 0, 0, start, stop, 0) for start, stop in spans]
    core.receiver.on_message(session, m.Commit(0, list(map(SampledToken, tokens)), parts, 0, 0.0, 0.0), 0.0)
    assert kinds(core) == [outcome]
    assert core.schedule(0.0) is None


@pytest.mark.parametrize("intact", [True, False])
def test_a_chunk_is_checked_once_before_the_commit_and_decoding_waits_for_both(intact):
    core, session = new_core(), new_session()
    offered(core, session, 1, 0)
    first, second = m.LandedRange(0, 0, 0, 0, 5, 0), m.LandedRange(0, 0, 0, 5, 8, 0)
    core.receiver.on_message(session, m.Landed(0, [first]), 0.0)
    core.receiver.on_message(session, m.Commit(0, [SampledToken(3)], [first, second], 0, 0.0, 0.0), 0.0)
    early, last = said(core)
    assert (early.ranges, last.ranges) == ([first], [second])
    core.receiver.on_verified(last, True, 0, 0.0)
    assert (said(core), core.schedule(0.0)) == ([], None)
    core.receiver.on_verified(early, intact, 0, 0.0)
    assert kinds(core)[0] is (m.Ack if intact else m.Ask)


@pytest.mark.parametrize("part", [(0, 0, 0, 4, 9), (0, 0, 0, 4, 4), (1, 0, 0, 0, 4), (0, 0, 1, 0, 4)])
def test_a_chunk_that_was_not_granted_ends_the_session(part):
    core, session = new_core(), new_session()
    offered(core, session, 1, 0)
    core.receiver.on_message(session, m.Landed(0, [m.LandedRange(*part, 0)]), 0.0)
    assert kinds(core) == [CloseAction]


def test_a_commit_must_cover_every_rank_and_every_component():
    sender = msgspec.structs.replace(HYBRID, stages=(0, 1))
    spans = [(0, 8), (5, 8), (0, 1)]
    parts = [m.LandedRange(*key, *spans[key[2]], 0) for key in rank_paths(sender, HYBRID)]
    assert len(parts) == 12
    for missing in range(len(parts) + 1):
        core, session = new_core(HYBRID), Session("a", "a", sender, "test")
        offered(core, session, 1, 0)
        core.receiver.on_message(
            session, m.Commit(0, [SampledToken(3)], parts[:missing] + parts[missing + 1 :], 0, 0.0, 0.0), 0.0
        )
        assert kinds(core) == [VerifyAction if missing == len(parts) else CloseAction]


@pytest.mark.parametrize(
    ("window", "recurrent", "writes"),
    [((5, 8, [0]), [1], 3), ((4, 8, [0]), [1], 0), ((6, 8, [0]), [1], 0), ((5, 8, [0]), [4], 0), ((5, 8, [0]), [], 0)],
)
def test_a_grant_must_ask_for_the_window_alone_and_for_one_recurrent_state_page(window, recurrent, writes):
    core, session = new_core(HYBRID), Session("a", "a", HYBRID, "test")
    asked(core, session, 1, 0)
    wanted = [*grant([0, 1]).wanted, Extent(CacheGroup.WINDOW, *window), Extent(CacheGroup.RECURRENT, 0, 1, recurrent)]
    core.sender.on_message(session, m.Grant(0, 0, wanted), 0.0)
    core.schedule(0.0)
    assert kinds(core) == ([WriteAction] * writes or [CloseAction])


def test_each_room_is_asked_for_at_the_replica_that_serves_it():
    core, sessions = new_core(), [Session("a", "a", LAYOUT, "test", replica=n, num_replicas=2) for n in range(2)]
    for number in (3, 4, 5):
        core.handle_command(request(number), 0.0)
    core.handle_command(Reject(Room(A, 6), GONE), 0.0)
    assert said(core) == [PairAction(Room(A, 3))]
    heard = []
    for session in reversed(sessions):
        core.receiver.on_paired(A, session, 0.0)
        heard += [
            (a.session.replica, a.message.room) if isinstance(a, SendAction) else a for a in core.take_actions(0.0)
        ]
    assert heard == [PairAction(Room(A, 6)), (1, 3), (1, 5), (0, 6), (0, 4)]


@pytest.mark.parametrize("intact", [True, False])
def test_pages_of_a_cancelled_request_are_held_until_their_verify_is_done(intact):
    core, session = new_core(), new_session()
    offered(core, session, 1, 0)
    core.receiver.on_message(
        session, m.Commit(0, [SampledToken(3)], [m.LandedRange(0, 0, 0, 0, 8, 0)], 0, 0.0, 0.0), 0.0
    )
    (verify,) = said(core)
    core.handle_command(Cancel(1), 0.0)
    assert (kinds(core), core.ledger[CacheGroup.FULL].num_held) == ([RequestFailed, m.Abort], 2)
    core.receiver.on_verified(verify, intact, 0, 0.0)
    assert (said(core), core.ledger[CacheGroup.FULL].num_held, core.ledger[CacheGroup.FULL].num_cached) == ([], 0, 0)


@pytest.mark.parametrize(("held", "pages"), [(0, [0, 20]), (0, [0, -1]), (0, [0]), (0, [1, 1]), (2, [0, 1]), (8, [])])
def test_a_grant_of_impossible_pages_ends_the_session_and_writes_nothing(held, pages):
    core, session = new_core(), new_session()
    asked(core, session, 1, 0)
    core.sender.on_message(session, grant(pages, held), 0.0)
    assert kinds(core) == [CloseAction]
    assert core.schedule(0.0) is None


def test_an_abort_that_overtakes_everything_bars_its_attempt():
    core, session = new_core(), new_session()
    core.sender.on_message(session, m.Abort(0, 1, GONE), 0.0)
    assert said(core) == [m.Stopped(0)]
    assert asked(core, session, 1, 0) == [RequestFailed(1, GONE)]
    core.sender.on_message(session, grant([0, 1]), 0.0)
    assert (core.schedule(0.0), said(core)) == (None, [])


def test_an_abort_that_overtakes_the_ask_for_a_resend_ends_the_damaged_attempt_too():
    core, session = new_core(), new_session()
    asked(core, session, 1, 0)
    core.sender.on_message(session, grant([0, 1]), 0.0)
    core.update_from_output(core.schedule(0.0), [SampledToken(1)], 0.0)
    core.sender.on_write_drained(*said(core), [], 0, 0.0)
    core.sender.on_message(session, m.Abort(1, 1, GONE), 0.0)
    assert kinds(core) == [m.Commit, m.Stopped]
    core.sender.on_message(session, m.Ask(1, 1, m.request_digest(request(1)), replaces=0), 0.0)
    assert kinds(core) == [RequestFailed, m.Stopped]
    assert (core.load().num_requests, core.sender.attempts) == (0, {})


@given(st.lists(st.integers(0, 12)))
def test_an_attempt_is_new_only_once(attempts):
    seen = SeenAttempts()
    assert [seen.add(n) for n in attempts] == [n not in attempts[:at] for at, n in enumerate(attempts)]


def test_an_attempt_that_is_never_heard_of_does_not_make_later_ones_cost_memory():
    def size(attempts):
        seen = SeenAttempts()
        assert all(map(seen.add, range(1, attempts)))
        return len(pickle.dumps(seen))

    assert size(1000) == size(5000)


def test_stopped_waits_until_the_writes_have_drained():
    core, session = new_core(), new_session()
    asked(core, session, 1, 0)
    core.sender.on_message(session, grant([0, 1]), 0.0)
    step = core.schedule(0.0)
    (write,) = said(core)
    assert isinstance(write, WriteAction)
    core.sender.on_message(session, m.Abort(0, 1, GONE), 0.0)
    core.update_from_output(step, [SampledToken(1)], 0.0)
    assert m.Stopped not in kinds(core)
    assert core.ledger[CacheGroup.FULL].num_held == 2
    core.sender.on_write_drained(write, None, 0, 0.0)
    assert (said(core), core.ledger[CacheGroup.FULL].num_held) == ([m.Stopped(0)], 0)


def test_a_receiver_that_sits_on_its_offers_delays_only_itself():
    core, full = new_core(), new_session("a")
    assert [len(asked(core, full, number, number)) for number in range(4)] == [1, 1, 0, 0]
    assert asked(core, new_session("b"), 9, 0) == [m.Offer(0)]


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_an_event_costs_the_same_however_long_the_queue(role):
    def lines_run(queued):
        core, session, lines = new_core(), new_session(), []
        for number in range(queued):
            asked(core, session, number, number) if role == "prefill" else core.handle_command(request(number), 0.0)

        def trace(*event):
            lines.append(event[1])
            return trace

        sys.settrace(trace)
        try:
            core.handle_command(Cancel(queued - 1), 0.0), core.tick(1.0), core.take_actions(1.0), core.load()
        finally:
            sys.settrace(None)
        return len(lines)

    assert lines_run(10) == lines_run(500)


@pytest.mark.parametrize("field", ["weights", "tokenizer", "config field rope_parameters"])
def test_a_mismatch_names_its_field(field):
    ours, theirs = (m.Hello(m.PROTOCOL_VERSION, value, {"same": "x", field: value}, LAYOUT) for value in "ab")
    assert m.describe_mismatch(ours, ours) is None
    assert f"differ in {field} (b on decode, a on prefill)" in m.describe_mismatch(ours, theirs)
    assert "protocol version" in m.describe_mismatch(ours, m.Hello(m.PROTOCOL_VERSION + 1, "", {}, LAYOUT))
