"""A draft head's state in the hand-over, with one core against a peer that the test plays by hand."""

import pytest
from msgspec.structs import replace

from pdserve.config import Address
from pdserve.engine.core import EngineCore
from pdserve.handover.protocol import messages as m
from pdserve.handover.protocol.actions import CloseAction, SendAction, Session, VerifyAction, WriteAction
from pdserve.handover.protocol.rank_paths import rank_paths
from pdserve.ipc.messages import Cancel, Pause
from pdserve.ipc.request import EngineRequest, MigrationSpec, Room
from pdserve.sampling.params import SampledToken, SamplingParams
from pdserve.scheduler.speculation.settings import SpeculationSettings
from pdserve.state.layout import CacheGroup, Extent
from tests.support.layouts import plain, with_draft_head

FULL, DRAFT, HIDDEN = CacheGroup.FULL, CacheGroup.DRAFT, CacheGroup.HIDDEN
PLAIN = plain(page_size=4, pages=20)
HEAD = with_draft_head(PLAIN)
OTHER_HEAD = with_draft_head(PLAIN, digest="other")
COMPONENTS = {FULL: 0, DRAFT: 1, HIDDEN: 2}
PEER = Address("peer", 1)
LENGTH = 22
REQUEST = EngineRequest(1, list(range(LENGTH)), SamplingParams(9), 0, Room(PEER, 1))
SIX_PAGES = list(range(6))
GRANTED = {
    FULL: Extent(FULL, 0, LENGTH, SIX_PAGES),
    DRAFT: Extent(DRAFT, 0, LENGTH - 1, SIX_PAGES),
    HIDDEN: Extent(HIDDEN, 0, 1, [0]),
}


def new_core(layout=HEAD):
    speculation = SpeculationSettings("EAGLE3", 3, adaptive=False)
    return EngineCore(layout, vocab_size=50, chunk_size=32, max_running=4, timeout=100, speculation=speculation)


def said(core):
    return [action.message if isinstance(action, SendAction) else action for action in core.take_actions(0.0)]


def spans(extents):
    return {extent.cache_group: (extent.start, extent.stop) for extent in extents}


def receiving(layout=HEAD, peer_layout=HEAD):
    """A receiver, its session, and its grant for REQUEST."""
    core, session = new_core(layout), Session("peer", "peer", peer_layout, "test")
    core.handle_command(REQUEST, 0.0)
    core.receiver.on_paired(PEER, session, 0.0)
    core.receiver.on_message(session, m.Offer(0), 0.0)
    return core, session, said(core)[-1]


def commit(written, num_draft_tokens, has_hidden_states):
    """`written` has the span of tokens in each cache group."""
    ranges = [m.LandedRange(0, 0, COMPONENTS[cache_group], *span, 0) for cache_group, span in written.items()]
    return m.Commit(0, [SampledToken(7)], ranges, 0, 0.0, 0.0, b"", num_draft_tokens, has_hidden_states)


def accept(core, session, message):
    core.receiver.on_message(session, message, 0.0)
    [verify] = said(core)
    assert isinstance(verify, VerifyAction)
    core.receiver.on_verified(verify, True, 0, 0.0)
    said(core)
    return verify


def grant_to(core, request, wanted, peer_layout=HEAD):
    """Has a core send a request, and returns what it does on this grant."""
    session = Session("peer", "peer", peer_layout, "test")
    core.handle_command(replace(request, is_sender=True), 0.0)
    core.sender.on_message(session, m.Ask(0, request.room.number, m.request_digest(request)), 0.0)
    said(core)
    core.sender.on_message(session, m.Grant(0, 0, list(wanted)), 0.0)
    return said(core)


@pytest.mark.parametrize("peer_layout", [PLAIN, OTHER_HEAD, with_draft_head(PLAIN, heads=1)])
def test_workers_with_different_drafters_pair_and_hand_over_only_the_targets_state(peer_layout):
    hellos = [m.Hello(m.PROTOCOL_VERSION, "", {}, layout) for layout in (HEAD, peer_layout)]
    assert m.describe_mismatch(*hellos) is m.describe_mismatch(*reversed(hellos)) is None
    assert list(rank_paths(HEAD, peer_layout)) == list(rank_paths(peer_layout, HEAD)) == [(0, 0, 0)]
    assert receiving(peer_layout=peer_layout)[2].wanted == [GRANTED[FULL]]


@pytest.mark.parametrize(
    "components", [HEAD.components[::-1], HEAD.components + HEAD.components[1:] * 100], ids=["not last", "too many"]
)
def test_a_peer_with_impossible_draft_components_is_refused(components):
    hellos = [m.Hello(m.PROTOCOL_VERSION, "", {}, each) for each in (HEAD, replace(HEAD, components=components))]
    assert "impossible shape" in m.describe_mismatch(*hellos)


@pytest.mark.parametrize("num_draft_tokens", [LENGTH - 1, LENGTH - 16])
def test_a_receiver_drafts_before_its_first_step_from_where_the_sender_left_off(num_draft_tokens):
    core, session, grant = receiving()
    assert grant.wanted == list(GRANTED.values())
    written = spans(grant.wanted) | {DRAFT: (0, num_draft_tokens)}
    assert spans(accept(core, session, commit(written, num_draft_tokens, True)).granted) == written
    step = core.schedule(0.0)
    assert (step.scheduled, [entry[1:4] for entry in step.drafting]) == ([], [(num_draft_tokens, LENGTH, 3)])


