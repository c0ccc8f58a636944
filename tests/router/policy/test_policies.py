"""Policies, and what they know of prompts and caches."""

import json
import math
from collections import Counter
from collections.abc import Sized
from random import Random

import pytest

from router.http.body import parse_fields
from router.policy import prefix_index
from router.policy.policies import POLICIES, POOL_SLACK, CacheAwarePolicy
from router.policy.prompt_hash import hash_prompt
from router.workers.load import WorkerLoad


def prompt(text=None, **fields):
    return hash_prompt(parse_fields(memoryview(json.dumps({"text": text} | fields).encode())))


def words(seed, tokens):
    return Random(seed).randbytes(2 * tokens).hex()


def idle_workers(count, **keywords):
    return [WorkerLoad(**keywords) for _ in range(count)]


def send(policy, workers, text, local_prefill_below=math.inf):
    """The place of the chosen one among the workers."""
    asked = prompt(text) if isinstance(text, str) else text
    policy.assign(worker := policy.choose(workers, asked, local_prefill_below), asked)
    return workers.index(worker)


def holding(worker, text):
    policy = CacheAwarePolicy(0)
    policy.assign(worker, prompt(text))
    return policy


@pytest.mark.parametrize("system_tokens", [0, 10_000])
@pytest.mark.parametrize("marks_last_part", [False, True])
def test_conversations_that_differ_in_one_short_question_each_keep_their_worker(system_tokens, marks_last_part):
    def turn(conversation, number):
        parts = [{"type": "text", "text": f"{conversation} {step}"} for step in range(2 * number + 1)]
        if marks_last_part:
            parts[-1]["cache_control"] = {"type": "ephemeral"}
        return prompt(system=words(0, system_tokens), messages=[{"role": "user", "content": [part]} for part in parts])

    policy, workers = CacheAwarePolicy(0), idle_workers(2)
    for conversation, worker in enumerate(workers):
        policy.assign(worker, turn(conversation, 0))
    for number in range(1, 20):
        for conversation in (1, 0) if number % 2 else (0, 1):
            assert send(policy, workers, turn(conversation, number)) == conversation


def test_each_blind_policy_weighs_load_in_its_own_way():
    def shares(name):
        policy = POLICIES[name](0)
        workers = [
            WorkerLoad(requests=1, held_tokens=500),
            WorkerLoad(requests=9, held_tokens=90),
            WorkerLoad(other_held_tokens=900),
        ]
        return Counter(send(policy, workers, "hi") for _ in range(600))

    assert shares("round_robin") == {0: 200, 1: 200, 2: 200}
    assert min(shares("random")[place] for place in range(3)) > 150
    assert [place for place, _ in shares("power_of_two").most_common()] == [1, 0]


@pytest.mark.parametrize("name", POLICIES)
def test_a_lone_worker_gets_everything_even_with_no_prompt(name):
    assert send(POLICIES[name](0), idle_workers(1), prompt()) == 0
    assert send(POLICIES[name](0), idle_workers(2), prompt()) in (0, 1)


@pytest.mark.parametrize(
    "spell",
    [
        lambda parts: prompt("".join(parts)),
        lambda parts: prompt(prompt="".join(parts)),
        lambda parts: prompt(input_ids=[int(part[at : at + 4], 16) for part in parts for at in range(0, len(part), 4)]),
        lambda parts: prompt(messages=[{"role": "user", "content": part} for part in parts], tools=[{"name": "f"}]),
    ],
    ids=["text", "prompt", "ids", "chat"],
)
def test_a_next_turn_finds_its_worker_though_all_prompts_share_80_000_tokens(spell):
    policy, workers, shared = CacheAwarePolicy(0), idle_workers(3), words(0, 80_000)
    chats = [[shared, words(seed, 40_000)] for seed in (1, 2, 3)]
    for worker, chat in zip(workers, chats, strict=True):
        policy.assign(worker, spell(chat))
    assert [send(policy, workers, spell([*chats[at], "abcd"])) for at in (1, 2, 2, 0)] == [1, 2, 2, 0]
    assert spell(chats[0]).num_tokens == pytest.approx(120_000, rel=0.02)


def test_nothing_is_shared_across_salts_extra_keys_or_tools():
    chat, policy, worker = {"messages": [words(0, 1000)]}, CacheAwarePolicy(0), WorkerLoad()
    kinds = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}, {"tools": [1]}, {"tools": [2]}]
    assert all(policy.assign(worker, prompt(**chat, **kind)) >= 1000 for kind in kinds)
    assert all(policy.assign(worker, prompt(**chat, **kind)) == 0 for kind in [*kinds, {"cache_salt": None}])


def test_the_largest_body_has_few_blocks_and_its_whole_length():
    huge = prompt("x" * (32 << 20))
    assert (len(huge.block_hashes) < 100, huge.num_tokens >> 20) == (True, 8)


