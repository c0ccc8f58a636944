import pytest

from pdserve.handover import receiver, sender
from pdserve.state.ledger import Ledger
from tests.support.simulation import Simulation


@pytest.fixture(autouse=True)
def little_headroom(monkeypatch):
    """So that short answers are preempted."""
    monkeypatch.setattr("pdserve.scheduler.scheduler.HEADROOM_TOKENS", 2)


def simulate(seed, faults):
    simulation = Simulation(seed, faults)
    simulation.run(24)
    simulation.check()
    return simulation


def test_a_crowd_in_small_pools_is_served_exactly_in_any_order():
    simulations = [simulate(seed, faults=False) for seed in range(15)]
    assert sum(node.core.scheduler.counts["preemptions"] for s in simulations for node in s.receivers) > 0


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 1500), marks=pytest.mark.matrix)], ids=str)
def test_under_faults_every_request_ends_once_with_right_text_and_nothing_leaks(seeds):
    for seed in seeds:
        print("seed", seed)
        simulate(seed, faults=True)


def test_without_the_quarantine_late_writes_give_wrong_text(monkeypatch):
    monkeypatch.setattr(Ledger, "quarantine", lambda *_: None)
    monkeypatch.setattr(Ledger, "lift_quarantine", lambda *_: None)
    with pytest.raises(AssertionError, match="wrong text"):
        for seed in range(100):
            simulate(seed, faults=True)


@pytest.mark.parametrize("side", [sender, receiver])
def test_every_phase_can_end_and_an_end_is_final(side):
    ending = {side.Phase.ENDED}
    for _ in side.Phase:
        ending |= {before for (before, _), after in side.TRANSITIONS.items() if after in ending}
    assert ending == set(side.Phase)
    assert side.Phase.ENDED not in {before for before, _ in side.TRANSITIONS}
