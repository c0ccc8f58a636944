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
def cluster(module_servers, tiny, tmp_path_factory):
    cluster = FailoverCluster(module_servers, tmp_path_factory.mktemp("faults"))
    flags = {"model": tiny, "threads": 1, "launcher": cluster.launcher, "served_model_name": "one"}
    cluster.prefill = module_servers.start("prefill", **flags)
    cluster.decode = module_servers.start("decode", max_running_requests=2, max_queued_requests=4, **flags)
    return cluster


@pytest.fixture
def pair(cluster):
    cluster.use(cluster.prefill, cluster.decode)
    yield ("--prefill", cluster.prefill.url, "--decode", cluster.decode.url)
    cluster.wait_idle()


def queue(cluster, post, contents, count):
    """One after the other, behind two that fill the decode worker. Returns futures, and the order in which they end."""
    ended = []

    def ask(number):
        response = post("/generate", contents[number])
        ended.append(number)
        return response

    cluster.begin([partial(post, "/generate", body(prompt(9, seed), 25)) for seed in range(2)], cluster.decode)
    futures = []
    for number in range(len(contents)):
        futures.append(in_background(ask, number))
        wait_for(lambda: count() >= len(futures) or futures[-1].done())
    return futures, ended


def test_a_full_balancer_answers_429_and_serves_its_queue_by_priority(cluster, pair, servers):
    lb = servers.start("lb", *pair, max_concurrent_requests=2, queue_size=3).wait()
    contents = [body(prompt(9), 5) | {"priority": priority} for priority in (0, 0, 9, 0)]
    with cluster.slow():
        futures, ended = queue(cluster, lb.post, contents, partial(lb.metric, "lb_queued_requests"))
        assert [future.result().status_code for future in futures] == [200, 200, 200, 429]
    assert (int(futures[3].result().headers["retry-after"]) >= 1, ended[0], ended[-1]) == (True, 3, 1)


def test_a_full_worker_answers_429_and_serves_its_queue_by_priority(cluster, pair):
    def alone(path, content):
        return http.post(cluster.decode.url + path, json=content, headers={"x-pdserve-alone": "1"})

    contents = [body(prompt(9), 5) | {"priority": priority} for priority in (-1, 0, 0, 9, 9)]
    with cluster.slow():
        futures, ended = queue(cluster, alone, contents, partial(cluster.decode.metric, "waiting_requests"))
        assert [future.result().status_code for future in futures] == [200] * 4 + [429]
    assert (futures[4].result().headers["retry-after"], ended[0], 3 in ended[1:3], 0 in ended[3:]) == (
        "1",
        4,
        True,
        True,
    )


def test_a_prompt_with_few_uncached_tokens_is_computed_where_it_is_decoded(cluster, pair, servers, colocated):
    lb, stem = servers.start("lb", *pair, local_prefill_below=40).wait(), prompt(160, "stem")

    def computed(*prompts):
        before, request = [worker.metric("prefill_tokens_total") for worker in cluster.workers], body(list(prompts))
        assert list(map(answer, lb.generate(request))) == list(map(answer, colocated.generate(request)))
        cluster.wait_idle()
        return [
            worker.metric("prefill_tokens_total") - old for worker, old in zip(cluster.workers, before, strict=True)
        ]

    assert [computed(prompt(39, "a")), computed(prompt(40, "b")), computed(stem)] == [[0, 39], [40, 0], [160, 0]]
    assert [computed(stem + prompt(39, "c")), computed(stem + prompt(40, "d"))] == [[0, 39], [40, 0]]
    assert computed(prompt(5, "e"), prompt(50, "f")) == [50, 5]
    assert lb.metric("lb_retries_total") == 0


def test_a_client_that_leaves_between_the_grant_and_the_first_write_leaves_nothing(cluster, pair):
    before = cluster.total("generated_tokens_total")
    with cluster.slow(1), leaving_client(cluster.lb, body(prompt(200, "leaves"))):
        wait_for(lambda: cluster.decode.metric("pool_held_tokens") >= 200)
    cluster.wait_idle()
    assert cluster.total("generated_tokens_total") == before


def test_many_bad_requests_take_no_worker_out(cluster, pair):
    bad = [b"{", {"text": ""}, body([10**6]), body("a", 10**6), body("a", regex="("), body("a") | {"priority": "x"}]
    before = cluster.lb.log
    assert set(at_once(lambda content: cluster.lb.post("/generate", content).status_code, bad * 20)) == {400}
    assert (cluster.lb.log, len(cluster.healthy())) == (before, 2)


def test_balancers_share_workers_and_one_that_drains_finishes_its_requests(cluster, pair, servers, colocated):
    other, request = servers.start("lb", *pair).wait(), body(prompt(50), 30)
    with cluster.slow():
        futures = cluster.begin([partial(lb.generate, request) for lb in (cluster.lb, other)], cluster.decode)
        other.process.terminate()
        wait_for(lambda: other.get("/readiness").status_code == 503)
        assert other.post("/generate", request).status_code == 503
    assert [answer(future.result()) for future in futures] == [answer(colocated.generate(request))] * 2
    assert other.process.wait(30) == 0


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("newer"), "llama", tokenizer=True, seed=1, max_position_embeddings=16384)


