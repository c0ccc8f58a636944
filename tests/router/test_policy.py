from collections import Counter
from random import Random

from router import policy
from router.policy import STATELESS, CacheAware, Candidate


def workers(*loads):
    return [Candidate(load, -index, "abcd"[index]) for index, load in enumerate(loads)]


def shares(name, *loads):
    chance = Random(0)
    return Counter(STATELESS[name](workers(*loads), b"", chance).id for _ in range(600))


def test_each_policy_weighs_load_in_its_own_way():
    assert set(shares("least_loaded", 1, 0, 5)) == {"b"}
    assert set(shares("round_robin", 1, 0, 5)) == {"c"}  # whose turn is longest ago
    assert min(shares("random", 1, 0, 5)[name] for name in "abc") > 150
    assert [name for name, _ in shares("power_of_two", 1, 0, 5).most_common()] == ["b", "a"]
    assert all(shares(name, 7) == {"a": 600} for name in STATELESS)


def test_affinity_follows_the_longest_match_and_gives_way_to_load():
    choose, system, chance = CacheAware(), b"s" * 512, Random(0)
    assert choose(workers(0, 1), system + b"1" * 512, chance).id == "a"
    assert choose(workers(8, 0), system + b"2" * 512, chance).id == "a"
    assert choose(workers(9, 0), system + b"3" * 512, chance).id == "b"
    assert choose(workers(3, 0), system + b"1" * 900, chance).id == "a"
    assert choose(workers(140, 100), system + b"1" * 900, chance).id == "a"
    assert choose(workers(3, 0), system + b"4" * 5000, chance).id == "b"  # too little of it matches
    assert choose(workers(3), system + b"4" * 5000, chance).id == "a"  # its worker is gone
    assert choose(workers(3, 0), b"", chance).id == "b"


def test_affinity_keeps_what_is_used_within_a_bound(monkeypatch):
    monkeypatch.setattr(policy, "MOST_BLOCKS", 20)
    choose, chance = CacheAware(), Random(0)
    choose(workers(0, 1), b"x" * 512, chance)
    for _ in range(50):
        choose(workers(1, 0), chance.randbytes(1024), chance)
        assert choose(workers(1, 0), b"x" * 512, chance).id == "a"
    assert len(choose.holders) == 20
