"""A client cannot tell that a worker died, froze, left or switched roles."""

import signal
import time
from functools import partial

import pytest

from tests.support import browser
from tests.support.answers import REQUESTS, result, start
from tests.support.backends import flags_for, private_network
from tests.support.cluster import at_once, body, events, http, in_background, wait_for
from tests.support.failover import FailoverCluster
from tests.support.families import CASES
from tests.support.hybrids import Rig, logprobs
from tests.support.models import prompt
from tests.support.needs import cases, need_backend

COMPUTED = ("prefill_tokens_total", "recomputed_tokens_total")
LONG = ("/v1/completions", {"prompt": prompt(300), "max_tokens": 200, "ignore_eos": True, "seed": 1, "stream": True})


def seeded(content):
    if "sampling_params" in content:
        return content | {"sampling_params": content["sampling_params"] | {"sampling_seed": 7}}
    return content | {"seed": 7}


MIXED = [(path, seeded(content) | {"stream": on}) for path, content in REQUESTS.values() for on in (True, False)]


@pytest.fixture(scope="module")
def fleet(module_servers, tmp_path_factory):
    fleet = FailoverCluster(module_servers, tmp_path_factory.mktemp("faults"))
    roles = ("prefill", "decode", "decode")
    fleet.prefill, fleet.first, fleet.second = start(module_servers, tmp_path_factory, *roles, launcher=fleet.launcher)
    return fleet


@pytest.fixture(scope="module")
def undisturbed(fleet):
    fleet.use(fleet.prefill, fleet.first)
    return at_once(lambda request: result(fleet.lb, *request), [*MIXED, LONG])


def interrupted(fleet, fault, *others):
    """The fault hits `first` in the middle of every kind of answer, while `others` stand by."""
    fleet.use(fleet.prefill, fleet.first, *others)
    fleet.use(fleet.prefill, fleet.first)
    with fleet.slow(0.25):
        futures = fleet.begin([partial(result, fleet.lb, *request) for request in [*MIXED, LONG]], fleet.first)
        fleet.use(fleet.prefill, fleet.first, *others)
        fault()
    return [future.result() for future in futures]


def test_answers_outlive_a_killed_decode_worker(fleet, undisturbed):
    before = fleet.lb.metric("lb_failovers_total")
    assert interrupted(fleet, fleet.first.kill, fleet.second) == undisturbed
    assert fleet.lb.metric("lb_failovers_total") - before >= 6
    fleet.wait_idle()


def test_a_drain_moves_answers_with_their_state_and_exits_cleanly(fleet, undisturbed):
    computed = []

    def drain():
        computed.append(sum(worker.metric(name) for worker in (fleet.prefill, fleet.second) for name in COMPUTED))
        assert fleet.first.post("/drain", {}).status_code == 202
        assert fleet.first.post("/generate", body("a")).status_code == 503
        assert fleet.first.process.wait(60) == 0

    fleet.use(fleet.second)
    moved = fleet.second.metric("moved_in_total")
    assert interrupted(fleet, drain, fleet.second) == undisturbed
    assert fleet.second.metric("moved_in_total") - moved >= 12
    assert computed == [sum(map(fleet.total, COMPUTED))]
    fleet.wait_idle()


def test_a_worker_that_switches_roles_moves_its_answers_and_serves_in_the_new_one(fleet, undisturbed):
    def become(worker, role):
        assert worker.post("/role", {"role": role, "reason": "a test"}).json()["role"] == role
        wait_for(lambda: {"url": worker.url, "role": role, "status": "ok"}.items() <= shown(worker).items())

    def switch():
        become(fleet.first, "prefill")
        wait_for(lambda: not fleet.first.metric("requests"))

    def shown(worker):
        return next(each for each in fleet.lb.get("/status").json()["workers"] if each["url"] == worker.url)

    fleet.use(fleet.first, fleet.second)
    moved, failed = fleet.second.metric("moved_in_total"), fleet.lb.metric("lb_failovers_total")
    try:
        assert interrupted(fleet, switch, fleet.second) == undisturbed
        assert fleet.second.metric("moved_in_total") - moved >= 12
        become(fleet.prefill, "decode")
        computed = fleet.first.metric("prefill_tokens_total")
        assert fleet.lb.post("/flush_cache", {}).status_code == 200
        assert at_once(lambda request: result(fleet.lb, *request), [*MIXED, LONG]) == undisturbed
        assert fleet.first.metric("prefill_tokens_total") > computed
        assert fleet.lb.get("/status").json()["switches"][0]["reason"] == "a test"

        with fleet.slow(0.02):  # requests arrive while the balancer's idea of the roles is out of date
            futures = []
            for number, request in enumerate([*MIXED, LONG]):
                futures.append(in_background(result, fleet.lb, *request))
                for turn, worker in enumerate((fleet.first, fleet.prefill), number):
                    assert worker.post("/role", {"role": ("decode", "prefill")[turn % 2]}).status_code == 200
                time.sleep(0.1)
        assert [future.result() for future in futures] == undisturbed
        assert fleet.lb.metric("lb_failovers_total") == failed
    finally:
        become(fleet.prefill, "prefill")
        become(fleet.first, "decode")
    fleet.wait_idle()


