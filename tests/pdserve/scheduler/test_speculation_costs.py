"""The lengths of drafts, on a real core whose steps take the time of a simulated machine."""

import dataclasses
import random
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from pdserve.engine.core import EngineCore
from pdserve.ipc.request import EngineRequest
from pdserve.sampling.params import SampledToken, SamplingParams
from pdserve.scheduler.speculation.settings import SpeculationSettings
from pdserve.state.layout import Component, DraftLayout, StateSpec
from tests.support.layouts import plain

PROMPT_TOKENS = 200
WRONG = 0  # is in no text


@dataclass
class Machine:
    """A plain decode step takes a second, give or take the noise."""

    row_cost: float
    pass_cost: float = 0.0
    noise: float = 0.03
    num_cold_steps: int = 0  # the drafter's first steps, which take many times as long


class Replica:
    def __init__(self, algorithm, machine, acceptance=0.0):
        layout = plain(page_size=16, pages=2000)
        if algorithm == "STANDALONE":
            drafter = Component(StateSpec("attention", 1, 2, 1, draft=True), (0,))
            layout = replace(layout, components=(*layout.components, drafter), drafter=DraftLayout("", (2000, 0)))
        limits = {"vocab_size": 1000, "chunk_size": 4096, "max_running": 8, "timeout": 1e9}
        self.core = EngineCore(layout, speculation=SpeculationSettings(algorithm, 7), **limits)
        self.costs = self.core.scheduler.proposer.costs
        self.machine, self._acceptance = machine, acceptance
        self._rng = random.Random(0)
        self._now = 0.0

    def speedup(self, *texts):
        """Generates the rest of each text after its prompt, and returns how many times faster than without drafts."""
        for index, text in enumerate(texts):
            params = SamplingParams(len(text) - PROMPT_TOKENS)
            salt = self._rng.randbytes(8)
            self.core.handle_command(EngineRequest(index, text[:PROMPT_TOKENS], params, 0, cache_salt=salt), self._now)
        started_at = self._now
        while (step := self.core.schedule(self._now)) is not None:
            samples = [
                SampledToken(token)
                for entry in step.scheduled
                for token in texts[entry.sequence.request.id][entry.stop + 1 - entry.num_samples : entry.stop + 1]
            ]
            drafts = [self._draw(texts[entry.sequence.request.id], entry) for entry in step.drafting]
            self._now += self._seconds(step) * self._rng.gauss(1, self.machine.noise)
            self.core.update_from_output(step, samples, self._now, drafts=drafts)
        return (len(texts[0]) - PROMPT_TOKENS) / (self._now - started_at)

    def _draw(self, text, entry):
        right = text[entry.stop : entry.stop + entry.num_drafts]
        return [token if self._rng.random() < self._acceptance else WRONG for token in right]

    def _seconds(self, step):
        machine = self.machine
        if step.scheduled:
            return 1 + machine.row_cost * step.num_drafts / len(step.scheduled)
        seconds = machine.pass_cost * max(1, *(entry.num_drafts for entry in step.drafting))
        machine.num_cold_steps -= 1
        return 20 * seconds if machine.num_cold_steps >= 0 else seconds


def random_text(num_new_tokens, vocab_size=999, seed=0):
    return random.Random(seed).choices(range(1, vocab_size + 1), k=PROMPT_TOKENS + num_new_tokens)