@pytest.mark.parametrize(
    ("load", "local_prefill_below", "stays"),
    [
        ({"queued_tokens": 5000}, math.inf, True),
        ({"queued_tokens": 50_000}, math.inf, False),
        ({"other_queued_tokens": 50_000}, math.inf, False),
        ({"queued_tokens": 5000, "prefill_rate": 100}, math.inf, False),
        ({}, 0, True),
        ({"requests": 3, "held_tokens": 3000}, 0, False),  # there a hit saves only a transfer
        ({"requests": 3, "held_tokens": 3000}, 500, True),  # unless it allows a local prefill
        ({"requests": 3, "held_tokens": 3000}, 50, False),
        ({"requests": 9, "max_running": 10}, 500, True),
        ({"other_requests": 10, "max_running": 10}, 500, False),
    ],
)
def test_a_hit_is_weighed_against_the_queue_in_time(load, local_prefill_below, stays):
    workers, text = [WorkerLoad(**{"prefill_rate": 1000} | load), WorkerLoad(prefill_rate=1000)], words(0, 1000)
    assert send(holding(workers[0], text), workers, text + words(1, 100), local_prefill_below) == (0 if stays else 1)


def test_only_the_load_of_other_balancers_is_taken_from_a_report():
    worker = WorkerLoad()
    worker.update_other_load(requests=4, held_tokens=1000, waiting_tokens=3000, own_requests=4)
    assert (worker.other_requests, worker.other_held_tokens, worker.other_queued_tokens) == (0, 0, 0)
    worker.update_other_load(requests=4, held_tokens=1000, waiting_tokens=3000, own_requests=1)
    assert (worker.other_requests, worker.other_held_tokens, worker.other_queued_tokens) == (3, 3000, 2250)


def test_a_shared_system_prompt_spreads_even_when_nothing_queues_and_reaches_a_new_worker():
    def ask():
        return send(policy, workers, system + words(rng.random(), rng.randrange(10, 40)))

    policy, workers, system, rng = CacheAwarePolicy(0), idle_workers(4), words(0, 2000), Random(0)
    assert max(Counter(ask() for _ in range(200)).values()) < 70
    workers.append(WorkerLoad())
    assert 4 in [ask() for _ in range(5)]


def test_a_chat_of_many_short_turns_stays_and_so_does_a_repeat_while_its_worker_is_idle():
    policy, workers, text = CacheAwarePolicy(0), idle_workers(4), words(0, 3000)
    assert {send(policy, workers, text[:end]) for end in range(4000, 12_000, 20)} == {0}
    assert {send(policy, workers, text) for _ in range(100)} == {0}


def test_a_burst_of_one_prompt_spreads():
    policy, workers = CacheAwarePolicy(0), idle_workers(2)
    for _ in range(60):
        workers[send(policy, workers, words(0, 2000))].add_load(1, 2000)
    assert [worker.requests for worker in workers] == [30, 30]


def test_a_slow_worker_gets_little_but_is_measured_again():
    policy, workers = CacheAwarePolicy(0), [WorkerLoad(prefill_rate=rate) for rate in (1000, 800, 50)]
    shares = Counter(send(policy, workers, words(seed, 100)) for seed in range(300))
    assert abs(shares[0] - shares[1]) <= 1
    assert 0 < shares[2] < 10


def test_the_index_evicts_as_the_pool_does_and_forgets_on_demand():
    policy, worker = CacheAwarePolicy(0), WorkerLoad(pool_tokens=2500 / POOL_SLACK)
    first, second, third = (prompt(words(seed, 1000)) for seed in range(3))
    for asked in (first, second, first, third):
        policy.assign(worker, asked)
    held = [policy.index.cached_tokens(worker, asked) for asked in (first, second, third)]
    assert held == [first.num_tokens, pytest.approx(500, abs=128), third.num_tokens]
    assert policy.index.holders(first, 1) == [worker]
    policy.forget(worker)
    assert (policy.index.cached_tokens(worker, first), policy.index.holders(first, 1)) == (0, [])


def test_the_index_is_bounded_as_workers_join_and_keeps_what_is_used(monkeypatch):
    monkeypatch.setattr(prefix_index, "MAX_BRANCH_POINTS", 5)
    policy, workers = CacheAwarePolicy(0, max_blocks=200), []
    for seed in range(300):
        workers += idle_workers(seed % 75 == 0)
        for tail in (200, 100):
            send(policy, workers, words(seed, 200) + words(tail, tail))
        assert send(policy, workers, words(-0.5, 500)) == 0
        assert len(policy.index) <= 200
    assert all(len(part) <= 200 for part in vars(policy.index).values() if isinstance(part, Sized))


def test_among_a_thousand_workers_the_holder_is_found_and_cold_prompts_spread():
    policy, workers = CacheAwarePolicy(0), idle_workers(1000)
    texts = [words(0.5, 100) + words(seed, 500) for seed in range(400)]
    homes = [send(policy, workers, text) for text in texts]
    assert len(set(homes)) > 380
    assert [send(policy, workers, text + "more") for text in texts] == homes
    assert send(policy, workers[: homes[50]] + workers[homes[50] + 1 :], texts[50]) < 999  # its holder is down
