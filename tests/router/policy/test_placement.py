"""Models, versions and roles: who gets a request, and what is said when nobody can."""

import asyncio
import json
import logging
from collections import Counter

import pytest

from router.errors import RouteError
from router.http.body import parse_fields
from router.policy import placement
from router.policy.placement import Placer, RoutingInput
from router.settings import RouterSettings
from router.workers import models
from router.workers.models import ModelIndex
from router.workers.worker import Worker


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(placement, "GRACE_SECONDS", 0)
    monkeypatch.setattr(models, "SETTLE_SECONDS", 0)


def request(**fields):
    return RoutingInput(parse_fields(memoryview(json.dumps({"text": "hi"} | fields).encode())))


class Cluster:
    """Workers are named by a letter for their role, and a digit for their weights."""

    def __init__(self, names="", **settings):
        self.workers, own = {}, RouterSettings(1, 1, random_seed=0, **settings)
        self.models = ModelIndex(self.workers, own.strict_roles)
        self.placer = Placer(self.models, own)
        self.add(names)

    def add(self, names, model="m", status="ok"):
        for name in names.split():
            role, fingerprint = {"p": "prefill", "d": "decode"}[name[0]], {"weights": name[1]} if name[1:] else {}
            known = {"status": status, "reported_model": model, "fingerprint": fingerprint, "max_running": 8}
            self.workers[name] = Worker(role, name, None, self.models.invalidate, **known)
        self.models.invalidate()
        self.models.tick()

    def set(self, names, status):
        for name in names.split():
            self.workers[name].set_status(status)
        self.models.tick()

    def place(self, asked=None):
        if (placed := self.placer.place(asked or request())) is None:
            return None
        placed.close()
        return " ".join(worker.url for worker in (placed.prefill, placed.decode) if worker)

    def places(self, asked=None):
        return {self.place(asked) for _ in range(40)}

    def refusal(self, asked=None):
        with pytest.raises(RouteError) as caught:
            asyncio.run(asyncio.wait_for(self.placer.wait_to_place(asked or request()), 10))
        return f"{caught.value.status} {caught.value}"

    def waits(self, asked=None):
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(self.placer.wait_to_place(asked or request()), 0.08))


def test_one_model_takes_any_name_and_several_need_theirs():
    cluster = Cluster("p1 d1")
    assert cluster.place(request(model="other")) == cluster.place(request(model=None)) == "p1 d1"
    cluster.add("p1b d1b", model="b")
    assert (cluster.places(request(model="m")), cluster.places(request(model="b"))) == ({"p1 d1"}, {"p1b d1b"})
    assert cluster.refusal(request(model="x\n")) == "404 the model 'x\\n' is not served. These are: 'b', 'm'"
    assert cluster.refusal().startswith("400 say which `model` is meant. These are served: 'b', 'm'.")
    cluster.add("d1c", model=None, status="starting")
    cluster.waits(request(model="x"))


@pytest.mark.parametrize("name", [1, ["m"], "m" * 5000], ids=["number", "list", "long"])
def test_a_name_that_is_none_is_refused(name):
    with pytest.raises(RouteError, match="`model` must be a string"):
        request(model=name)


def test_a_model_that_is_down_or_gone_is_never_served_by_another():
    cluster = Cluster("p1 d1")
    cluster.add("d1b", model="b")
    cluster.set("d1b", "lost")
    assert "no decode worker of 'b' is available (d1b: lost)" in cluster.refusal(request(model="b"))
    del cluster.workers["d1b"]
    cluster.models.invalidate()
    assert cluster.refusal(request(model="b")).startswith("503")


def test_a_restarted_balancer_gives_no_name_to_the_first_model_that_registers(monkeypatch):
    monkeypatch.setattr(models, "SETTLE_SECONDS", 60)
    cluster = Cluster("p1 d1")
    cluster.workers["p1"].registrations = 1
    assert cluster.place(request(model="m")) == "p1 d1"
    cluster.waits(request(model="b"))


def test_versions_never_mix_and_share_traffic_by_capacity():
    cluster = Cluster("p1 d1 p2 p2b p2c d2 d2b d2c", policies={"prefill": "random", "decode": "random"})
    versions = Counter(tuple(name[1] for name in cluster.place().split()) for _ in range(1000))
    assert versions == {("1", "1"): pytest.approx(250, abs=50), ("2", "2"): pytest.approx(750, abs=50)}
    assert cluster.models.max_running() == 32


def test_a_worker_that_says_less_pairs_with_any():
    assert Cluster("p d1 d2").places() == {"p d1", "p d2"}


