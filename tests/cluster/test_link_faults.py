"""Faults on the link between two workers, through a proxy in front of decode's tcp port."""

import contextlib
import random

import pytest

from tests.support.cluster import answer, at_once, body, free_port, in_background, in_room, leaving_client, wait_for
from tests.support.models import prompt
from tests.support.tcp_proxy import IN_STATE, TcpProxy


@pytest.fixture(scope="module")
def proxy():
    with TcpProxy(free_port()) as running:
        yield running


@pytest.fixture(scope="module")
def cluster(module_servers, tiny, proxy, colocated):
    decode = {"advertise_host": TcpProxy.HOST, "transfer_port": proxy.port}
    started = module_servers.cluster(
        tiny, transfer_backend="tcp", max_total_tokens=640, heartbeat_timeout=60, decode=decode
    )
    started.generate(body(prompt(630, seed=99)))  # pairs them, and leaves old state in every page
    return started


@pytest.fixture(autouse=True)
def ends_clean(cluster):
    yield
    cluster.wait_idle()
    assert cluster.decode.metric("prefill_tokens_total") == 0


def test_pages_of_an_aborted_request_are_not_reused_while_its_writes_are_held_up(cluster, proxy, colocated):
    proxy.hold()
    with leaving_client(cluster.lb, body(prompt(200, seed=1))):
        assert proxy.holding.wait(60)
    wait_for(lambda: cluster.decode.metric("pool_quarantined_tokens") == 208)
    assert cluster.decode.metric("requests") == 0
    request = body(prompt(90, seed=2), 40)
    result = in_background(cluster.generate, request)
    wait_for(lambda: cluster.decode.metric("requests") == 1)
    assert cluster.decode.metric("pool_quarantined_tokens") == 208
    proxy.flowing.set()
    assert answer(result.result()) == answer(colocated.generate(request))


@pytest.mark.parametrize("at", [1, 17, IN_STATE], ids=["length", "offset", "state"])
def test_a_flipped_byte_is_resent_and_counted(cluster, proxy, colocated, at):
    before, request = cluster.decode.metric("transfer_corruptions_total"), body(prompt(99, seed=30 + at))
    proxy.flips, proxy.flip_at = 1, at
    assert answer(cluster.generate(request)) == answer(colocated.generate(request))
    wait_for(lambda: cluster.decode.metric("transfer_corruptions_total") == before + 1)


def test_a_link_that_keeps_corrupting_is_an_error(cluster, proxy):
    proxy.flips, proxy.flip_at = 1000, IN_STATE
    # Where a read ends is a matter of timing. A flip that falls outside the state closes the link, which is a 503.
    for _ in range(4):
        response = cluster.lb.post("/generate", body(prompt(99, seed=4)))
        if response.status_code != 503:
            break
    proxy.flips = 0
    assert (response.status_code, "checksum" in response.text) == (502, True), response.text


def test_a_request_whose_link_is_cut_is_sent_again_over_a_new_one(cluster, proxy, colocated):
    request, retries = body(prompt(99, seed=5)), cluster.lb.metric("lb_retries_total")
    proxy.hold()
    result = in_background(cluster.generate, request)
    assert proxy.holding.wait(60)
    proxy.cut()
    proxy.flowing.set()
    assert answer(result.result()) == answer(colocated.generate(request))
    assert cluster.lb.metric("lb_retries_total") == retries + 1


def test_a_link_that_is_cut_while_idle_is_noticed_before_the_next_request(cluster, proxy):
    cluster.generate(body(prompt(5)))
    losses = cluster.decode.log.count("lost the prefill")
    proxy.cut()
    wait_for(lambda: cluster.decode.log.count("lost the prefill") > losses)
    assert "the link failed" in cluster.prefill.log


@pytest.mark.matrix
def test_a_crowd_that_reaches_two_small_pools_in_different_orders_is_served(cluster, colocated):
    bodies = [in_room(body(prompt(150 + room, room), 130), cluster.prefill, room) for room in range(64)]
    legs = [(worker, request) for worker in (cluster.prefill, cluster.decode) for request in bodies]
    random.Random(0).shuffle(legs)
    for (worker, request), result in zip(legs, at_once(lambda leg: leg[0].generate(leg[1]), legs), strict=True):
        if worker is cluster.decode:
            assert answer(result) == answer(colocated.generate(request))


def test_preempted_requests_resume_with_the_same_text(cluster, colocated):
    request = body([prompt(20, seed) for seed in range(6)], 400, temperature=1, sampling_seed=1)
    assert list(map(answer, cluster.generate(request))) == list(map(answer, colocated.generate(request)))
    assert cluster.decode.metric("preemptions_total") > 0
    assert cluster.decode.metric("recomputed_tokens_total") > 0


def test_a_request_that_can_never_fit_is_refused_and_blocks_nobody(cluster):
    responses = at_once(lambda b: cluster.lb.post("/generate", b), [body(prompt(600), 100), *[body(prompt(30))] * 4])
    assert [response.status_code for response in responses] == [400, 200, 200, 200, 200]
    assert "can never fit the decode worker's pool" in responses[0].text


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_client_that_leaves_while_queued_leaves_nothing(cluster, role):
    worker = getattr(cluster, role)
    with leaving_client(worker, in_room(body(prompt(40)), cluster.prefill, 1000 + len(role))):
        wait_for(lambda: worker.metric("waiting_requests") == 1)
    worker.wait_idle()


def test_clients_that_leave_at_any_moment_leave_nothing(cluster, colocated):
    for seed in range(40):
        with leaving_client(cluster.lb, body(prompt(300, seed), 300, stream=seed % 2 == 0)) as connection:
            connection.settimeout(0.0005 * (1 + seed))
            with contextlib.suppress(TimeoutError):
                connection.recv(1)
    cluster.wait_idle()
    request = body(prompt(300, 7), 20)
    assert answer(cluster.generate(request)) == answer(colocated.generate(request))
