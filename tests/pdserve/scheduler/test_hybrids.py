"""Windows, recurrent state and pipelines, as the scheduler sees them."""

import pytest

from pdserve.ipc.request import EngineRequest
from pdserve.sampling.params import SampledToken, SamplingParams
from pdserve.scheduler import Scheduler, Sequence
from pdserve.state.layout import CacheGroup, Component, StateLayout, StateSpec

FULL, WINDOW, RECURRENT = (
    StateSpec("a", 1, 2, 1),
    StateSpec("w", 1, 2, 1, window=12),
    StateSpec("m", 1, 1, 1, recurrent=True),
)
TEXT = list(range(1000))


def scheduler_of(*states, pages=(200, 200, 8), stages=(0,)):
    return Scheduler(
        StateLayout(tuple(Component(state, (0,)) for state in states), "float16", 8, pages, 1, stages), 32, 8
    )


def add(scheduler, prompt, new_tokens=1, choices=1):
    request = EngineRequest(len(prompt), prompt, SamplingParams(new_tokens, num_choices=choices), 0)
    scheduler.add(sequence := Sequence.from_request(request, 0.0))
    return sequence


def finish(scheduler, step):
    scheduler.complete_step(step)
    for entry in step.scheduled:
        if entry.choices:
            scheduler.append_tokens(entry.sequence, [SampledToken(7)] * len(entry.choices))
    return [(entry.start, entry.stop) for entry in step.scheduled]


def run(scheduler, *request):
    if request:
        add(scheduler, *request)
    return [span for step in iter(lambda: scheduler.schedule(0.0), None) for span in finish(scheduler, step)]


def test_a_sequence_far_longer_than_the_window_pool_runs_without_preemption():
    scheduler = scheduler_of(WINDOW, pages=(0, 7, 0))
    assert run(scheduler, TEXT, 300)[-1] == (1298, 1299)
    assert scheduler.counts["preemptions"] == scheduler.ledger[CacheGroup.WINDOW].num_held == 0


def test_only_the_window_is_reserved_and_asked_for():
    scheduler = scheduler_of(FULL, WINDOW, RECURRENT)
    wanted = scheduler.reserve(Sequence.from_request(EngineRequest(0, TEXT[:101], SamplingParams(1), 0), 0.0))
    assert [(extent.start, extent.stop, len(extent.pages)) for extent in wanted] == [
        (0, 101, 13),
        (89, 101, 2),
        (0, 1, 1),
    ]


def test_a_prefix_is_reused_only_where_its_window_is_still_cached():
    scheduler = scheduler_of(FULL, WINDOW, pages=(200, 7, 0))
    run(scheduler, TEXT[:200])
    assert run(scheduler, [*TEXT[:190], 0])[0][0] == 184
    assert run(scheduler, [*TEXT[:100], 0])[0][0] == 0


def test_a_long_prompt_does_not_push_the_ends_of_other_prompts_and_answers_out_of_the_window_pool():
    scheduler = scheduler_of(FULL, WINDOW, pages=(200, 24, 0))
    run(scheduler, TEXT[:80], 100)
    run(scheduler, TEXT[::-1])
    assert run(scheduler, TEXT[:80] + [7] * 100 + [1])[0][0] == 176
    assert run(scheduler, TEXT[:80])[0][0] == 72


def test_where_two_long_prompts_part_a_window_is_kept_for_the_third():
    scheduler = scheduler_of(FULL, WINDOW, pages=(400, 24, 0))
    starts = [run(scheduler, TEXT[:50] + [ending] * 400)[0][0] for ending in range(4)]
    assert starts == [0, 0, 48, 48]


def test_recurrent_state_goes_on_from_the_snapshots_of_prompt_and_answer():
    scheduler = scheduler_of(FULL, RECURRENT)
    run(scheduler, TEXT[:80], 30)
    assert scheduler.ledger[CacheGroup.RECURRENT].num_cached == 2
    assert run(scheduler, TEXT[:80]) == [(72, 80)]
    assert run(scheduler, TEXT[:80] + [7] * 30 + [1]) == [(104, 111)]


@pytest.mark.parametrize("length", range(80, 88))
def test_a_next_turn_that_lacks_the_prompts_last_tokens_goes_on_from_the_page_before_them(length):
    scheduler = scheduler_of(FULL, RECURRENT)
    request = EngineRequest(0, TEXT[:length], SamplingParams(20), 0, num_transient_tokens=4)
    scheduler.add(Sequence.from_request(request, 0.0))
    run(scheduler)
    assert run(scheduler, TEXT[: length - 4] + [1] * 30)[0][0] == (length - 4) // 8 * 8
    assert run(scheduler, TEXT[:length] + [2] * 30)[0][0] == (length - 1) // 8 * 8


def test_where_two_prompts_part_a_snapshot_is_left_for_the_third():
    scheduler = scheduler_of(FULL, RECURRENT)
    starts = [run(scheduler, TEXT[:50] + [ending] * 70)[0][0] for ending in range(3)]
    assert starts == [0, 0, 48]


def test_a_preempted_sequence_goes_on_from_its_last_snapshot():
    scheduler = scheduler_of(FULL, RECURRENT, pages=(28, 0, 8))
    add(scheduler, [1] * 8, 110), add(scheduler, [2] * 9, 150)
    run(scheduler)
    assert scheduler.counts["preemptions"] == 1
    assert 0 < scheduler.counts["recomputed_tokens"] < 113


@pytest.mark.parametrize("states", [[FULL], [FULL, WINDOW], [FULL, RECURRENT]])
@pytest.mark.parametrize("length", [5, 40, 43])
def test_choices_copy_what_they_cannot_share_and_compute_nothing_twice(states, length):
    scheduler = scheduler_of(*states)
    scheduler.reserve(
        sequence := Sequence.from_request(EngineRequest(0, TEXT[:length], SamplingParams(3, num_choices=3), 0), 0.0)
    )
    scheduler.start_received(sequence)
    scheduler.append_tokens(sequence, [SampledToken(7)] * 3)
    assert run(scheduler) == [(length, length + 1)] * 3 + [(length + 1, length + 2)] * 3


def test_with_one_recurrent_state_page_every_choice_still_runs():
    scheduler = scheduler_of(FULL, RECURRENT, pages=(200, 0, 1))
    run(scheduler, TEXT[:20], 5, 3)
    assert scheduler.counts["generated_tokens"] == 15


def test_pipeline_stages_overlap_on_chunks_of_one_prompt_and_on_halves_of_a_batch():
    scheduler = scheduler_of(FULL, stages=(0, 1))
    add(scheduler, TEXT[:60])
    steps = [scheduler.schedule(0.0) for _ in range(2)]
    assert [finish(scheduler, step) for step in steps] == [[(0, 32)], [(32, 60)]]
    for length in range(1, 7):
        add(scheduler, [9] * length, 5)
    finish(scheduler, scheduler.schedule(0.0))
    assert [len(scheduler.schedule(0.0).scheduled) for _ in range(2)] == [3, 3]
