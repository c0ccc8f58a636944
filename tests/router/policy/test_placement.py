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


def job(**fields):
    return RoutingInput(parse_fields(memoryview(json.dumps({"text": "hi"} | fields).encode())))


class Desk:
    """Workers are named by a letter for their role, and a digit for their weights."""

    def __init__(self, names="", **settings):
        self.workers, own = {}, RouterSettings(1, 1, random_seed=0, **settings)
        self.roster = ModelIndex(self.workers, own.strict_roles)
        self.placer = Placer(self.roster, own)
        self.add(names)

    def add(self, names, model="m", status="ok"):
        for name in names.split():
            role, fingerprint = {"p": "prefill", "d": "decode"}[name[0]], {"weights": name[1]} if name[1:] else {}
            known = {"status": status, "reported_model": model, "fingerprint": fingerprint, "max_running": 8}
            self.workers[name] = Worker(role, name, None, self.roster.invalidate, **known)
        self.roster.invalidate()
        self.roster.tick()

    def set(self, names, status):
        for name in names.split():
            self.workers[name].set_status(status)
        self.roster.tick()

    def place(self, asked=None):
        if (placed := self.placer.place(asked or job())) is None:
            return None
        placed.close()
        return " ".join(worker.url for worker in (placed.prefill, placed.decode) if worker)

    def places(self, asked=None):
        return {self.place(asked) for _ in range(40)}

    def refusal(self, asked=None):
        with pytest.raises(RouteError) as caught:
            asyncio.run(asyncio.wait_for(self.placer.wait_to_place(asked or job()), 10))
        return f"{caught.value.status} {caught.value}"

    def waits(self, asked=None):
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(self.placer.wait_to_place(asked or job()), 0.08))


def test_one_model_takes_any_name_and_several_need_theirs():
    desk = Desk("p1 d1")
    assert desk.place(job(model="other")) == desk.place(job(model=None)) == "p1 d1"
    desk.add("p1b d1b", model="b")
    assert (desk.places(job(model="m")), desk.places(job(model="b"))) == ({"p1 d1"}, {"p1b d1b"})
    assert desk.refusal(job(model="x\n")) == "404 the model 'x\\n' is not served. These are: 'b', 'm'"
    assert desk.refusal().startswith("400 say which `model` is meant. These are served: 'b', 'm'.")
    desk.add("d1c", model=None, status="starting")
    desk.waits(job(model="x"))


@pytest.mark.parametrize("name", [1, ["m"], "m" * 5000], ids=["number", "list", "long"])
def test_a_name_that_is_none_is_refused(name):
    with pytest.raises(RouteError, match="`model` must be a string"):
        job(model=name)


def test_a_model_that_is_down_or_gone_is_never_served_by_another():
    desk = Desk("p1 d1")
    desk.add("d1b", model="b")
    desk.set("d1b", "lost")
    assert "no decode worker of 'b' is available (d1b: lost)" in desk.refusal(job(model="b"))
    del desk.workers["d1b"]
    desk.roster.invalidate()
    assert desk.refusal(job(model="b")).startswith("503")


def test_a_restarted_balancer_gives_no_name_to_the_first_model_that_registers(monkeypatch):
    monkeypatch.setattr(models, "SETTLE_SECONDS", 60)
    desk = Desk("p1 d1")
    desk.workers["p1"].registrations = 1
    assert desk.place(job(model="m")) == "p1 d1"
    desk.waits(job(model="b"))


def test_versions_never_mix_and_share_traffic_by_capacity():
    desk = Desk("p1 d1 p2 p2b p2c d2 d2b d2c", policies={"prefill": "random", "decode": "random"})
    versions = Counter(tuple(name[1] for name in desk.place().split()) for _ in range(1000))
    assert versions == {("1", "1"): pytest.approx(250, abs=50), ("2", "2"): pytest.approx(750, abs=50)}
    assert desk.roster.capacity() == 32


def test_a_worker_that_says_less_pairs_with_any():
    assert Desk("p d1 d2").places() == {"p d1", "p d2"}