def test_the_live_page_shows_a_switch_and_its_reason_as_text(fleet):
    fleet.use(fleet.prefill, fleet.first, fleet.second)
    reason = "<img src=x> & long prompts"
    with browser.open_page(fleet.lb.url) as tab:
        try:
            assert fleet.first.post("/role", {"role": "prefill", "reason": reason}).status_code == 200
            row = tab.locator("#switches tr", has_text=reason).inner_text()
        finally:
            fleet.first.post("/role", {"role": "decode"})
        assert fleet.first.url.removeprefix("http://") in row and "prefill" in row
        assert not tab.locator("img").count()


def test_a_role_that_cannot_be_taken_is_refused(fleet, colocated):
    """`second` has never switched. A worker that has takes either leg, since a balancer may not know yet."""
    fleet.use(fleet.prefill, fleet.second)
    assert fleet.second.post("/role", {"role": "colocated"}).status_code == 400
    assert colocated.post("/role", {"role": "decode"}).status_code == 409
    wrong_leg = http.post(f"{fleet.second.url}/generate", json=body("a"), headers={"x-pdserve-leg": "prefill"})
    assert wrong_leg.status_code == 409


@pytest.mark.matrix
@pytest.mark.parametrize("engine_only", cases(False, rest=[True]))
def test_answers_outlive_a_frozen_decode_worker_which_is_used_again_when_it_wakes(fleet, undisturbed, engine_only):
    freeze = fleet.first.frozen(engine_only=engine_only)
    try:
        assert interrupted(fleet, freeze.__enter__, fleet.second) == undisturbed
    finally:
        freeze.__exit__(None, None, None)
    fleet.use(fleet.prefill, fleet.first)
    assert result(fleet.lb, *LONG) == undisturbed[-1]
    fleet.wait_idle()


@pytest.mark.parametrize("number", cases(signal.SIGTERM, rest=[signal.SIGKILL]))
def test_the_prefill_worker_takes_over_from_the_last_decode_worker_and_says_so(fleet, undisturbed, number):
    fleet.use(fleet.prefill, fleet.first)
    moved = fleet.prefill.metric("moved_in_total")
    assert interrupted(fleet, partial(fleet.first.kill, number)) == undisturbed
    drained = number == signal.SIGTERM
    assert (fleet.first.process.returncode == 0, fleet.prefill.metric("moved_in_total") > moved) == (drained, drained)
    assert fleet.lb.post("/generate", body("a")).headers["x-pdserve-fallback"] == "prefill"
    fleet.wait_idle()


def test_a_decode_worker_serves_alone_and_with_nobody_to_take_its_requests_finishes_them(fleet, undisturbed):
    fleet.use(fleet.second)
    assert fleet.lb.post("/generate", body("a")).headers["x-pdserve-fallback"] == "decode"
    with fleet.slow():
        futures = fleet.begin([partial(result, fleet.lb, *request) for request in [*MIXED, LONG]], fleet.second)
        for process in fleet.second.processes():  # as systemd does it
            process.terminate()
        wait_for(lambda: fleet.second.get("/health").json()["status"] == "draining")
    assert ([future.result() for future in futures], fleet.second.process.wait(30)) == (undisturbed, 0)


@pytest.mark.matrix
def test_a_move_that_fails_halfway_costs_only_time(fleet, undisturbed):
    def drain_into_a_dying_worker():
        (fleet.folder / "hold").touch()
        fleet.first.process.terminate()
        wait_for((fleet.folder / "holding").exists)
        fleet.second.kill()
        (fleet.folder / "hold").unlink()

    assert interrupted(fleet, drain_into_a_dying_worker, fleet.second) == undisturbed
    assert fleet.first.process.wait(30) == 0
    fleet.wait_idle()


