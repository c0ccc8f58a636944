"""A client cannot tell that a worker died, froze, left or switched roles."""

import re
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
from tests.support.hybrids import HybridCluster, logprobs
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
def cluster(module_servers, tmp_path_factory):
    cluster = FailoverCluster(module_servers, tmp_path_factory.mktemp("faults"))
    roles = ("prefill", "decode", "decode")
    cluster.prefill, cluster.first, cluster.second = start(
        module_servers, tmp_path_factory, *roles, launcher=cluster.launcher
    )
    return cluster


@pytest.fixture(scope="module")
def undisturbed(cluster):
    cluster.use(cluster.prefill, cluster.first)
    return at_once(lambda request: result(cluster.lb, *request), [*MIXED, LONG])


def interrupted(cluster, fault, *others):
    """The fault hits `first` in the middle of every kind of answer, while `others` stand by."""
    cluster.use(cluster.prefill, cluster.first, *others)
    cluster.use(cluster.prefill, cluster.first)
    with cluster.slow(0.25):
        futures = cluster.begin([partial(result, cluster.lb, *request) for request in [*MIXED, LONG]], cluster.first)
        cluster.use(cluster.prefill, cluster.first, *others)
        fault()
    return [future.result() for future in futures]


def test_answers_outlive_a_killed_decode_worker(cluster, undisturbed):
    before = cluster.lb.metric("lb_failovers_total")
    assert interrupted(cluster, cluster.first.kill, cluster.second) == undisturbed
    assert cluster.lb.metric("lb_failovers_total") - before >= 6
    cluster.wait_idle()


@pytest.mark.matrix
def test_answers_under_the_outlines_backend_outlive_a_killed_decode_worker(servers, tiny, tmp_path):
    own = FailoverCluster(servers, tmp_path)
    prefill, first, second = (
        servers.start(role, model=tiny, threads=1, launcher=own.launcher, grammar_backend="outlines")
        for role in ("prefill", "decode", "decode")
    )
    pattern = "([a-z]{2}é[0-9]){40}"
    content = {"prompt": "x", "max_tokens": 300, "regex": pattern, "n": 2, "temperature": 1, "seed": 3, "stream": True}
    ask = partial(result, own.lb, "/v1/completions", content)
    own.use(prefill, first, second)
    own.use(prefill, first)
    expected = ask()
    texts = {expected[choice]["text"] for choice in (0, 1)}
    assert len(texts) == 2 and all(re.fullmatch(pattern, text) for text in texts)
    with own.slow():
        (future,) = own.begin([ask], first)
        own.use(prefill, first, second)
        first.kill()
    assert future.result() == expected
    assert own.lb.metric("lb_failovers_total") == 1


def test_a_drain_migrates_answers_with_their_state_and_exits_cleanly(cluster, undisturbed):
    computed = []

    def drain():
        computed.append(sum(worker.metric(name) for worker in (cluster.prefill, cluster.second) for name in COMPUTED))
        assert cluster.first.post("/drain", {}).status_code == 202
        assert cluster.first.post("/generate", body("a")).status_code == 503
        assert cluster.first.process.wait(60) == 0

    cluster.use(cluster.second)
    moved = cluster.second.metric("moved_in_total")
    assert interrupted(cluster, drain, cluster.second) == undisturbed
    assert cluster.second.metric("moved_in_total") - moved >= 12
    assert computed == [sum(map(cluster.total, COMPUTED))]
    cluster.wait_idle()


def test_a_worker_that_switches_roles_migrates_its_answers_and_serves_in_the_new_one(cluster, undisturbed):
    def become(worker, role):
        assert worker.post("/role", {"role": role, "reason": "a test"}).json()["role"] == role
        wait_for(lambda: {"url": worker.url, "role": role, "status": "ok"}.items() <= shown(worker).items())

    def switch():
        become(cluster.first, "prefill")
        wait_for(lambda: not cluster.first.metric("requests"))

    def shown(worker):
        return next(each for each in cluster.lb.get("/status").json()["workers"] if each["url"] == worker.url)

    cluster.use(cluster.first, cluster.second)
    moved, failed = cluster.second.metric("moved_in_total"), cluster.lb.metric("lb_failovers_total")
    try:
        assert interrupted(cluster, switch, cluster.second) == undisturbed
        assert cluster.second.metric("moved_in_total") - moved >= 12
        become(cluster.prefill, "decode")
        computed = cluster.first.metric("prefill_tokens_total")
        assert cluster.lb.post("/flush_cache", {}).status_code == 200
        assert at_once(lambda request: result(cluster.lb, *request), [*MIXED, LONG]) == undisturbed
        assert cluster.first.metric("prefill_tokens_total") > computed
        assert cluster.lb.get("/status").json()["switches"][0]["reason"] == "a test"

        with cluster.slow(0.02):  # requests arrive while the balancer's idea of the roles is out of date
            futures = []
            for number, request in enumerate([*MIXED, LONG]):
                futures.append(in_background(result, cluster.lb, *request))
                for turn, worker in enumerate((cluster.first, cluster.prefill), number):
                    assert worker.post("/role", {"role": ("decode", "prefill")[turn % 2]}).status_code == 200
                time.sleep(0.1)
        assert [future.result() for future in futures] == undisturbed
        assert cluster.lb.metric("lb_failovers_total") == failed
    finally:
        become(cluster.prefill, "prefill")
        become(cluster.first, "decode")
    cluster.wait_idle()


