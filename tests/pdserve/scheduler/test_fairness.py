"""One request group of many choices or prompts beside newcomers, on one worker and through a pair."""

import sys
from itertools import product

import pytest

from pdserve.state.layout import Component, StateLayout, StateSpec
from tests.support.cores import Cores
from tests.support.layouts import plain
from tests.support.needs import cases

STATES = StateSpec("a", 2, 2, 1), StateSpec("w", 2, 2, 1, window=12), StateSpec("m", 1, 1, 1, recurrent=True)
ROOMY = plain(page_size=8, pages=4000)
SMALL = plain(page_size=8, pages=120)
HYBRID = StateLayout(tuple(Component(state, (0, 1)) for state in STATES), "float16", 8, (4000, 400, 64), 1)
FEW_STEPS = 8

LARGE_GROUPS = {  # the pool, the lengths of the prompts, new tokens and choices
    "choices fill the batch": (ROOMY, [5], 300, 128),
    "prompts fill the batch": (ROOMY, [5] * 200, 300, 1),
    "prompts with choices fill the batch": (ROOMY, [5] * 20, 300, 8),
    "short prompts fill the queue": (ROOMY, [1] * 1000, 1, 1),
    "long prompts fill every chunk": (ROOMY, [1000] * 20, 2, 1),
    "one long prompt fills every chunk": (ROOMY, [5000], 2, 1),
    "choices fill the pool": (SMALL, [5], 400, 16),
    "prompts fill the pool": (SMALL, [100] * 40, 100, 1),
    "choices fill a hybrid's batch": (HYBRID, [21], 300, 128),
}

everywhere = pytest.mark.parametrize("pair", [False, True], ids=["one worker", "a pair"])


def cores(layout=ROOMY, *, pair, **limits):
    return Cores(layout, pair=pair, **{"chunk_size": 64, "max_running": 32, "headroom": 8} | limits)


def first_token_steps(workers, length=30, **settings):
    (newcomer,) = workers.submit([length], 3, **settings)
    return workers.steps_until(lambda: workers.tokens[newcomer], 100)


SLOW = ("short prompts fill the queue", True)


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])
@pytest.mark.parametrize(
    ("case", "pair"),
    [
        pytest.param(*each, marks=pytest.mark.matrix) if each == SLOW else each
        for each in product(LARGE_GROUPS, [False, True])
    ],
)
def test_a_newcomer_gets_its_first_token_within_a_few_steps(case, pair, overlap):
    layout, *group = LARGE_GROUPS[case]
    workers = cores(layout, pair=pair, overlap=overlap)
    large = workers.submit(*group)
    for priority in (0, 1, 0):
        workers.step(6)
        assert first_token_steps(workers, priority=priority) <= FEW_STEPS
    assert workers.decode.load().num_requests > 1, "the large group has ended too soon to show anything"
    assert not workers.failures
    workers.cancel(large)
    workers.steps_until(lambda: not any(allocator.num_held for allocator in workers.decode.ledger.values()))


@everywhere
def test_many_newcomers_pass_several_large_groups(pair):
    workers = cores(pair=pair)
    for _ in range(3):
        workers.submit([5], 300, 128)
        workers.submit([5] * 100, 300)
    workers.step(20)
    newcomers = [number for _ in range(10) for number in workers.submit([5], 50)]
    assert workers.steps_until(lambda: all(workers.tokens[number] for number in newcomers)) <= FEW_STEPS


@everywhere
@pytest.mark.parametrize(("lengths", "choices"), [([5], 128), ([5] * 100, 1)])
def test_a_group_that_is_alone_has_the_whole_batch_and_gets_it_back(pair, lengths, choices):
    workers = cores(pair=pair)
    workers.submit(lengths, 300, choices)
    scheduler = workers.decode.scheduler
    workers.step(10)
    assert (len(scheduler.running), scheduler.counts["preemptions"]) == (32, 0)
    first_token_steps(workers)
    workers.step(10)
    assert (len(scheduler.running), scheduler.counts["preemptions"]) == (32, 1)


@everywhere
def test_a_lower_priority_waits_and_separate_requests_are_not_preempted(pair):
    workers = cores(pair=pair)
    workers.submit([5], 40, 32)
    workers.step(5)
    assert first_token_steps(workers, priority=-1) > 30
    workers.step(10)
    for _ in range(32):
        workers.submit([5], 40)
    workers.step(5)
    assert first_token_steps(workers) > 30
    assert not workers.decode.scheduler.counts["preemptions"]


@everywhere
@pytest.mark.parametrize(("lengths", "choices"), [([5], 40), ([5] * 40, 1), ([300] * 3, 1)])
def test_a_large_group_ends_although_newcomers_never_stop(pair, lengths, choices):
    workers = cores(pair=pair)
    large = workers.submit(lengths, 4, choices)

    def has_ended():
        for _ in range(3):
            workers.submit([5], 20)
        return all(workers.tokens[number] == 4 * choices for number in large)

    workers.steps_until(has_ended, 500)


@everywhere
def test_a_step_samples_for_few_prompts_with_many_choices(pair):
    workers = cores(pair=pair)
    large = workers.submit([1] * 32, 1, 128)
    workers.steps_until(lambda: all(workers.tokens[number] == 128 for number in large))
    assert workers.max_samples_in_step == 128


@pytest.mark.parametrize("hangs_up", cases(False, rest=[True]))
def test_the_work_of_handing_over_a_group_is_linear_in_its_prompts(hangs_up):
    def calls(prompts):
        workers, counted = cores(pair=True, chunk_size=512), []
        sys.setprofile(lambda *_: counted.append(None))
        try:
            large = workers.submit([1] * prompts, 1)
            if hangs_up:
                workers.cancel(large)
            workers.steps_until(lambda: not workers.decode.load().num_requests)
        finally:
            sys.setprofile(None)
        return len(counted)

    assert calls(400) < 5 * calls(100)


@everywhere
def test_the_next_long_prompt_of_a_group_does_not_bar_newcomers_from_passing_the_one_before(pair):
    workers = cores(pair=pair)
    workers.submit([5000] * 3, 1)
    workers.step(2)
    assert max(first_token_steps(workers) for _ in range(40)) <= FEW_STEPS


@everywhere
@pytest.mark.parametrize("score_from", [None, 1, 4999])
@pytest.mark.parametrize("newcomer", [{"length": 100}, {"length": 30, "score_from": 1}], ids=["medium", "scored"])
def test_a_prompt_of_a_chunk_or_two_passes_a_long_one_even_with_logprobs(pair, score_from, newcomer):
    workers = cores(pair=pair)
    workers.submit([5000], 1, score_from=score_from)
    workers.step(2)
    assert first_token_steps(workers, **newcomer) <= FEW_STEPS


@everywhere
@pytest.mark.parametrize("lengths", [[17000] * 3, [5000, 28000]], ids=["over half", "cannot fit beside its own"])
def test_a_group_whose_next_prompt_waits_for_pages_keeps_no_newcomer_out(pair, lengths):
    workers = cores(plain(page_size=16, pages=2048), pair=pair, chunk_size=512)
    workers.submit(lengths, 3000)
    workers.step(50)
    assert max(first_token_steps(workers) for _ in range(20)) <= FEW_STEPS
