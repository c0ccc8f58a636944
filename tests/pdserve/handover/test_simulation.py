import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import get_args

import pytest

from pdserve.engine.core import EngineCore
from pdserve.handover.protocol import messages as m
from pdserve.handover.protocol import receiver, sender
from pdserve.handover.protocol.actions import VerifyAction, WriteAction
from pdserve.ipc.request import RequestFailed
from pdserve.scheduler.speculation.draft_cache import DraftCacheManager
from pdserve.state.layout import CacheGroup, StateLayout
from pdserve.state.ledger import Ledger
from tests.support.needs import cases
from tests.support.simulation import Simulation
from tests.support.simulation.connection import Connection
from tests.support.simulation.drafter import Speculation
from tests.support.simulation.world import RATES

SEEDS = range(150)  # enough for every fault and transition to occur
UNTIL_IT_FAILS = range(3000)


class Table(dict):
    """Transitions that know which of them were taken."""

    def __init__(self, transitions):
        super().__init__(transitions)
        self.taken = set()

    def __getitem__(self, key):
        self.taken.add(key)
        return super().__getitem__(key)


def simulate(seeds, **settings):
    happened = Counter()
    for seed in seeds:
        try:
            world = Simulation(seed, **settings).run().world
        except Exception as error:
            error.add_note(f"in Simulation({seed}, **{settings})")
            raise
        happened += world.faults + world.outcomes
    return happened


@pytest.fixture(scope="module")
def usual_run():
    tables = {side: Table(side.TRANSITIONS) for side in (sender, receiver)}
    with pytest.MonkeyPatch.context() as patch:
        for side, table in tables.items():
            patch.setattr(side, "TRANSITIONS", table)
        return simulate(SEEDS), tables


@pytest.mark.parametrize("num_seeds", cases(4, rest=[15]))
def test_a_crowd_in_small_pools_is_served_exactly_in_any_order(num_seeds):
    happened = simulate(range(num_seeds), faulty=False, requests=32)
    assert happened["legs served"] >= num_seeds * 32 * 2
    assert happened["preemptions"]


def test_under_faults_no_page_has_two_writers_nothing_leaks_and_every_leg_ends_once(usual_run):
    happened, _ = usual_run
    assert happened["legs served"] > happened["requests"] / 2


@pytest.mark.matrix
def test_the_same_holds_for_thousands_of_seeds():
    simulate(range(len(SEEDS), 4000))


def test_every_kind_of_fault_occurs(usual_run):
    happened, _ = usual_run
    wanted = {
        *(RATES.keys() - {"drop", "crash", "freeze"}),
        *(f"drop of {kind.__name__}" for kind in get_args(m.ToSender | m.ToReceiver)),
        *(f"{kind} of {role}" for kind in ("crash", "freeze") for role in ("prefill", "decode")),
        *(f"freezes of {role} past the heartbeat timeout" for role in ("prefill", "decode")),
        *(f"legs failed with {status}" for status in (400, 409, 500, 502, 503, 504)),
        "closes by the fence timer",
        "fences by destroying the endpoint",
        "fences by waiting for the sender",
        "refusals beside overdue pages",
        "refusals before a restart",
        "restarts to end a quarantine",
        "parts landed after the session",
        "parts landed from a dead sender",
        "parts stopped by a fence",
        "writes abandoned",
        "writes cut short",
        "failed checksums",
        "preemptions",
        "events while a sequence gives way",
        "requests resumed",
        "migrations",
        "cutovers given up",
        "copies given up",
        "steps that overlap",
        "future tokens",
        "future drafts",
        *(f"copies in {cache_group.name}" for cache_group in CacheGroup),
        "drafts accepted",
        "drafts rejected",
        "drafts with recurrent state",
        "steps that draft",
        "steps that catch up",
        "steps with a lost head",
        "writes of DRAFT in a hand-over",
        "writes of HIDDEN in a hand-over",
    }
    assert wanted - happened.keys() == set()


@pytest.mark.parametrize("seeds", cases(range(6), rest=[range(6, 100)]), ids=str)
@pytest.mark.parametrize(("algorithm", "last_write"), [("STANDALONE", "DRAFT"), ("EAGLE3", "HIDDEN")])
def test_draft_state_stays_right_in_requests_that_keep_migrating(algorithm, last_write, seeds):
    happened = Counter()
    for seed in seeds:
        simulation = Simulation(seed, faulty=False, requests=4, speculation=Speculation(algorithm))
        simulation.world.rates["migration"] = 1
        happened += simulation.run().world.outcomes
    assert happened["writes of DRAFT in a copy"] and happened[f"writes of {last_write} in a cutover"]


@pytest.mark.parametrize("side", [sender, receiver])
def test_every_transition_is_taken(usual_run, side):
    _, tables = usual_run
    assert tables[side].taken == side.TRANSITIONS.keys()


