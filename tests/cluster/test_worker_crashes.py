"""Workers that die, freeze and come back."""

import re
import signal
from pathlib import Path

import pytest

from tests.support.cluster import answer, at_once, body, events, in_background, in_room, wait_for
from tests.support.models import prompt
from tests.support.needs import cases

ENDLESS = {"prompt": "a", "max_tokens": 16000, "ignore_eos": True, "stream": True}
LONG = 16000  # a prompt whose prefill lasts long enough to interrupt


@pytest.fixture(scope="module")
def cluster(module_servers, tiny):
    return module_servers.cluster(tiny, max_total_tokens=40000, prefill={"chunked_prefill_size": 2})


@pytest.fixture(autouse=True)
def recovers(cluster, colocated):
    """After every fault, a restart at the same address is all that it takes."""
    cluster.generate(body("pair"))
    yield
    cluster.recover()
    request = body(prompt(70, seed=cluster.decode.process.pid))
    assert answer(cluster.generate(request)) == answer(colocated.generate(request))


def granted(cluster, seed, length=LONG):
    response = in_background(cluster.lb.post, "/generate", body(prompt(length, seed)))
    wait_for(lambda: cluster.prefill.metric("pool_held_tokens") > 0)
    return response


def error_after(cluster, fault):
    with cluster.lb.stream("/v1/completions", ENDLESS) as response:
        stream = events(response)
        next(stream)
        fault()
        *_, error, done = stream
    assert done == "[DONE]"
    return error["error"]["message"]


def test_with_strict_roles_the_last_decode_worker_takes_its_stream_with_it(cluster):
    assert f"lost the decode worker {cluster.decode.url}" in error_after(cluster, cluster.decode.kill)
    wait_for(lambda: cluster.lb.get("/readiness").status_code == 503)
    response = cluster.lb.post("/generate", body("a"))
    assert (response.status_code, "no decode worker of" in response.text) == (503, True)


def test_shared_memory_has_no_file_that_a_killed_worker_could_leave(cluster):
    engines = (worker.processes()[1] for worker in (cluster.prefill, cluster.decode))
    maps = [line.split() for engine in engines for line in Path(f"/proc/{engine.pid}/maps").read_text().splitlines()]
    assert {fields[5] for fields in maps if fields[1] == "rw-s" and fields[5].startswith("/")} == {
        "/memfd:pdserve-pool"
    }


def test_a_worker_whose_engine_dies_fails_its_requests_and_exits(cluster):
    assert "engine process was killed by SIGKILL" in error_after(cluster, cluster.decode.processes()[1].kill)
    assert cluster.decode.process.wait(30) == 1


@pytest.mark.matrix
@pytest.mark.parametrize("first", [None, signal.SIGTERM])
def test_a_worker_that_is_told_to_stop_at_once_says_so_and_exits_cleanly(cluster, first):
    def stop():
        if first:
            cluster.decode.process.send_signal(first)
            wait_for(lambda: "draining" in cluster.decode.get("/health").text)
        cluster.decode.process.send_signal(first or signal.SIGINT)

    assert "told to stop" in error_after(cluster, stop)
    assert cluster.decode.process.wait(30) == 0


def test_a_prefill_worker_killed_with_a_grant_outstanding_leaves_decode_clean(cluster):
    response = granted(cluster, seed=1)
    cluster.prefill.kill(signal.SIGKILL)
    assert (response.result().status_code >= 502, "prefill worker" in response.result().text) == (True, True)
    cluster.decode.wait_idle()


def test_a_frozen_senders_pages_stay_in_quarantine_until_it_wakes(cluster):
    response = granted(cluster, seed=2)
    with cluster.prefill.frozen():
        assert (response.result().status_code, "lost the prefill" in response.result().text) == (503, True)
        wait_for(lambda: cluster.decode.metric("pool_quarantined_tokens") == LONG)
        wait_for(lambda: "no heartbeat" in cluster.decode.log)
        assert cluster.decode.metric("pool_quarantined_tokens") == LONG


@pytest.mark.parametrize("engine_only", cases(rest=[False, True]))
def test_a_frozen_decode_worker_with_no_stand_in_is_an_error_and_not_a_hang(cluster, engine_only):
    freeze = cluster.decode.frozen(engine_only=engine_only)
    try:
        message = error_after(cluster, freeze.__enter__)
    finally:
        freeze.__exit__(None, None, None)
    # A silent engine is reported by the stream and by the health check, and either may be first.
    assert re.search("silent for 4 s|: stuck" if engine_only else "no answer for 4 s", message)


def test_requests_of_a_frozen_prefill_worker_go_to_the_other(cluster, servers, tiny, colocated):
    other = servers.start("prefill", model=tiny, threads=1).wait()
    words = ("--prefill", cluster.prefill.url, other.url, "--decode", cluster.decode.url, "--policy", "round_robin")
    lb = servers.start("lb", *words).wait()
    wait_for(lambda: lb.log.count("is up") == 3)
    bodies = [body(prompt(50, seed)) for seed in range(8)]
    with cluster.prefill.frozen():
        futures = [in_background(lb.generate, request) for request in bodies]
        wait_for(lambda: sum(future.done() for future in futures) >= 4)
        assert lb.metric("lb_retries_total") == 0  # the other's did not wait for the frozen one to be found out
        results = [future.result() for future in futures]
    assert list(map(answer, results)) == [answer(colocated.generate(request)) for request in bodies]
    assert lb.metric("lb_retries_total") > 0


@pytest.mark.parametrize("stages", cases(1, rest=[2]))
def test_a_receiver_with_most_of_its_pool_in_quarantine_restarts_its_engine(cluster, servers, tiny, colocated, stages):
    decode = servers.start("decode", model=tiny, threads=1, pp_size=stages, max_total_tokens=LONG + 100).wait()
    engine, request = decode.processes()[1], in_room(body(prompt(LONG, 3)), cluster.prefill, 7)
    legs = [in_background(worker.post, "/generate", request) for worker in (cluster.prefill, decode)]
    wait_for(lambda: cluster.prefill.metric("pool_held_tokens") > 0)
    with cluster.prefill.frozen():
        wait_for(lambda: not engine.is_running())
    assert [leg.result().status_code for leg in legs] == [503, 503]
    decode.wait().wait_idle()
    request = in_room(body(prompt(33)), cluster.prefill, 8)
    _, result = at_once(lambda worker: worker.generate(request), [cluster.prefill, decode])
    assert (answer(result), len(decode.processes())) == (answer(colocated.generate(request)), 1 + stages)