def test_a_pinned_job_stays_on_its_version_or_is_told_what_differs():
    desk, asked = Desk("p1 d1"), job()
    desk.place(asked)
    desk.add("p2 d2")
    asked.pinned, asked.failed = True, [desk.workers["d1"]]
    assert desk.places(asked) == {"p1 d1"}
    desk.set("d1", "lost")
    assert desk.places(asked) == {"p1"}
    desk.set("p1", "lost")
    assert desk.refusal(asked) == "409 no decode worker of 'm' is compatible: d2 differs in weights (2, not 1)"
    asked.pinned = False
    assert desk.place(asked) == "p2 d2"


@pytest.mark.parametrize("first", ["old", "new"])
@pytest.mark.parametrize("role", ["p", "d"])
def test_an_answer_never_continues_on_a_worker_that_reports_other_keys(first, role):
    desk, asked = Desk("d1"), job()
    fingerprints = {"old": {"weights": "1"}, "new": {"weights": "1", "stream format": "whole"}}
    desk.workers["d1"].fingerprint = fingerprints.pop(first)
    desk.place(asked)
    desk.add(other := f"{role}1b")
    (desk.workers[other].fingerprint,) = fingerprints.values()
    asked.pinned = True
    assert desk.placer.place_migration(asked, desk.workers["d1"]) is None
    desk.set("d1", "lost")
    assert desk.place(asked) is None
    assert role == "p" or desk.refusal(asked).endswith("only one of that and d1b reports its stream format")
    asked.pinned = False
    assert desk.place(asked) == other


def sized(capacities, **settings):
    desk = Desk(" ".join(capacities), **settings)
    for name, tokens in capacities.items():
        desk.workers[name].max_request_tokens = tokens
    desk.roster.invalidate()
    return desk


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
    desk = sized(UNEQUAL, policies={"prefill": policy, "decode": policy})
    used = {name for salt in range(12) for name in desk.place(job(**fields, cache_salt=str(salt))).split()}
    assert used == {*(f"p1{size}" for size in prefills), *(f"d1{size}" for size in decodes)}


@pytest.mark.parametrize(("strict", "steps"), [(False, ["p1l d1l", "d1l"]), (True, ["p1l d1l"])])
def test_a_refused_request_goes_to_the_largest_pair_and_then_to_its_decode_worker_alone(strict, steps):
    desk, asked, tried = sized(UNEQUAL, strict_roles=strict), job(), []
    pair = desk.workers["p1s"], desk.workers["d1s"]
    while placed := desk.placer.place_on_larger(asked, *pair):
        pair = placed.prefill, placed.decode
        tried.append(" ".join(worker.url for worker in pair if worker))
    assert tried == steps


def test_among_equal_workers_a_refusal_is_final():
    desk = sized({"p1": 2000, "d1": 2000, "d1b": 2000})
    assert desk.placer.place_on_larger(job(), desk.workers["p1"], desk.workers["d1"]) is None


def test_failover_counts_the_answer_so_far_and_prefers_size_to_a_clean_record():
    desk, asked = sized(UNEQUAL), job(max_tokens=7000)
    desk.place(asked)
    asked.pinned, asked.failed = True, [desk.workers["d1l"], desk.workers["d1m"], desk.workers["p1l"]]
    asked.generated_tokens = 1500
    assert desk.places(asked) <= {"p1l d1m", "p1l d1l"}
    asked.generated_tokens = 5000
    assert desk.places(asked) <= {"d1m", "d1l"}


@pytest.mark.parametrize(("limit", "successor"), [(100, "d1s"), (2500, None), (None, None)])
def test_a_request_moves_only_to_a_worker_that_can_finish_it(limit, successor):
    desk = sized({"d1s": 2000, "d1l": 8000})
    placed = desk.placer.place_migration(job(max_tokens=limit), desk.workers["d1l"])
    assert (placed and placed.decode.url) == successor