@pytest.mark.matrix
def test_a_move_goes_to_the_replica_that_has_its_copy(fleet, servers, tmp_path_factory):
    (heir,) = start(servers, tmp_path_factory, "decode", launcher=fleet.launcher, dp_size=2, page_size=16)
    fleet.use(fleet.prefill, fleet.first, heir)
    fleet.use(fleet.prefill, fleet.first)
    with fleet.slow(0.25):
        calls = [partial(fleet.lb.generate, body(prompt(400, seed), 100)) for seed in range(8)]
        futures = fleet.begin(calls, fleet.first)
        fleet.use(fleet.prefill, fleet.first, heir)
        assert fleet.first.kill(signal.SIGTERM) == 0
    assert [len(future.result()["output_ids"]) for future in futures] == [100] * 8
    assert (heir.metric("moved_in_total"), heir.metric("cached_tokens_total") >= 8 * 400) == (8, True)


def test_a_draining_prefill_worker_gives_back_its_queue(fleet, servers, tmp_path_factory):
    (other,) = start(servers, tmp_path_factory, "prefill", launcher=fleet.launcher, chunked_prefill_size=100)
    bodies = [body(prompt(200, seed)) for seed in range(12)]
    fleet.use(fleet.prefill, other, fleet.second)
    fleet.use(other, fleet.second)
    with fleet.slow(0.5):
        futures = [in_background(result, fleet.lb, "/generate", content) for content in bodies]
        wait_for(lambda: other.metric("requests") >= 10)
        fleet.use(fleet.prefill, other, fleet.second)
        before = fleet.prefill.metric("prefill_tokens_total")
        assert other.kill(signal.SIGTERM) == 0
    answers = [future.result() for future in futures]
    assert fleet.prefill.metric("prefill_tokens_total") - before >= 200 * 4
    assert answers == [result(fleet.lb, "/generate", content) for content in bodies]
    fleet.wait_idle()


def test_a_step_that_hangs_trips_the_watchdog(fleet, undisturbed, servers, tmp_path_factory):
    own = FailoverCluster(servers, tmp_path_factory.mktemp("hang"))
    (hanging,) = start(servers, tmp_path_factory, "decode", launcher=own.launcher, watchdog_timeout=2)
    fleet.use(fleet.prefill, hanging)
    with own.slow():
        (future,) = fleet.begin([partial(result, fleet.lb, *LONG)], hanging)
        (own.folder / "slow").write_text("4")
        wait_for(lambda: hanging.get("/health").json()["status"] == "stuck")
    assert future.result() == undisturbed[-1]
    hanging.wait().wait_idle()


def each_way(rig, fleet, prefill, decodes):
    """A drain, and then a kill, in the middle of several choices. The oracle scores what comes out."""
    ids, params = prompt(75, 1), {"n": 2, "temperature": 2, "sampling_seed": 3, "stream": True}

    def stream():
        with fleet.lb.stream("/generate", body(ids, 60, **params)) as response:
            return {event["index"]: event for event in events(response) if event != "[DONE]"}

    first, second = (decode.wait() for decode in decodes)
    fleet.use(prefill, first)
    with fleet.slow(0.3):
        (future,) = fleet.begin([stream], first)
        fleet.use(prefill, first, second)
        assert first.kill(signal.SIGTERM) == 0
        wait_for(lambda: second.metric("generated_tokens_total") >= 4)
        assert [second.metric(name) for name in ("moved_in_total", "recomputed_tokens_total")] == [2, 0]
        second.kill()
    for choice in future.result().values():
        assert len(choice["output_ids"]) == 60
        rig.oracle.assert_scored(ids, choice["output_ids"], logprobs(choice))
    assert (len(future.result()), prefill.metric("recomputed_tokens_total") > 0) == (2, True)
    prefill.wait_idle()


@pytest.mark.parametrize("family", cases("falcon_h1", rest=sorted(CASES.keys() - {"falcon_h1"})))
def test_every_family_moves_and_resumes(servers, tmp_path, family):
    rig, fleet = Rig(servers, tmp_path, family), FailoverCluster(servers, tmp_path)
    each_way(rig, fleet, rig.start("prefill"), [rig.start("decode"), rig.start("decode", page_size=4)])


@pytest.mark.matrix
@pytest.mark.parametrize("backend", ["tcp", "mooncake", "nixl"])
def test_requests_move_on_every_backend_and_between_any_shapes(servers, tmp_path, backend):
    need_backend(backend)
    with private_network(), servers:
        rig, fleet, flags = (
            Rig(servers, tmp_path, "gemma3_text"),
            FailoverCluster(servers, tmp_path),
            flags_for(backend),
        )
        shapes = [{"dp_size": 2}, {"tp_size": 2}] if backend == "tcp" else [{"pp_size": 2}, {}]
        each_way(rig, fleet, rig.start("prefill", **flags), [rig.start("decode", **flags | own) for own in shapes])
