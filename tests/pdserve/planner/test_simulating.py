"""The simulated cluster, against times that can be worked out by hand."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from pdserve.loadgen.workload import BenchRequest, RandomTokens
from pdserve.planner.balancing import AutoBalancedCluster
from pdserve.planner.cluster import SimulatedCluster
from pdserve.planner.costs import AttentionSpan, CostModel, TimedSteps, fit
from pdserve.planner.profile import DrafterProfile, LinkProfile
from pdserve.planner.speculation import SpeculationModel
from pdserve.scheduler.speculation.settings import SpeculationSettings
from pdserve.state.layout import Component, StateLayout, StateSpec
from router.settings import AutoBalanceSettings
from tests.support.layouts import plain
from tests.support.profiles import requests, setting, size, split

STATES = StateSpec("a", 2, 2, 1), StateSpec("w", 2, 2, 1, window=24), StateSpec("m", 1, 1, 1, recurrent=True)
HYBRID = StateLayout(tuple(Component(state, (0, 1)) for state in STATES), "float16", 4, (900, 400, 16))
PIPELINE = StateLayout((Component(STATES[0], (0, 1)),), "float16", 4, (900, 0, 0), 2, (0, 1))


def run(items, workers, **keywords):
    return SimulatedCluster(setting(items, **keywords), workers).run(items)


@pytest.mark.parametrize("prefill", [0, 1])
def test_a_lone_request_takes_its_chunks_and_its_steps(prefill):
    (sample,) = run([BenchRequest((RandomTokens(0, 300),), 51)], split(prefill, 1)).run.requests
    assert sample.first_token == pytest.approx(0.265 + 0.053 + 0.01 * prefill, abs=0.001)  # messages and writes
    assert sample.per_token == pytest.approx(0.01)


def test_the_stages_of_a_pipeline_overlap_on_chunks_and_not_on_one_answer():
    (sample,) = run([BenchRequest((RandomTokens(0, 1024),), 11)], split(1, 1, size(layout=PIPELINE))).run.requests
    assert (sample.first_token, sample.per_token) == pytest.approx((5 * 0.265 / 2, 0.01), rel=0.02)


def test_a_prompt_stalls_a_colocated_answer_and_not_a_disaggregated_one():
    items = [BenchRequest((RandomTokens(0, 1),), 101), BenchRequest((RandomTokens(1, 1000),), 1, due=0.2)]
    together, apart = (run(items, split(prefill, 1)).run.requests[0].per_token for prefill in (0, 1))
    assert (together, apart) == pytest.approx((0.02, 0.01), rel=0.01)


def test_a_shared_prefix_goes_to_the_worker_that_has_it_and_is_not_computed_again():
    items = [BenchRequest((RandomTokens(at % 3, 1024), RandomTokens(10 + at, 16)), 2, due=2.0 * at) for at in range(9)]
    times = [sample.first_token for sample in run(items, split(4, 1)).run.requests]
    assert min(times[:3]) > 1 and max(times[3:]) < 0.04


def test_a_slow_link_delays_the_first_token_by_the_bytes_that_cross():
    nbytes = 1024 * plain(page_size=16, pages=1).bytes_per_token
    outcome = run([BenchRequest((RandomTokens(0, 1024),), 2)], split(1, 1), link=LinkProfile("tcp", nbytes / 5, 0))
    assert outcome.sent_bytes == nbytes
    assert outcome.run.requests[0].first_token == pytest.approx(5, abs=0.02)


@pytest.mark.parametrize(
    ("acceptance", "per_token"), [(1.0, (0.013 + 3 * 0.002) / 4), (0.5, (0.011 + 0.002) / 1.5), (0.2, 0.01)]
)
@pytest.mark.parametrize("layout", [None, PIPELINE])
def test_drafts_have_the_length_that_pays_and_their_drafter_costs_time_and_bytes(layout, acceptance, per_token):
    items = [BenchRequest((RandomTokens(0, 200),), 51)]
    without = run(items, split(1, 1, size(layout=layout)))
    own = replace(size(layout=layout), drafter=DrafterProfile(0.2, 0.5, 100, 0))
    setup = setting(items)._replace(speculation=SpeculationModel(acceptance, SpeculationSettings("STANDALONE", 3)))
    outcome = SimulatedCluster(setup, split(1, 1, own)).run(items)
    (sample,) = outcome.run.requests
    assert sample.per_token == pytest.approx(per_token)
    assert sample.first_token - without.run.requests[0].first_token == pytest.approx(0.5 * 0.209, rel=0.01)
    assert outcome.sent_bytes - without.sent_bytes == 200 * 100


def test_a_request_that_cannot_fit_fails_and_the_rest_go_on():
    items = requests([(10, 5), (600, 5), (9000, 5), (10, 5)], 1)
    samples = run(items, split(1, 1, size(layout=plain(page_size=16, pages=32)))).run.requests
    assert [sample.error is None for sample in samples] == [True, False, False, True]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 120), st.integers(1, 150)), min_size=2, max_size=12),
    st.sampled_from([plain(page_size=4, pages=90), HYBRID]),
    st.sampled_from([0, 1]),
)
def test_skipping_steps_changes_no_time(lengths, layout, prefill):
    def ends():
        own = size(layout=layout, per_key=1e-5 * (layout is not HYBRID), running=8)
        return [sample.end for sample in run(requests(lengths, 3), split(prefill, 1, own)).run.requests]

    skipping = ends()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pdserve.planner.simulated_worker.num_pure_decode_steps", lambda *_, **__: 0)
        assert skipping == pytest.approx(ends(), rel=0.01)


@pytest.mark.parametrize(("lengths", "short"), [((2000, 2), "prefill"), ((4, 600), "decode")])
def test_a_run_that_is_given_up_names_the_role_that_was_short(lengths, short):
    items = requests([lengths] * 100, 10)
    outcome = SimulatedCluster(setting(items, 5000, 20), split(1, 1)).run(items, 0.9)
    assert (outcome.run, outcome.bottleneck) == (None, short)


def test_auto_balance_gives_a_backlog_of_prompts_more_workers_and_loses_nothing():
    items = requests([(2000, 4)] * 80, 1.5)
    setup = setting(items, 4000, 12.5)
    cluster = AutoBalancedCluster(setup, split(1, 4), AutoBalanceSettings(seconds_per_token=0.0125))
    balanced = cluster.run(items).run.summary
    fixed = SimulatedCluster(setup, split(1, 4)).run(items).run.summary
    assert balanced["failed"] == 0
    assert balanced["mean_ttft_ms"] < fixed["mean_ttft_ms"] / 2


@pytest.mark.matrix
def test_auto_balance_beats_every_fixed_split_when_traffic_swings_and_loses_nothing():
    items = requests(([(8, 400)] * 296 + [(8, 6000)] * 4 + [(2000, 4)] * 300), 2.5)
    own, workers = setting(items, 4000, 12.5), 7
    fixed = max(
        SimulatedCluster(own, split(senders, workers - senders)).run(items).run.summary["goodput"]
        for senders in (2, 3, 4, 5)
    )
    cluster = AutoBalancedCluster(own, split(3, 4), AutoBalanceSettings(seconds_per_token=0.0125))
    figures = cluster.run(items).run.summary
    assert figures["failed"] == 0 and figures["goodput"] > 1.3 * fixed
    assert sum(node.core.scheduler.counts["moved_in"] for node in cluster.workers.values())
    assert not any(
        allocator.num_held
        for node in cluster.workers.values()
        for allocator in node.core.ledger.values()
        if not node.core.sender.requests
    )


def test_a_fit_finds_the_costs_behind_noisy_timings():
    true, span = (
        CostModel([1, 8, 512], [0.01, 0.012, 0.5], 2e-4, 1e-6, 4e-7, 0.004),
        AttentionSpan([Component(STATES[0], (0,))]),
    )
    probes = [([span.decoding([length] * batch)], 0) for batch in (1, 2, 4, 8, 16, 32, 64) for length in (16, 512)]
    probes += [(span.prefill(2**power, 512), 1) for power in range(12)]
    noise = random.Random(0)
    timings = [
        TimedSteps(steps, count, (sum(map(true.seconds, steps)) + count * true.per_request) * noise.uniform(0.98, 1.02))
        for steps, count in probes
    ]
    found, error = fit(timings)
    mixed = span.work([(700, 1000), *[(899, 900)] * 11], 12)
    assert error < 0.03
    for work in (mixed, span.decoding([3000] * 5)):
        assert found.seconds(work) == pytest.approx(true.seconds(work), rel=0.08)