@pytest.mark.parametrize(("side", "phases"), [(sender, sender.SenderPhase), (receiver, receiver.ReceiverPhase)])
def test_every_phase_can_end_and_an_end_is_final(side, phases):
    ending = {phases.ENDED}
    for _ in phases:
        ending |= {before for (before, _), after in side.TRANSITIONS.items() if after in ending}
    assert ending == set(phases)
    assert phases.ENDED not in {before for before, _ in side.TRANSITIONS}


@pytest.mark.parametrize("num_seeds", cases("4", rest=["20"]))
def test_a_seed_replays_alike_in_any_process(num_seeds):
    def totals(salt):
        command = [sys.executable, "-m", "tests.support.simulation", "--first", "7", "--seeds", num_seeds]
        environment = {**os.environ, "PYTHONHASHSEED": salt}
        output = subprocess.check_output(command, cwd=Path(__file__).parents[3], env=environment, text=True)
        return output.splitlines()[:-1]  # the last line has the time

    assert totals("1") == totals("2") != []


def hold_nothing(monkeypatch, kind, extents, side, answer):
    """An action's pages are let go as it is emitted, and not when it is answered."""
    emit, answered = EngineCore._emit, getattr(side, answer)

    def emit_and_let_go(core, action):
        if isinstance(action, kind):
            core.ledger.release(extents(action))
        emit(core, action)

    def answer_only(self, action, *rest):
        with pytest.MonkeyPatch.context() as patch:
            ledger, held = self._scheduler.ledger, next(iter(extents(action)), None)
            patch.setattr(
                ledger, "release", lambda these: any(e is held for e in these) or Ledger.release(ledger, these)
            )
            answered(self, action, *rest)

    monkeypatch.setattr(EngineCore, "_emit", emit_and_let_go)
    monkeypatch.setattr(side, answer, answer_only)


def test_without_the_quarantine_a_page_has_two_writers(monkeypatch):
    monkeypatch.setattr(Ledger, "quarantine", lambda *_: None)
    monkeypatch.setattr(Ledger, "lift_quarantine", lambda *_: None)
    with pytest.raises(AssertionError, match="two writers: a remote write"):
        simulate(UNTIL_IT_FAILS)


def test_with_an_early_fence_a_page_has_two_writers(monkeypatch):
    monkeypatch.setattr(Connection, "sender_has_let_go", lambda _: True)
    with pytest.raises(AssertionError, match="two writers: a remote write"):
        simulate(UNTIL_IT_FAILS)


def test_if_a_verify_holds_nothing_a_page_has_two_writers(monkeypatch):
    hold_nothing(
        monkeypatch, VerifyAction, lambda verify: verify.granted * verify.last, receiver.Receiver, "on_verified"
    )
    with pytest.raises(AssertionError, match="two writers: a verify"):
        simulate(UNTIL_IT_FAILS)


def test_if_a_write_holds_nothing_its_source_is_rewritten(monkeypatch):
    hold_nothing(monkeypatch, WriteAction, lambda write: [write.source], sender.Sender, "on_write_drained")
    with pytest.raises(AssertionError, match="a source page is rewritten"):
        simulate(UNTIL_IT_FAILS)


def test_if_any_two_drafters_share_their_state_it_is_wrong(monkeypatch):
    monkeypatch.setattr(StateLayout, "has_drafter_of", lambda ours, theirs: ours.components == theirs.components)
    with pytest.raises(AssertionError, match="wrong draft state"):
        simulate(UNTIL_IT_FAILS)


def test_if_a_head_goes_on_without_its_hidden_states_they_are_wrong(monkeypatch):
    on_received = DraftCacheManager.on_received
    monkeypatch.setattr(DraftCacheManager, "on_received", lambda *arguments: on_received(*arguments[:-1], True))
    with pytest.raises(AssertionError, match="wrong hidden state"):
        simulate(UNTIL_IT_FAILS)


def test_a_quarantine_that_is_never_lifted_is_a_leak(monkeypatch):
    monkeypatch.setattr(Ledger, "lift_quarantine", lambda *_: None)
    with pytest.raises(AssertionError, match=r"leak .* quarantined pages"):
        simulate(UNTIL_IT_FAILS)


def test_a_leg_that_is_never_told_of_a_rejection_hangs(monkeypatch):
    monkeypatch.setattr(receiver.Receiver, "reject", lambda *_: None)
    with pytest.raises(AssertionError, match="hang"):
        simulate(UNTIL_IT_FAILS)


def test_a_leg_that_fails_twice_is_noticed(monkeypatch):
    take_actions = EngineCore.take_actions

    def fail_twice(core, now):
        actions = take_actions(core, now)
        return actions + [action for action in actions if isinstance(action, RequestFailed)]

    monkeypatch.setattr(EngineCore, "take_actions", fail_twice)
    with pytest.raises(AssertionError, match="ended twice"):
        simulate(UNTIL_IT_FAILS)
