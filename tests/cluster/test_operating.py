"""Overload, keys, several models and balancers, and requests that do harm."""

import signal
from functools import partial

import pytest

from tests.support.cluster import (
    answer,
    at_once,
    body,
    both_legs,
    free_port,
    http,
    in_background,
    leaving_client,
    wait_for,
)
from tests.support.failover import FailoverCluster
from tests.support.models import prompt, save_tiny

KEY = "k" * 32


@pytest.fixture(scope="module")
def fleet(module_servers, tiny, tmp_path_factory):
    fleet = FailoverCluster(module_servers, tmp_path_factory.mktemp("faults"))
    flags = {"model": tiny, "threads": 1, "launcher": fleet.launcher, "served_model_name": "one"}
    fleet.prefill = module_servers.start("prefill", **flags)
    fleet.decode = module_servers.start("decode", max_running_requests=2, max_queued_requests=4, **flags)
    return fleet


@pytest.fixture
def pair(fleet):
    fleet.use(fleet.prefill, fleet.decode)
    yield ("--prefill", fleet.prefill.url, "--decode", fleet.decode.url)
    fleet.wait_idle()


def queue(fleet, post, contents, count):
    """One after the other, behind two that fill the decode worker. Returns futures, and the order in which they end."""
    ended = []

    def ask(number):
        response = post("/generate", contents[number])
        ended.append(number)
        return response

    fleet.begin([partial(post, "/generate", body(prompt(9, seed), 25)) for seed in range(2)], fleet.decode)
    futures = []
    for number in range(len(contents)):
        futures.append(in_background(ask, number))
        wait_for(lambda: count() >= len(futures) or futures[-1].done())
    return futures, ended


def test_a_full_balancer_answers_429_and_serves_its_queue_by_priority(fleet, pair, servers):
    lb = servers.start("lb", *pair, max_concurrent_requests=2, queue_size=3).wait()
    contents = [body(prompt(9), 5) | {"priority": priority} for priority in (0, 0, 9, 0)]
    with fleet.slow():
        futures, ended = queue(fleet, lb.post, contents, partial(lb.metric, "lb_queued_requests"))
        assert [future.result().status_code for future in futures] == [200, 200, 200, 429]
    assert (int(futures[3].result().headers["retry-after"]) >= 1, ended[0], ended[-1]) == (True, 3, 1)


def test_a_full_worker_answers_429_and_serves_its_queue_by_priority(fleet, pair):
    def alone(path, content):
        return http.post(fleet.decode.url + path, json=content, headers={"x-pdserve-alone": "1"})

    contents = [body(prompt(9), 5) | {"priority": priority} for priority in (-1, 0, 0, 9, 9)]
    with fleet.slow():
        futures, ended = queue(fleet, alone, contents, partial(fleet.decode.metric, "waiting_requests"))
        assert [future.result().status_code for future in futures] == [200] * 4 + [429]
    assert (futures[4].result().headers["retry-after"], ended[0], 3 in ended[1:3], 0 in ended[3:]) == (
        "1",
        4,
        True,
        True,
    )


def test_a_prompt_with_few_uncached_tokens_is_computed_where_it_is_decoded(fleet, pair, servers, colocated):
    lb, stem = servers.start("lb", *pair, local_prefill_below=40).wait(), prompt(160, "stem")

    def computed(*prompts):
        before, request = [worker.metric("prefill_tokens_total") for worker in fleet.workers], body(list(prompts))
        assert list(map(answer, lb.generate(request))) == list(map(answer, colocated.generate(request)))
        fleet.wait_idle()
        return [worker.metric("prefill_tokens_total") - old for worker, old in zip(fleet.workers, before, strict=True)]

    assert [computed(prompt(39, "a")), computed(prompt(40, "b")), computed(stem)] == [[0, 39], [40, 0], [160, 0]]
    assert [computed(stem + prompt(39, "c")), computed(stem + prompt(40, "d"))] == [[0, 39], [40, 0]]
    assert computed(prompt(5, "e"), prompt(50, "f")) == [50, 5]
    assert lb.metric("lb_retries_total") == 0


def test_a_client_that_leaves_between_the_grant_and_the_first_write_leaves_nothing(fleet, pair):
    before = fleet.total("generated_tokens_total")
    with fleet.slow(1), leaving_client(fleet.lb, body(prompt(200, "leaves"))):
        wait_for(lambda: fleet.decode.metric("pool_held_tokens") >= 200)
    fleet.wait_idle()
    assert fleet.total("generated_tokens_total") == before


def test_many_bad_requests_take_no_worker_out(fleet, pair):
    bad = [b"{", {"text": ""}, body([10**6]), body("a", 10**6), body("a", regex="("), body("a") | {"priority": "x"}]
    before = fleet.lb.log
    assert set(at_once(lambda content: fleet.lb.post("/generate", content).status_code, bad * 20)) == {400}
    assert (fleet.lb.log, len(fleet.healthy())) == (before, 2)