def test_a_pinned_request_stays_on_its_version_or_is_told_what_differs():
    cluster, asked = Cluster("p1 d1"), request()
    cluster.place(asked)
    cluster.add("p2 d2")
    asked.pinned, asked.failed_workers = True, [cluster.workers["d1"]]
    assert cluster.places(asked) == {"p1 d1"}
    cluster.set("d1", "lost")
    assert cluster.places(asked) == {"p1"}
    cluster.set("p1", "lost")
    assert cluster.refusal(asked) == "409 no decode worker of 'm' is compatible: d2 differs in weights (2, not 1)"
    asked.pinned = False
    assert cluster.place(asked) == "p2 d2"


@pytest.mark.parametrize("first", ["old", "new"])
@pytest.mark.parametrize("role", ["p", "d"])
def test_an_answer_never_continues_on_a_worker_that_reports_other_keys(first, role):
    cluster, asked = Cluster("d1"), request()
    fingerprints = {"old": {"weights": "1"}, "new": {"weights": "1", "stream format": "whole"}}
    cluster.workers["d1"].fingerprint = fingerprints.pop(first)
    cluster.place(asked)
    cluster.add(other := f"{role}1b")
    (cluster.workers[other].fingerprint,) = fingerprints.values()
    asked.pinned = True
    assert cluster.placer.place_migration(asked, cluster.workers["d1"]) is None
    cluster.set("d1", "lost")
    assert cluster.place(asked) is None
    assert role == "p" or cluster.refusal(asked).endswith("only one of that and d1b reports its stream format")
    asked.pinned = False
    assert cluster.place(asked) == other


def sized(capacities, **settings):
    cluster = Cluster(" ".join(capacities), **settings)
    for name, tokens in capacities.items():
        cluster.workers[name].max_request_tokens = tokens
    cluster.models.invalidate()
    return cluster


UNEQUAL = {"p1s": 1000, "p1l": 4000, "d1s": 2000, "d1m": 7500, "d1l": 8000}