@pytest.mark.matrix
def test_the_live_page_shows_a_switch_and_its_reason_as_text(cluster):
    cluster.use(cluster.prefill, cluster.first, cluster.second)
    reason = "<img src=x> & long prompts"
    with browser.open_page(cluster.lb.url) as tab:
        try:
            assert cluster.first.post("/role", {"role": "prefill", "reason": reason}).status_code == 200
            row = tab.locator("#switches tr", has_text=reason).inner_text()
        finally:
            cluster.first.post("/role", {"role": "decode"})
        assert cluster.first.url.removeprefix("http://") in row and "prefill" in row
        assert not tab.locator("img").count()


def test_a_role_that_cannot_be_taken_is_refused(cluster, colocated):
    """`second` has never switched. A worker that has takes either leg, since a balancer may not know yet."""
    cluster.use(cluster.prefill, cluster.second)
    assert cluster.second.post("/role", {"role": "colocated"}).status_code == 400
    assert colocated.post("/role", {"role": "decode"}).status_code == 409
    wrong_leg = http.post(f"{cluster.second.url}/generate", json=body("a"), headers={"x-pdserve-leg": "prefill"})
    assert wrong_leg.status_code == 409


@pytest.mark.parametrize("engine_only", cases(False, rest=[True]))
def test_answers_outlive_a_frozen_decode_worker_which_is_used_again_when_it_wakes(cluster, undisturbed, engine_only):
    freeze = cluster.first.frozen(engine_only=engine_only)
    try:
        assert interrupted(cluster, freeze.__enter__, cluster.second) == undisturbed
    finally:
        freeze.__exit__(None, None, None)
    cluster.use(cluster.prefill, cluster.first)
    assert result(cluster.lb, *LONG) == undisturbed[-1]
    cluster.wait_idle()


@pytest.mark.parametrize("number", cases(rest=[signal.SIGTERM, signal.SIGKILL]))
def test_the_prefill_worker_takes_over_from_the_last_decode_worker_and_says_so(cluster, undisturbed, number):
    cluster.use(cluster.prefill, cluster.first)
    moved = cluster.prefill.metric("moved_in_total")
    assert interrupted(cluster, partial(cluster.first.kill, number)) == undisturbed
    drained = number == signal.SIGTERM
    assert (cluster.first.process.returncode == 0, cluster.prefill.metric("moved_in_total") > moved) == (
        drained,
        drained,
    )
    assert cluster.lb.post("/generate", body("a")).headers["x-pdserve-fallback"] == "prefill"
    cluster.wait_idle()


def test_a_decode_worker_serves_alone_and_with_nobody_to_take_its_requests_finishes_them(cluster, undisturbed):
    cluster.use(cluster.second)
    assert cluster.lb.post("/generate", body("a")).headers["x-pdserve-fallback"] == "decode"
    with cluster.slow():
        futures = cluster.begin([partial(result, cluster.lb, *request) for request in [*MIXED, LONG]], cluster.second)
        for process in cluster.second.processes():  # as systemd does it
            process.terminate()
        wait_for(lambda: cluster.second.get("/health").json()["status"] == "draining")
    assert ([future.result() for future in futures], cluster.second.process.wait(30)) == (undisturbed, 0)


@pytest.mark.matrix
def test_a_migration_that_fails_halfway_costs_only_time(cluster, undisturbed):
    def drain_into_a_dying_worker():
        (cluster.folder / "hold").touch()
        cluster.first.process.terminate()
        wait_for((cluster.folder / "holding").exists)
        cluster.second.kill()
        (cluster.folder / "hold").unlink()

    assert interrupted(cluster, drain_into_a_dying_worker, cluster.second) == undisturbed
    assert cluster.first.process.wait(30) == 0
    cluster.wait_idle()