def test_a_head_without_hidden_states_gives_its_pages_back_and_they_serve_the_next_request():
    core, session, _ = receiving()
    accept(core, session, commit({FULL: (0, LENGTH), DRAFT: (0, 9)}, 9, False))
    step = core.schedule(0.0)
    assert (len(step.scheduled), step.drafting) == (1, [])
    assert [allocator.num_held for allocator in core.ledger.draft.values()] == [0, 0]

    core.handle_command(replace(REQUEST, id=2, room=Room(PEER, 2)), 0.0)
    core.receiver.on_message(session, m.Offer(1), 0.0)
    assert spans(said(core)[-1].wanted) == {FULL: (20, LENGTH), DRAFT: (8, LENGTH - 1), HIDDEN: (0, 1)}


def test_a_lack_of_draft_pages_delays_no_grant():
    core, _, grant = receiving(with_draft_head(PLAIN, pages=(5, 3)))
    assert grant.wanted == [GRANTED[FULL]]
    assert [allocator.num_held for allocator in core.ledger.draft.values()] == [0, 0]


def test_draft_pages_are_quarantined_and_shown_but_are_no_pool_pressure():
    core, session, _ = receiving(with_draft_head(PLAIN, pages=(6, 1)))
    core.handle_command(Cancel(REQUEST.id), 0.0)
    core.tick(10.0)
    load = core.load()
    assert {label: usage.quarantined for label, usage in load.draft_cache_groups.items()} == {"draft": 6, "hidden": 1}
    assert (load.pool_usage, load.restart_pending) == (6 / 20, False)
    core.receiver.on_message(session, m.Stopped(0), 10.0)
    assert not any(usage.held for usage in core.load().draft_cache_groups.values())


WHOLE = spans(GRANTED.values())
WRONG_COMMITS = {
    "more than was granted": (WHOLE, LENGTH, True),
    "more than was written": (WHOLE | {DRAFT: (0, 8)}, 9, True),
    "less than was written": (WHOLE, 9, True),
    "hidden states that do not reach back": (WHOLE | {DRAFT: (0, LENGTH - 17)}, LENGTH - 17, True),
    "hidden states that were not written": ({FULL: WHOLE[FULL], DRAFT: WHOLE[DRAFT]}, LENGTH - 1, True),
    "hidden states that it does not claim": (WHOLE, LENGTH - 1, False),
}


@pytest.mark.parametrize("name", WRONG_COMMITS)
def test_a_commit_that_is_wrong_about_draft_state_closes_the_session(name):
    core, session, _ = receiving()
    core.receiver.on_message(session, commit(*WRONG_COMMITS[name]), 0.0)
    assert list(map(type, said(core))) == [CloseAction]


@pytest.mark.parametrize("claims", [(4, False), (0, True)])
def test_so_does_one_with_draft_state_that_was_not_granted(claims):
    core, session, _ = receiving(peer_layout=OTHER_HEAD)
    core.receiver.on_message(session, commit({FULL: WHOLE[FULL]}, *claims), 0.0)
    assert list(map(type, said(core))) == [CloseAction]


WRONG_GRANTS = {
    "another drafter": (GRANTED.values(), OTHER_HEAD),
    "a page beyond the pool": ((GRANTED | {HIDDEN: Extent(HIDDEN, 0, 1, [3])}).values(), HEAD),
    "a position with no token": ((GRANTED | {DRAFT: Extent(DRAFT, 0, LENGTH, SIX_PAGES)}).values(), HEAD),
    "too few pages": ((GRANTED | {DRAFT: Extent(DRAFT, 0, LENGTH - 1, [0])}).values(), HEAD),
    "a cache group twice": ([*GRANTED.values(), GRANTED[HIDDEN]], HEAD),
    "only draft state": ([GRANTED[DRAFT], GRANTED[HIDDEN]], HEAD),
}


@pytest.mark.parametrize("name", WRONG_GRANTS)
def test_a_grant_that_is_wrong_about_draft_state_closes_the_session(name):
    assert list(map(type, grant_to(new_core(), REQUEST, *WRONG_GRANTS[name]))) == [CloseAction]


@pytest.mark.parametrize("cache_groups", [[FULL], [FULL, DRAFT, HIDDEN]])
def test_a_senders_drafter_runs_only_if_its_state_is_wanted_and_is_written_with_the_step(cache_groups):
    core = new_core()
    wanted = [GRANTED[cache_group] for cache_group in cache_groups]
    grant_to(core, REQUEST, wanted)
    assert bool(core.schedule(0.0).drafting) == (DRAFT in cache_groups)
    assert [(write.destination, write.already_computed) for write in said(core)] == [(each, False) for each in wanted]


def test_a_cutover_just_after_a_drafting_step_leaves_the_receivers_head_a_position_to_draft_from():
    core = new_core()
    core.handle_command(replace(REQUEST, room=None), 0.0)
    core.update_from_output(core.schedule(0.0), [SampledToken(7)], 0.0)
    step = core.schedule(0.0)
    core.handle_command(Pause(2, [REQUEST.id]), 0.0)
    core.update_from_output(step, [], 0.0, drafts=[[1, 2, 3]])
    assert step.drafting[0].stop == LENGTH

    cutover = replace(REQUEST, id=3, resumed_tokens=[7], migration=MigrationSpec(True, REQUEST.id))
    writes = grant_to(core, cutover, GRANTED.values())
    assert all(isinstance(write, WriteAction) for write in writes)
    assert spans(write.source for write in writes) == WHOLE