def test_workers_that_failed_a_job_are_chosen_last():
    desk, asked = Desk("p1 p1b d1 d1b p2 d2"), job()
    asked.failed = [desk.workers[name] for name in ("p1", "d1b", "d2")]
    assert desk.places(asked) == {"p1b d1"}
    asked.failed = [*desk.workers.values(), desk.workers["d1"], desk.workers["d1b"]]
    assert desk.places(asked) == {"p2 d2"}


@pytest.mark.parametrize(("lost", "left"), [("p1", "d1"), ("d1", "p1")])
def test_the_role_that_is_left_serves_both_and_says_so_once(lost, left, monkeypatch, caplog):
    monkeypatch.setattr(models, "log", logging.getLogger("test"))
    desk = Desk("p1 d1")
    desk.set(lost, "draining")
    desk.set(lost, "lost")
    assert (desk.places(), desk.roster.workers_serving_both_roles(), desk.roster.capacity()) == (
        {left},
        {desk.workers[left]},
        8,
    )
    desk.set(lost, "starting")  # again, which nobody waits for
    assert desk.place() == left
    desk.set(lost, "ok")
    assert (desk.places(), desk.roster.workers_serving_both_roles()) == ({"p1 d1"}, set())
    assert [message.count("workers serve both roles") for message in caplog.messages if "both" in message] == [1]


def test_strict_roles_name_the_missing_role_or_the_differing_field():
    desk = Desk("p1", strict_roles=True)
    assert desk.refusal() == "503 no decode worker of 'm' is available (none is registered)"
    desk.add("d2")
    assert desk.refusal() == "409 no decode worker of 'm' is compatible: d2 differs in weights (2, not 1)"
    assert Desk("p1 d2").places() == {"p1", "d2"}


def test_at_the_start_a_role_that_is_loading_or_yet_to_register_is_waited_for(monkeypatch):
    desk = Desk()
    desk.add("d", model=None, status="starting")
    desk.add("p1")
    desk.waits()
    desk.set("d", "lost")
    assert desk.place() == "p1"

    monkeypatch.setattr(models, "SETTLE_SECONDS", 60)
    desk = Desk("p1")
    desk.waits()
    monkeypatch.setattr(models, "SETTLE_SECONDS", 0)
    desk.roster.tick()
    assert desk.place() == "p1"


def test_a_suspect_always_leaves_a_worker_untouched():
    desk, asked = Desk("p1 d1 d1b"), job()
    asked.suspect, asked.failed = True, [desk.workers["d1"]]
    assert desk.places(asked) in ({"d1b"}, {"p1 d1"})
    desk.set("d1", "lost")
    assert desk.places(asked) in ({"p1"}, {"d1b"})
    desk.set("p1", "lost")
    assert "the last ones are kept from it" in desk.refusal(asked)
    assert desk.place() == "d1b"


@pytest.mark.parametrize("strict", [False, True])
def test_a_successor_is_compatible_and_a_decode_worker_if_there_is_one(strict):
    def successor():
        placed = desk.placer.place_migration(asked, desk.workers["d1"])
        return placed and (placed.prefill, placed.decode.url)

    desk, asked = Desk("p1 d1 d1b d1c d2", strict_roles=strict), job()
    asked.failed = [desk.workers["d1b"]]
    assert successor() == (None, "d1c")
    desk.set("d1b d1c", "lost")
    assert successor() == (None if strict else (None, "p1"))


@pytest.mark.parametrize(("below", "computing"), [(0, "p1"), (1000, "p1"), (1100, "d1")])
def test_load_counts_where_the_work_is_until_it_is_over(below, computing):
    def loads():
        return {
            name: (w.requests, w.held_tokens, w.queued_tokens)
            for name, w in desk.workers.items()
            if w.held_tokens or w.queued_tokens
        }

    desk = Desk("p1 d1", local_prefill_below=below)
    placed = desk.placer.place(job(text="x" * 4000))
    assert loads() == {"p1": (1, 1001, 0), "d1": (1, 1001, 0)} | {computing: (1, 1001, 1001)}
    for _ in range(2):
        placed.end_prefill()
        assert loads() == {"d1": (1, 1001, 0)}
    for _ in range(2):
        placed.close()
        assert loads() == {}
