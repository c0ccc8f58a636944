"""How workers find each other, and when they refuse to."""

import json
import os
import shutil
import signal
import socket

import pytest

from tests.support.backends import flags_for
from tests.support.cluster import (
    answer,
    at_once,
    body,
    both_legs,
    free_port,
    in_background,
    in_room,
    wait_for,
    with_variables,
)
from tests.support.hosts import NEAR, two_hosts
from tests.support.models import prompt, save_tiny
from tests.support.needs import cases, need_backend


def test_workers_register_with_a_balancer_that_starts_later_or_again(servers, tiny, colocated):
    port, request = free_port(), body(prompt(40))
    for role in ("decode", "prefill"):
        servers.start(role, model=tiny, threads=1, lb_url=f"http://127.0.0.1:{port}/", port=0, bootstrap_port=0)
    lb = servers.start("lb", port=port, strict_roles=True)
    wait_for(lambda: len(lb.get("/get_load").json()) == 2)
    assert answer(lb.generate(request)) == answer(colocated.generate(request))  # waits for them to load
    assert lb.kill(signal.SIGTERM) == 0
    lb.start()
    assert answer(lb.wait().generate(request)) == answer(colocated.generate(request))
    assert len(lb.get("/get_load").json()) == 2


def test_an_empty_balancer_is_alive_and_checks_what_registers(servers, colocated):
    lb = servers.start("lb", strict_roles=True)
    wait_for(lambda: lb.get("/health").status_code == 200)
    assert "no prefill worker is available (none is registered)" in lb.post("/generate", body("a")).text
    good = {"mode": "prefill", "registry_url": colocated.url, "bootstrap_port": 8998}
    for changes in ({"mode": "both"}, {"registry_url": "nonsense"}, {"bootstrap_port": 0}, {"mode": "decode"}):
        assert lb.post("/register", good | changes).status_code == 400
    assert lb.post("/register", good).status_code == 200
    wait_for(lambda: "it is a colocated worker" in lb.get("/readiness").text)
    lb.post("/register", good | {"registry_url": lb.url})
    wait_for(lambda: "it is a load balancer" in lb.get("/readiness").text)


def assert_refused(cluster, field):
    """By the balancer, which knows their fingerprints, and by the workers themselves."""
    wait_for(lambda: cluster.lb.log.count("is up") == 2)
    for response in (cluster.lb.post("/generate", body("a")), both_legs(body("a"), cluster.prefill, cluster.decode)):
        assert (response.status_code, f"{field} (" in response.text) == (409, True), response.text


def test_workers_with_different_weights_refuse_to_pair_and_a_lone_leg_ends_at_its_deadline(servers, tiny, tmp_path):
    other = save_tiny(tmp_path, "llama", tokenizer=True, seed=1, max_position_embeddings=16384)
    cluster = servers.cluster(
        tiny, decode={"model": other}, prefill={"request_timeout": 3}, served_model_name="m", ready=False
    )
    assert_refused(cluster, "weights")

    response = cluster.prefill.post("/generate", in_room(body("a"), cluster.prefill, 1))
    assert (response.status_code, "did both workers get the request?" in response.text) == (504, True)

    bootstrap = f"http://127.0.0.1:{cluster.prefill.flags['bootstrap_port']}"
    cluster.lb.post("/register", {"mode": "prefill", "registry_url": bootstrap})
    wait_for(lambda: "it is a bootstrap server" in cluster.lb.log)

    for port, cause in ((free_port(), "cannot pair"), (cluster.prefill.flags["port"], "not a bootstrap port")):
        assert (
            cause
            in cluster.decode.post("/generate", in_room(body("a"), cluster.prefill, 2) | {"bootstrap_port": port}).text
        )
    cluster.wait_idle()


@pytest.mark.matrix
def test_a_lone_decode_leg_ends_at_its_deadline_and_a_prompt_too_long_for_prefill_at_once(servers, tiny):
    cluster = servers.cluster(tiny, prefill={"max_total_tokens": 256}, decode={"request_timeout": 2})
    response = cluster.decode.post("/generate", in_room(body("a"), cluster.prefill, 1))
    assert (response.status_code, "did both workers get the request?" in response.text) == (504, True)
    request = body(prompt(300), stream=True)
    for response in (cluster.lb.post("/generate", request), both_legs(request, cluster.prefill, cluster.decode)):
        assert (response.status_code, "the prefill worker's pool" in response.text) == (400, True), response.text
    assert cluster.decode.metric("generated_tokens_total") == 0
    cluster.wait_idle()


@pytest.mark.matrix
@pytest.mark.parametrize("field", ["tokenizer", "rope_parameters"])
def test_workers_that_differ_only_in_a_setting_refuse_to_pair(servers, tiny, tmp_path, field):
    other = shutil.copytree(tiny, tmp_path / "other")
    file = other / ("tokenizer.json" if field == "tokenizer" else "config.json")
    content = json.loads(file.read_text())
    if field == "tokenizer":
        vocab = content["model"]["vocab"]
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    else:
        content[field]["rope_theta"] *= 2
    file.write_text(json.dumps(content))
    assert_refused(cluster := servers.cluster(tiny, decode={"model": other}, served_model_name="m", ready=False), field)
    cluster.wait_idle()