def test_balancers_share_workers_and_one_that_drains_finishes_its_requests(fleet, pair, servers, colocated):
    other, request = servers.start("lb", *pair).wait(), body(prompt(50), 30)
    with fleet.slow():
        futures = fleet.begin([partial(lb.generate, request) for lb in (fleet.lb, other)], fleet.decode)
        other.process.terminate()
        wait_for(lambda: other.get("/readiness").status_code == 503)
        assert other.post("/generate", request).status_code == 503
    assert [answer(future.result()) for future in futures] == [answer(colocated.generate(request))] * 2
    assert other.process.wait(30) == 0


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("newer"), "llama", tokenizer=True, seed=1, max_position_embeddings=16384)


def test_models_and_versions_of_their_weights_are_never_mixed(fleet, pair, servers, newer, colocated):
    other, updated = (servers.start("decode", model=newer, threads=1, served_model_name=n) for n in ("two", "one"))
    request = body(prompt(50), 30)
    fleet.use(fleet.prefill, fleet.decode, other)
    assert {model["id"] for model in fleet.lb.get("/v1/models").json()["data"]} == {"one", "two"}
    old, new = (answer(fleet.lb.generate(request | {"model": name})) for name in ("one", "two"))
    assert old == answer(colocated.generate(request)) != new
    assert fleet.lb.post("/generate", request | {"model": "three"}).status_code == 404

    fleet.use(fleet.prefill, fleet.decode, updated)
    answers = [answer(fleet.lb.generate(request)) for _ in range(12)]
    assert all(each in (old, new) for each in answers) and new in answers
    for response in at_once(lambda _: both_legs(request, fleet.prefill, updated), range(4)):  # neither leg waits
        assert (response.status_code, "they differ in weights" in response.text) == (409, True)

    fleet.use(fleet.prefill, fleet.decode)
    with fleet.slow():
        (future,) = fleet.begin([partial(fleet.lb.generate, request)], fleet.decode)
        fleet.use(fleet.prefill, fleet.decode, updated)
        assert fleet.decode.kill(signal.SIGTERM) == 0
    assert (answer(future.result()), updated.metric("moved_in_total")) == (old, 0)


@pytest.mark.matrix
def test_a_request_that_kills_workers_does_not_get_them_all(fleet, servers, tiny, colocated):
    flags = {"model": tiny, "threads": 1, "launcher": fleet.launcher, "served_model_name": "one"}
    fleet.use(fleet.prefill, fleet.decode, *(servers.start(role, **flags) for role in ("prefill", "decode")))
    (fleet.folder / "poison").write_text("255")
    try:
        assert fleet.lb.post("/generate", body([1, 255, 2])).status_code in (502, 503)
    finally:
        (fleet.folder / "poison").unlink()
    assert answer(fleet.lb.generate(body("a"))) == answer(colocated.generate(body("a")))


def test_only_holders_of_the_cluster_key_act_on_the_cluster(servers, tiny, tmp_path):
    (file := tmp_path / "key").write_text(KEY)
    lb = servers.start("lb", cluster_key_file=file, api_key="client")
    worker = servers.start("decode", model=tiny, threads=1, cluster_key_file=file, api_key="client", lb_url=lb.url)
    assert len(lb.wait().generate(body("a"))["output_ids"]) == 8
    (entry,) = lb.get("/workers").json()["workers"]
    deeds = [
        ("POST", f"{lb.url}/register", {"mode": "decode", "registry_url": worker.url}),
        *(("POST", f"{server.url}/flush_cache", None) for server in (lb, worker)),
        *(("POST", f"{server.url}/abort_request", {"abort_all": True}) for server in (lb, worker)),
        ("POST", f"{worker.url}/start_profile", {"output_dir": str(tmp_path)}),
        ("POST", f"{worker.url}/stop_profile", None),
        ("DELETE", f"{lb.url}/workers/{entry['id']}", None),
        ("POST", f"{worker.url}/drain", None),
    ]
    for method, url, content in deeds:
        keys = [{}, *({"authorization": f"Bearer {key}"} for key in ("client", KEY[1:], KEY))]
        *refused, admitted = (http.request(method, url, json=content, headers=key).status_code for key in keys)
        assert (refused, admitted in (200, 202)) == ([401] * 3, True), url
    assert worker.process.wait(30) == 0


@pytest.mark.matrix
@pytest.mark.parametrize("told", [0, 1])
def test_a_worker_of_two_nodes_drains_whichever_is_told(fleet, servers, tiny, colocated, told):
    flags = {"model": tiny, "threads": 1, "launcher": fleet.launcher, "served_model_name": "one", "pp_size": 2}
    flags |= {"nnodes": 2, "dist_init_addr": f"127.0.0.1:{free_port()}"}
    nodes, request = [servers.start("decode", node_rank=rank, **flags) for rank in range(2)], body(prompt(50), 40)
    fleet.use(fleet.prefill, nodes[0])
    before = fleet.prefill.metric("moved_in_total")
    with fleet.slow():
        (future,) = fleet.begin([partial(fleet.lb.generate, request)], nodes[0])
        nodes[told].wait().process.terminate()
        assert [node.process.wait(30) for node in nodes] == [0, 0]
    assert answer(future.result()) == answer(colocated.generate(request))
    assert fleet.prefill.metric("moved_in_total") == before + 1
