from hypothesis import given
from hypothesis import strategies as st

from pdserve.ipc.request import EngineRequest
from pdserve.sampling.params import SampledToken, SamplingParams
from pdserve.scheduler import Scheduler, Sequence
from pdserve.scheduler.fast_forward import fast_forward, num_pure_decode_steps
from pdserve.state.layout import CacheGroup
from tests.support.layouts import plain


def scheduler_with(*requests, pages=100, chunk=32, max_running=8, **fields):
    scheduler = Scheduler(plain(page_size=8, pages=pages), chunk, max_running)
    for request in requests:
        add(scheduler, *request, **fields)
    return scheduler


def add(scheduler, prompt, new_tokens, **fields):
    sequence = Sequence.from_request(EngineRequest(prompt[0], prompt, SamplingParams(new_tokens), 0, **fields), 0.0)
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    if (planned := scheduler.schedule(0.0)) is None:
        return None
    scheduler.complete_step(planned)
    for entry in planned.scheduled:
        if entry.choices:
            scheduler.append_tokens(entry.sequence, [SampledToken(7)])
    return [(entry.sequence.request.id, entry.start, entry.stop) for entry in planned.scheduled]


def run(scheduler):
    return list(iter(lambda: step(scheduler), None))


def test_a_higher_priority_is_admitted_first_and_equals_keep_their_order():
    scheduler = scheduler_with(max_running=1)
    for number, priority in enumerate([0, -1, 5, 0, 5]):
        add(scheduler, [number] * 4, 1, priority=priority)
    assert [entry[0] for (entry,) in run(scheduler)] == [2, 4, 0, 3, 1]


def test_the_lowest_priority_is_preempted_even_if_it_is_the_oldest():
    scheduler = Scheduler(plain(page_size=8, pages=4), 32, 8, headroom=0)
    low = add(scheduler, [1] * 8, 20)
    step(scheduler)
    high = add(scheduler, [2] * 8, 20, priority=1)
    run(scheduler)
    assert (low.num_preemptions > 0, high.num_preemptions, low.num_output_tokens, high.num_output_tokens) == (
        True,
        0,
        20,
        20,
    )


def test_a_long_prompt_goes_in_chunks_while_others_keep_decoding():
    assert run(scheduler_with(([1] * 10, 3), ([2] * 70, 1))) == [
        [(1, 0, 10), (2, 0, 22)],
        [(1, 10, 11), (2, 22, 54)],
        [(1, 11, 12), (2, 54, 70)],
    ]


def test_a_repeated_prompt_computes_only_its_last_page():
    scheduler = scheduler_with(([1] * 24, 1))
    run(scheduler)
    add(scheduler, [1] * 24, 1)
    assert run(scheduler) == [[(1, 16, 24)]]
    assert (scheduler.counts["prefill_tokens"], scheduler.counts["cached_tokens"]) == (32, 16)


def test_the_youngest_is_preempted_and_its_redone_work_is_counted_apart():
    scheduler = scheduler_with(([1] * 8, 150), ([2] * 8, 150), pages=22)
    steps = run(scheduler)
    assert all(entries[0][0] == 1 for entries in steps[:150])
    assert scheduler.counts["preemptions"] == 1
    assert scheduler.counts["prefill_tokens"] == 16
    assert scheduler.counts["recomputed_tokens"] > 0
    assert (scheduler.counts["generated_tokens"], scheduler.ledger[CacheGroup.FULL].num_held) == (300, 0)


def test_pages_of_a_sequence_ended_in_mid_step_are_kept_until_the_step_is_over():
    scheduler = scheduler_with()
    sequence = add(scheduler, [1] * 20, 5)
    planned = scheduler.schedule(0.0)
    scheduler.finish(sequence)
    assert scheduler.ledger[CacheGroup.FULL].num_held == 3
    scheduler.complete_step(planned)
    assert (scheduler.ledger[CacheGroup.FULL].num_held, scheduler.running) == (0, [])


def test_a_fake_transfer_neither_reads_nor_feeds_the_cache():
    scheduler = scheduler_with(([1] * 24, 1))
    run(scheduler)
    add(scheduler, [1] * 40, 2, fake_transfer=True)
    planned = scheduler.schedule(0.0)
    assert len(planned.pages_to_zero) == 5
    assert not any(page in scheduler.ledger[CacheGroup.FULL].prefix_index for _, page in planned.pages_to_zero)
    scheduler.complete_step(planned)
    scheduler.finish(planned.scheduled[0].sequence)
    assert (scheduler.ledger[CacheGroup.FULL].num_cached, scheduler.counts["prefill_tokens"]) == (3, 24)


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 130)), min_size=1, max_size=8), st.integers(24, 60))
def test_fast_forwarding_ends_where_stepping_does(shapes, pages):
    requests = [([index] * length, new_tokens) for index, (length, new_tokens) in enumerate(shapes)]
    slow, fast = scheduler_with(*requests, pages=pages), scheduler_with(*requests, pages=pages)
    steps = 0
    while step(fast):
        if skipped := num_pure_decode_steps(fast):
            fast_forward(fast, skipped, 7)
        steps += 1 + skipped
    assert steps == len(run(slow))
    assert fast.counts == slow.counts
    assert fast.ledger[CacheGroup.FULL].num_held == 0


def test_fast_forwarding_stops_before_the_last_token():
    scheduler = scheduler_with(([1] * 5, 100))
    step(scheduler)
    assert num_pure_decode_steps(scheduler) == 98


def test_a_sequence_that_ends_before_it_can_give_way_is_forgotten():
    scheduler = scheduler_with(max_running=2)
    group = [add(scheduler, [number] * 4, 100, first_in_group=0) for number in range(2)]
    step(scheduler)
    in_flight = scheduler.schedule(0.0)
    newcomer = add(scheduler, [9] * 4, 1)
    assert not scheduler.preempt_for([newcomer])
    assert scheduler._to_preempt

    for sequence in (*group, newcomer):
        scheduler.finish(sequence)
    scheduler.complete_step(in_flight)
    assert not scheduler._to_preempt