def test_the_fake_backend_runs_each_role_alone(servers, tiny):
    cluster = servers.cluster(tiny, transfer_backend="fake")
    counts = [
        len(server.generate(body(prompt(50)))["output_ids"]) for server in (cluster.prefill, cluster.decode, cluster.lb)
    ]
    assert counts == [1, 8, 8]
    marked = body(prompt(50)) | {"bootstrap_host": "2.2.2.2", "bootstrap_room": 0}
    for worker, count in ((cluster.prefill, 1), (cluster.decode, 8)):
        assert [len(result["output_ids"]) for result in at_once(worker.generate, [marked] * 32)] == [count] * 32
    assert cluster.decode.metric("prefill_tokens_total") == cluster.decode.metric("pool_evictable_tokens") == 0
    assert "meaningless" in cluster.decode.log
    cluster.wait_idle()


@pytest.mark.matrix
@pytest.mark.parametrize("backend", cases("tcp", rest=["shm", "mooncake", "nixl"]))
def test_a_cluster_runs_on_ipv6(servers, tiny, colocated, backend):
    need_backend(backend)
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    prefill, decode = (servers.start(r, model=tiny, host="::1", **flags_for(backend)) for r in ("prefill", "decode"))
    ports = ("--prefill-bootstrap-ports", prefill.flags["bootstrap_port"])
    lb = servers.start("lb", "--prefill", prefill.url, *ports, "--decode", decode.url, host="::1", strict_roles=True)
    request = body("six")
    assert answer(lb.wait().generate(request)) == answer(colocated.generate(request))


@pytest.mark.parametrize("backend", cases(rest=["auto", "mooncake", "nixl"]))
def test_a_pair_on_two_hosts_works_and_says_over_what(servers, tiny, colocated, backend):
    need_backend(backend)
    request, keyed = body(prompt(300)), with_variables(PDSERVE_CLUSTER_KEY="k" * 32)
    expected = answer(colocated.generate(request))
    with two_hosts() as elsewhere:
        lb = servers.start("lb", host=NEAR, strict_roles=True, launcher=keyed)
        workers = [
            servers.start(
                role,
                model=tiny,
                threads=1,
                host="0.0.0.0",
                lb_url=lb.url,
                launcher=[*host, *keyed],
                **flags_for(backend),
            )
            for role, host in (("prefill", []), ("decode", elsewhere))
        ]
        wait_for(lambda: lb.log.count("is up") == 2, 180)
        assert answer(lb.generate(request)) == expected
    assert all(f"over {backend.replace('auto', 'tcp')}" in worker.log for worker in workers)


def test_up_gives_each_worker_its_cores_and_leaves_nothing_on_ctrl_c(servers, tiny, colocated):
    up = servers.start("up", model=tiny).wait()
    first, second = (set(worker.cpu_affinity()) for worker in up.processes()[0].children())
    assert first.isdisjoint(second) or "must share" in up.log
    assert len(up.processes()) == 5
    up.generate(body("a"))
    for worker in up.processes()[0].children():
        (engine,), own = worker.children(), set(worker.cpu_affinity())
        threads = sorted(engine.threads(), key=lambda thread: thread.id)
        assert os.sched_getaffinity(threads[0].id) == os.sched_getaffinity(0)  # it starts the links' threads
        assert own in [os.sched_getaffinity(thread.id) for thread in threads]
    endless = in_background(up.post, "/generate", body("a", 16000))
    wait_for(lambda: any(entry["num_reqs"] for entry in up.get("/get_load").json()))
    assert up.kill(signal.SIGINT) == 0
    assert "stopping" in endless.result().text


@pytest.mark.matrix
def test_up_runs_several_workers_of_each_role_and_none_outlives_its_sigkill(servers, tiny, colocated):
    up, bodies = servers.start("up", model=tiny, prefill=2, decode=2).wait(), [body(prompt(60, s)) for s in range(16)]
    assert list(map(answer, at_once(up.generate, bodies))) == [answer(colocated.generate(b)) for b in bodies]
    assert sorted(entry["role"] for entry in up.get("/get_load").json()) == ["decode"] * 2 + ["prefill"] * 2
    assert up.kill(signal.SIGKILL) == -signal.SIGKILL


def test_a_folder_without_a_tokenizer_serves_token_ids_on_the_reference_kernels(servers, tmp_path):
    server = servers.start("serve", model=save_tiny(tmp_path, "qwen2"), attention_backend="reference").wait()
    assert len(server.generate(body([1, 2, 3]))["output_ids"]) == 8
    assert "no tokenizer" in server.post("/generate", body("text")).text
    assert "reference kernels" in server.log