def quoting_text(num_new_tokens, seed=0):
    """Passages of its prompt, of 20 tokens each."""
    rng, prompt = random.Random(seed), random_text(0, seed=seed)
    starts = rng.choices(range(PROMPT_TOKENS - 20), k=num_new_tokens // 20)
    return prompt + [token for start in starts for token in prompt[start : start + 20]]


@pytest.mark.parametrize("row_cost", [0.02, 0.3, 0.6])
def test_the_cost_of_a_row_is_learned_for_each_size_of_batch(row_cost):
    replica = Replica("NGRAM", Machine(row_cost))
    replica.speedup(quoting_text(600))
    replica.machine.row_cost = 0.5
    replica.speedup(*(quoting_text(400, seed) for seed in range(7)))
    assert replica.costs.row_cost(1) == pytest.approx(row_cost, rel=0.15, abs=0.01)
    assert replica.costs.row_cost(7) == pytest.approx(0.5, rel=0.25)


def test_ngram_gains_where_a_text_repeats():
    assert Replica("NGRAM", Machine(0.05)).speedup(quoting_text(600)) > 2.5


@pytest.mark.parametrize("row_cost", [0.05, 0.5, 1.0])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_ngram_costs_next_to_nothing_where_matches_predict_nothing(row_cost, batch_size):
    texts = [random_text(1000, vocab_size=12, seed=seed) for seed in range(batch_size)]
    assert Replica("NGRAM", Machine(row_cost)).speedup(*texts) > 0.97


def test_a_cheap_and_good_drafter_gains_nearly_all_that_the_best_fixed_length_would():
    replica = Replica("STANDALONE", Machine(0.05, 0.15), acceptance=0.8)
    best = max(sum(0.8**depth for depth in range(count + 1)) / (1 + 0.2 * count) for count in range(8))
    assert replica.speedup(random_text(1500)) > 0.9 * best
    assert replica.costs.pass_cost(1) == pytest.approx(0.15, rel=0.15)


@pytest.mark.parametrize(
    ("machine", "acceptance"),
    [(Machine(0.05, 0.15), 0.02), (Machine(0.05, 1.0), 0.7), (Machine(1.0, 0.1), 0.7)],
    ids=["wrong drafts", "costly passes", "costly rows"],
)
def test_a_drafter_stops_where_it_does_not_pay(machine, acceptance):
    assert Replica("STANDALONE", machine, acceptance).speedup(random_text(3000)) > 0.97


def test_a_drafter_whose_first_steps_were_slow_is_tried_again():
    replica = Replica("STANDALONE", Machine(0.05, 0.15, num_cold_steps=3), acceptance=0.8)
    replica.speedup(random_text(1500))
    assert replica.speedup(random_text(500)) > 1.5


def test_a_drafter_is_tried_again_after_a_time_in_which_rows_were_costly():
    replica = Replica("STANDALONE", Machine(1.0, 0.15), acceptance=0.8)
    replica.speedup(random_text(300))
    replica.machine.row_cost = 0.05
    replica.speedup(random_text(1500))
    assert replica.speedup(random_text(500)) > 1.5


def test_a_drafter_that_stops_by_itself_may_draft_further():
    def longest_draft(stops_early):
        replica = Replica("STANDALONE", Machine(0.1, 0.25), acceptance=0.8)
        proposer = replica.core.scheduler.proposer
        proposer.settings = dataclasses.replace(proposer.settings, stops_early=stops_early)
        replica.speedup(random_text(100))
        replica.core.handle_command(EngineRequest(0, random_text(0), SamplingParams(100), 0), 0.0)
        replica.core.update_from_output(replica.core.schedule(0.0), [SampledToken(1)], 0.0)
        return max(entry.num_drafts for entry in replica.core.schedule(0.0).drafting)

    assert longest_draft(True) > longest_draft(False)


@pytest.mark.parametrize(
    ("machine", "acceptance", "is_wanted"),
    [(Machine(0.05, 0.15), 0.8, True), (Machine(0.05, 0.15), 0.0, False), (Machine(0.05, 1.0), 0.8, False)],
    ids=["drafts that pay", "wrong drafts", "costly passes"],
)
def test_a_sender_is_asked_for_draft_state_only_while_drafts_pay(machine, acceptance, is_wanted):
    replica = Replica("STANDALONE", machine, acceptance)
    replica.speedup(random_text(100))
    assert [replica.core.scheduler.proposer.wants_draft_state(size) for size in (1, 16)] == [is_wanted] * 2