@pytest.mark.parametrize(
    ("fields", "prefills", "decodes"),
    [
        ({"text": "x" * 400}, "sl", "sml"),
        ({"text": "x" * 6000}, "l", "sml"),
        ({"text": None, "input_ids": [7] * 2100}, "l", "ml"),
        ({"max_tokens": 2500}, "sl", "ml"),
        ({"max_tokens": 1, "max_completion_tokens": 7900}, "sl", "l"),
        ({"sampling_params": [{"max_new_tokens": 1}, {"max_new_tokens": 2500}]}, "sl", "ml"),
        ({"sampling_params": {"max_new_tokens": "many"}}, "sl", "sml"),
        ({"text": "x" * 100_000}, "l", "ml"),  # it seems to fit none, but only a worker can tell
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.parametrize("policy", ["cache_aware", "round_robin"])
def test_a_request_goes_to_every_worker_that_can_hold_it_and_to_no_other(fields, prefills, decodes, policy):
    cluster = sized(UNEQUAL, policies={"prefill": policy, "decode": policy})
    used = {name for salt in range(12) for name in cluster.place(request(**fields, cache_salt=str(salt))).split()}
    assert used == {*(f"p1{size}" for size in prefills), *(f"d1{size}" for size in decodes)}


@pytest.mark.parametrize(("strict", "steps"), [(False, ["p1l d1l", "d1l"]), (True, ["p1l d1l"])])
def test_a_refused_request_goes_to_the_largest_pair_and_then_to_its_decode_worker_alone(strict, steps):
    cluster, asked, tried = sized(UNEQUAL, strict_roles=strict), request(), []
    pair = cluster.workers["p1s"], cluster.workers["d1s"]
    while placed := cluster.placer.place_on_larger(asked, *pair):
        pair = placed.prefill, placed.decode
        tried.append(" ".join(worker.url for worker in pair if worker))
    assert tried == steps


def test_among_equal_workers_a_refusal_is_final():
    cluster = sized({"p1": 2000, "d1": 2000, "d1b": 2000})
    assert cluster.placer.place_on_larger(request(), cluster.workers["p1"], cluster.workers["d1"]) is None


def test_failover_counts_the_answer_so_far_and_prefers_size_to_a_clean_record():
    cluster, asked = sized(UNEQUAL), request(max_tokens=7000)
    cluster.place(asked)
    asked.pinned, asked.failed_workers = True, [cluster.workers["d1l"], cluster.workers["d1m"], cluster.workers["p1l"]]
    asked.generated_tokens = 1500
    assert cluster.places(asked) <= {"p1l d1m", "p1l d1l"}
    asked.generated_tokens = 5000
    assert cluster.places(asked) <= {"d1m", "d1l"}


@pytest.mark.parametrize(("limit", "target"), [(100, "d1s"), (2500, None), (None, None)])
def test_a_request_migrates_only_to_a_worker_that_can_finish_it(limit, target):
    cluster = sized({"d1s": 2000, "d1l": 8000})
    placed = cluster.placer.place_migration(request(max_tokens=limit), cluster.workers["d1l"])
    assert (placed and placed.decode.url) == target


def test_workers_that_failed_a_request_are_chosen_last():
    cluster, asked = Cluster("p1 p1b d1 d1b p2 d2"), request()
    asked.failed_workers = [cluster.workers[name] for name in ("p1", "d1b", "d2")]
    assert cluster.places(asked) == {"p1b d1"}
    asked.failed_workers = [*cluster.workers.values(), cluster.workers["d1"], cluster.workers["d1b"]]
    assert cluster.places(asked) == {"p2 d2"}


@pytest.mark.parametrize(("lost", "left"), [("p1", "d1"), ("d1", "p1")])
def test_the_role_that_is_left_serves_both_and_says_so_once(lost, left, monkeypatch, caplog):
    monkeypatch.setattr(models, "log", logging.getLogger("test"))
    cluster = Cluster("p1 d1")
    cluster.set(lost, "draining")
    cluster.set(lost, "lost")
    assert (cluster.places(), cluster.models.workers_serving_both_roles(), cluster.models.max_running()) == (
        {left},
        {cluster.workers[left]},
        8,
    )
    cluster.set(lost, "starting")  # again, which nobody waits for
    assert cluster.place() == left
    cluster.set(lost, "ok")
    assert (cluster.places(), cluster.models.workers_serving_both_roles()) == ({"p1 d1"}, set())
    assert [message.count("workers serve both roles") for message in caplog.messages if "both" in message] == [1]


def test_strict_roles_name_the_missing_role_or_the_differing_field():
    cluster = Cluster("p1", strict_roles=True)
    assert cluster.refusal() == "503 no decode worker of 'm' is available (none is registered)"
    cluster.add("d2")
    assert cluster.refusal() == "409 no decode worker of 'm' is compatible: d2 differs in weights (2, not 1)"
    assert Cluster("p1 d2").places() == {"p1", "d2"}


def test_at_the_start_a_role_that_is_loading_or_yet_to_register_is_waited_for(monkeypatch):
    cluster = Cluster()
    cluster.add("d", model=None, status="starting")
    cluster.add("p1")
    cluster.waits()
    cluster.set("d", "lost")
    assert cluster.place() == "p1"

    monkeypatch.setattr(models, "SETTLE_SECONDS", 60)
    cluster = Cluster("p1")
    cluster.waits()
    monkeypatch.setattr(models, "SETTLE_SECONDS", 0)
    cluster.models.tick()
    assert cluster.place() == "p1"


def test_a_suspect_always_leaves_a_worker_untouched():
    cluster, asked = Cluster("p1 d1 d1b"), request()
    asked.suspect, asked.failed_workers = True, [cluster.workers["d1"]]
    assert cluster.places(asked) in ({"d1b"}, {"p1 d1"})
    cluster.set("d1", "lost")
    assert cluster.places(asked) in ({"p1"}, {"d1b"})
    cluster.set("p1", "lost")
    assert "the last ones are kept from it" in cluster.refusal(asked)
    assert cluster.place() == "d1b"


@pytest.mark.parametrize("strict", [False, True])
def test_a_migrations_target_is_compatible_and_a_decode_worker_if_there_is_one(strict):
    def target():
        placed = cluster.placer.place_migration(asked, cluster.workers["d1"])
        return placed and (placed.prefill, placed.decode.url)

    cluster, asked = Cluster("p1 d1 d1b d1c d2", strict_roles=strict), request()
    asked.failed_workers = [cluster.workers["d1b"]]
    assert target() == (None, "d1c")
    cluster.set("d1b d1c", "lost")
    assert target() == (None if strict else (None, "p1"))


@pytest.mark.parametrize(("below", "computing"), [(0, "p1"), (1000, "p1"), (1100, "d1")])
def test_load_counts_where_the_work_is_until_it_is_over(below, computing):
    def loads():
        return {
            name: (w.requests, w.held_tokens, w.queued_tokens)
            for name, w in cluster.workers.items()
            if w.held_tokens or w.queued_tokens
        }

    cluster = Cluster("p1 d1", local_prefill_below=below)
    placed = cluster.placer.place(request(text="x" * 4000))
    assert loads() == {"p1": (1, 1001, 0), "d1": (1, 1001, 0)} | {computing: (1, 1001, 1001)}
    for _ in range(2):
        placed.end_prefill()
        assert loads() == {"d1": (1, 1001, 0)}
    for _ in range(2):
        placed.close()
        assert loads() == {}