@pytest.mark.matrix
def test_a_migration_goes_to_the_replica_that_has_its_copy(cluster, servers, tmp_path_factory):
    (successor,) = start(servers, tmp_path_factory, "decode", launcher=cluster.launcher, dp_size=2, page_size=16)
    cluster.use(cluster.prefill, cluster.first, successor)
    cluster.use(cluster.prefill, cluster.first)
    with cluster.slow(0.25):
        calls = [partial(cluster.lb.generate, body(prompt(400, seed), 100)) for seed in range(8)]
        futures = cluster.begin(calls, cluster.first)
        cluster.use(cluster.prefill, cluster.first, successor)
        assert cluster.first.kill(signal.SIGTERM) == 0
    assert [len(future.result()["output_ids"]) for future in futures] == [100] * 8
    assert (successor.metric("moved_in_total"), successor.metric("cached_tokens_total") >= 8 * 400) == (8, True)


def test_a_draining_prefill_worker_gives_back_its_queue(cluster, servers, tmp_path_factory):
    (other,) = start(servers, tmp_path_factory, "prefill", launcher=cluster.launcher, chunked_prefill_size=100)
    bodies = [body(prompt(200, seed)) for seed in range(12)]
    cluster.use(cluster.prefill, other, cluster.second)
    cluster.use(other, cluster.second)
    with cluster.slow(0.5):
        futures = [in_background(result, cluster.lb, "/generate", content) for content in bodies]
        wait_for(lambda: other.metric("requests") >= 10)
        cluster.use(cluster.prefill, other, cluster.second)
        before = cluster.prefill.metric("prefill_tokens_total")
        assert other.kill(signal.SIGTERM) == 0
    answers = [future.result() for future in futures]
    assert cluster.prefill.metric("prefill_tokens_total") - before >= 200 * 4
    assert answers == [result(cluster.lb, "/generate", content) for content in bodies]
    cluster.wait_idle()


def test_a_step_that_hangs_trips_the_watchdog(cluster, undisturbed, servers, tmp_path_factory):
    own = FailoverCluster(servers, tmp_path_factory.mktemp("hang"))
    (hanging,) = start(servers, tmp_path_factory, "decode", launcher=own.launcher, watchdog_timeout=2)
    cluster.use(cluster.prefill, hanging)
    with own.slow():
        (future,) = cluster.begin([partial(result, cluster.lb, *LONG)], hanging)
        (own.folder / "slow").write_text("4")
        wait_for(lambda: hanging.get("/health").json()["status"] == "stuck")
    assert future.result() == undisturbed[-1]
    hanging.wait().wait_idle()


def each_way(rig, cluster, prefill, decodes):
    """A drain, and then a kill, in the middle of several choices. The oracle scores what comes out."""
    ids, params = prompt(75, 1), {"n": 2, "temperature": 2, "sampling_seed": 3, "stream": True}

    def stream():
        with cluster.lb.stream("/generate", body(ids, 60, **params)) as response:
            return {event["index"]: event for event in events(response) if event != "[DONE]"}

    first, second = (decode.wait() for decode in decodes)
    cluster.use(prefill, first)
    with cluster.slow(0.3):
        (future,) = cluster.begin([stream], first)
        cluster.use(prefill, first, second)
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
def test_every_family_migrates_and_resumes(servers, tmp_path, family):
    rig, cluster = HybridCluster(servers, tmp_path, family), FailoverCluster(servers, tmp_path)
    each_way(rig, cluster, rig.start("prefill"), [rig.start("decode"), rig.start("decode", page_size=4)])


@pytest.mark.matrix
@pytest.mark.parametrize("backend", ["tcp", "mooncake", "nixl"])
def test_requests_migrate_on_every_backend_and_between_any_shapes(servers, tmp_path, backend):
    need_backend(backend)
    with private_network(), servers:
        rig, cluster, flags = (
            HybridCluster(servers, tmp_path, "gemma3_text"),
            FailoverCluster(servers, tmp_path),
            flags_for(backend),
        )
        shapes = [{"dp_size": 2}, {"tp_size": 2}] if backend == "tcp" else [{"pp_size": 2}, {}]
        each_way(rig, cluster, rig.start("prefill", **flags), [rig.start("decode", **flags | own) for own in shapes])