def test_models_and_versions_of_their_weights_are_never_mixed(cluster, pair, servers, newer, colocated):
    other, updated = (servers.start("decode", model=newer, threads=1, served_model_name=n) for n in ("two", "one"))
    request = body(prompt(50), 30)
    cluster.use(cluster.prefill, cluster.decode, other)
    assert {model["id"] for model in cluster.lb.get("/v1/models").json()["data"]} == {"one", "two"}
    old, new = (answer(cluster.lb.generate(request | {"model": name})) for name in ("one", "two"))
    assert old == answer(colocated.generate(request)) != new
    assert cluster.lb.post("/generate", request | {"model": "three"}).status_code == 404

    cluster.use(cluster.prefill, cluster.decode, updated)
    answers = [answer(cluster.lb.generate(request)) for _ in range(12)]
    assert all(each in (old, new) for each in answers) and new in answers
    for response in at_once(lambda _: both_legs(request, cluster.prefill, updated), range(4)):  # neither leg waits
        assert (response.status_code, "they differ in weights" in response.text) == (409, True)

    cluster.use(cluster.prefill, cluster.decode)
    with cluster.slow():
        (future,) = cluster.begin([partial(cluster.lb.generate, request)], cluster.decode)
        cluster.use(cluster.prefill, cluster.decode, updated)
        assert cluster.decode.kill(signal.SIGTERM) == 0
    assert (answer(future.result()), updated.metric("moved_in_total")) == (old, 0)


@pytest.mark.matrix
def test_a_request_that_kills_workers_does_not_get_them_all(cluster, servers, tiny, colocated):
    flags = {"model": tiny, "threads": 1, "launcher": cluster.launcher, "served_model_name": "one"}
    cluster.use(cluster.prefill, cluster.decode, *(servers.start(role, **flags) for role in ("prefill", "decode")))
    (cluster.folder / "poison").write_text("255")
    try:
        assert cluster.lb.post("/generate", body([1, 255, 2])).status_code in (502, 503)
    finally:
        (cluster.folder / "poison").unlink()
    assert answer(cluster.lb.generate(body("a"))) == answer(colocated.generate(body("a")))


def test_only_holders_of_the_cluster_key_act_on_the_cluster(servers, tiny, tmp_path):
    (file := tmp_path / "key").write_text(KEY)
    lb = servers.start("lb", cluster_key_file=file, api_key="client")
    worker = servers.start("decode", model=tiny, threads=1, cluster_key_file=file, api_key="client", lb_url=lb.url)
    assert len(lb.wait().generate(body("a"))["output_ids"]) == 8
    (entry,) = lb.get("/workers").json()["workers"]
    actions = [
        ("POST", f"{lb.url}/register", {"mode": "decode", "registry_url": worker.url}),
        *(("POST", f"{server.url}/flush_cache", None) for server in (lb, worker)),
        *(("POST", f"{server.url}/abort_request", {"abort_all": True}) for server in (lb, worker)),
        ("POST", f"{worker.url}/start_profile", {"output_dir": str(tmp_path), "start_step": 100}),  # it never begins
        ("POST", f"{worker.url}/stop_profile", None),
        ("DELETE", f"{lb.url}/workers/{entry['id']}", None),
        ("POST", f"{worker.url}/drain", None),
    ]
    for method, url, content in actions:
        keys = [{}, *({"authorization": f"Bearer {key}"} for key in ("client", KEY[1:], KEY))]
        *refused, admitted = (http.request(method, url, json=content, headers=key).status_code for key in keys)
        assert (refused, admitted in (200, 202)) == ([401] * 3, True), url
    assert worker.process.wait(30) == 0


@pytest.mark.matrix
@pytest.mark.parametrize("told", [0, 1])
def test_a_worker_of_two_nodes_drains_whichever_is_told(cluster, servers, tiny, colocated, told):
    flags = {"model": tiny, "threads": 1, "launcher": cluster.launcher, "served_model_name": "one", "pp_size": 2}
    flags |= {"nnodes": 2, "dist_init_addr": f"127.0.0.1:{free_port()}"}
    nodes, request = [servers.start("decode", node_rank=rank, **flags) for rank in range(2)], body(prompt(50), 40)
    cluster.use(cluster.prefill, nodes[0])
    before = cluster.prefill.metric("moved_in_total")
    with cluster.slow():
        (future,) = cluster.begin([partial(cluster.lb.generate, request)], nodes[0])
        nodes[told].wait().process.terminate()
        assert [node.process.wait(30) for node in nodes] == [0, 0]
    assert answer(future.result()) == answer(colocated.generate(request))
    assert cluster.prefill.metric("moved_in_total") == before + 1
