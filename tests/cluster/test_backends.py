"""A whole cluster with a key over each backend, and the faults whose outcome depends on the backend."""

import contextlib
import itertools
import random
import subprocess
import time

import psutil
import pytest

from tests.support.backends import MOVING, flags_for, injection, private_network
from tests.support.cluster import (
    Cluster,
    Servers,
    answer,
    at_once,
    body,
    both_legs,
    in_background,
    in_room,
    leaving_client,
    wait_for,
    with_variables,
)
from tests.support.models import prompt
from tests.support.needs import cases, need, need_backend

POOL = 4096
TOKEN_BYTES = 3 * 2 * 2 * 12 * 2
LOOPBACK = ["dev", "lo", "root"]
LOSS = "no heartbeat for 4 s\n"  # of a peer. The line of a request that fails with it goes on.
fresh = itertools.count(1000)  # seeds of prompts that no cache has seen


@pytest.fixture(scope="module")
def isolated():
    """Mooncake's ports have no authentication."""
    with private_network() as private:
        yield private


@pytest.fixture(scope="module")
def oracle(isolated, tiny):
    with Servers() as servers:
        server = servers.start("serve", model=tiny, threads=1).wait()
        yield lambda request: answer(server.generate(request))


class BackendCluster(Cluster):
    """The balancer knows `prefill`, which has the faults. `other` is a healthy prefill worker."""

    def __init__(self, servers, backend, model, folder, *, quarantine=True):
        need_backend(backend)
        self.backend, self.faults = backend, folder / "sender"
        variables = injection(folder) | {"PDSERVE_CLUSTER_KEY": "k" * 32}
        for name in ("sender", "receiver"):
            (folder / name).mkdir()
        if not quarantine:
            (folder / "receiver/no-quarantine").touch()
        common = {"model": model, "threads": 1, "max_total_tokens": POOL} | flags_for(backend)
        sending = {"launcher": with_variables(**variables, FAULTS=self.faults), "chunked_prefill_size": POOL}
        self.other = servers.start("prefill", launcher=with_variables(**variables), page_size=8, **common)
        super().__init__(
            servers,
            servers.start("prefill", **sending, **common),
            servers.start("decode", launcher=with_variables(**variables, FAULTS=folder / "receiver"), **common),
        )
        for worker in (self.other.wait(), self.prefill):  # pairs them, and leaves old state in every page
            assert both_legs(body(prompt(POOL - 10, next(fresh))), worker, self.decode).status_code == 200

    def through_other(self, request):
        response = both_legs(request, self.other, self.decode)
        assert response.status_code == 200, response.text
        return answer(response.json())

    @contextlib.contextmanager
    def holding(self):
        """Yields a function that waits until a write is held up."""
        (self.faults / "holding").unlink(missing_ok=True)
        (self.faults / "hold").touch()
        try:
            yield lambda: wait_for((self.faults / "holding").exists)
        finally:
            (self.faults / "hold").unlink()


@pytest.fixture(scope="module", params=MOVING)
def started(request, isolated, oracle, tiny, tmp_path_factory):
    with Servers() as servers:
        yield BackendCluster(servers, request.param, tiny, tmp_path_factory.mktemp(request.param))


def quick_on(*backends):
    """`make test` runs the test on these backends, and `make test-all` on the others too."""
    marked = [name if name in backends else pytest.param(name, marks=pytest.mark.matrix) for name in MOVING]
    return pytest.mark.parametrize("started", marked, indirect=True, scope="module")


@pytest.fixture
def rig(started, oracle):
    """Whatever a test does, it ends clean, and the next request is exact."""
    yield started
    started.recover()
    request = body(prompt(70, next(fresh)))
    assert answer(started.generate(request)) == oracle(request)
    assert started.through_other(request) == oracle(request)
    assert started.decode.metric("prefill_tokens_total") == 0
    slots = 8 << 20 if started.backend in ("mooncake", "nixl") else 0  # for each live link, and for no other
    wait_for(lambda: [w.metric("staging_bytes") for w in (started.prefill, started.decode)] == [slots, 2 * slots])


def test_answers_are_exact_between_equal_and_unequal_pages(rig, oracle):
    bodies = [body(prompt(length, next(fresh)), 20, temperature=1, sampling_seed=3) for length in (1, 15, 16, 17, 900)]
    results = at_once(rig.generate, bodies)
    assert list(map(answer, results)) == list(map(oracle, bodies))
    assert {result["meta_info"]["timings"]["transfer_backend"] for result in results} == {rig.backend}
    bodies = [body(prompt(length, next(fresh))) for length in (7, 8, 9, 1100)]
    assert at_once(rig.through_other, bodies) == list(map(oracle, bodies))


@quick_on("nixl")
def test_each_layer_is_a_write_of_its_own(rig):
    (rig.faults / "batches").unlink()
    rig.generate(body(prompt(3000, next(fresh))))
    assert (rig.faults / "batches").read_text().split() == [str(3000 * TOKEN_BYTES // 3)] * 3


@quick_on("tcp")
def test_a_later_turn_of_a_chat_sends_only_what_decode_lacks(rig, oracle):
    history = []
    for _ in range(5):
        said = prompt(45, next(fresh))
        result = rig.generate(request := body(history + said, 30))
        assert answer(result) == oracle(request)
        assert result["meta_info"]["timings"]["transfer_bytes"] <= (len(said) + 16) * TOKEN_BYTES
        history += said + result["output_ids"]


def test_nothing_listens_beyond_loopback(rig):
    bound = subprocess.check_output(["ss", "-Hltn"], text=True) if rig.backend == "mooncake" else ""
    for member in (*rig.prefill.processes(), *rig.decode.processes()):
        for listener in (one.laddr for one in member.net_connections() if one.status == psutil.CONN_LISTEN):
            assert listener.ip == "127.0.0.1" or f"%lo:{listener.port} " in bound


def late_write(rig):
    """A request is aborted while its writes are held up, and a new one arrives. Returns it once they have landed."""
    with rig.holding() as held_up:
        with leaving_client(rig.lb, body(prompt(1500, next(fresh)))):
            held_up()
        wait_for(lambda: rig.decode.metric("requests") == 0)
        rig.through_other(request := body(prompt(2000, next(fresh))))
    rig.wait_idle()
    return request  # its pages are in decode's cache, so asking again reads them


@quick_on("shm", "tcp", "nixl")
def test_late_writes_of_an_aborted_request_do_not_reach_the_next(rig, oracle):
    request = late_write(rig)
    assert rig.through_other(request) == oracle(request)


@pytest.mark.parametrize("backend", cases(rest=MOVING))
def test_without_the_quarantine_they_do(isolated, oracle, servers, tiny, tmp_path, backend):
    rig = BackendCluster(servers, backend, tiny, tmp_path, quarantine=False)
    request = late_write(rig)
    assert rig.through_other(request) != oracle(request)


@quick_on("tcp")
def test_a_stalled_link_delays_only_its_own_requests(rig, oracle):
    stalled, request = body(prompt(500, next(fresh))), body(prompt(500, next(fresh)))
    with rig.holding() as held_up:
        result = in_background(rig.generate, stalled)
        held_up()
        assert rig.through_other(request) == oracle(request)
        assert not result.done()
    assert answer(result.result()) == oracle(stalled)


@quick_on("shm", "ascend")
def test_a_flipped_byte_is_resent_and_counted(rig, oracle):
    before, request = rig.decode.metric("transfer_corruptions_total"), body(prompt(99, next(fresh)))
    (rig.faults / "flip").touch()
    assert answer(rig.generate(request)) == oracle(request)
    assert rig.decode.metric("transfer_corruptions_total") == before + 1


@quick_on("shm")
def test_a_receiver_that_wakes_after_its_sender_gave_up_and_reused_the_pages_is_not_fooled(rig, oracle):
    request = body(prompt(1500, next(fresh)))
    with contextlib.ExitStack() as asleep:
        with rig.holding() as held_up:
            response = in_background(both_legs, request, rig.prefill, rig.decode)
            held_up()
            asleep.enter_context(rig.decode.frozen())
        rig.prefill.wait_idle()
        rig.prefill.generate(body(prompt(POOL - 10, next(fresh))) | {"bootstrap_host": "2.2.2.2", "bootstrap_room": 0})
    assert response.result().status_code == 503 or answer(response.result().json()) == oracle(request)
    rig.decode.wait().wait_idle()
    assert rig.through_other(request) == oracle(request)


@quick_on("mooncake")
def test_a_sender_killed_with_a_grant_outstanding_is_fenced_and_can_come_back(rig):
    with rig.holding() as held_up:
        response = in_background(both_legs, body(prompt(500, next(fresh))), rig.prefill, rig.decode)
        held_up()
        rig.prefill.kill()
    rig.decode.wait_idle()
    assert response.exception() is not None  # the prefill leg's connection
    assert "lost the prefill worker" in rig.decode.log


@quick_on("nixl")
def test_a_receiver_killed_with_writes_in_flight_frees_its_sender_and_can_come_back(rig):
    with rig.holding() as held_up:
        response = in_background(rig.lb.post, "/generate", body(prompt(500, next(fresh))))
        held_up()
        rig.decode.kill()
    assert (response.result().status_code >= 502, "decode worker" in response.result().text) == (True, True)
    rig.prefill.wait_idle()
    wait_for(lambda: rig.prefill.metric("staging_bytes") == 0)


@quick_on("mooncake")
def test_a_crowd_in_different_orders_and_clients_that_leave_at_any_moment(rig, oracle):
    bodies = [in_room(body(prompt(1500 + room, next(fresh))), rig.prefill, room) for room in range(16)]
    legs = [(worker, request) for worker in (rig.prefill, rig.decode) for request in bodies]
    random.Random(0).shuffle(legs)
    for (worker, request), result in zip(legs, at_once(lambda leg: leg[0].generate(leg[1]), legs), strict=True):
        assert worker is rig.prefill or answer(result) == oracle(request)
    for index in range(20):
        with leaving_client(rig.lb, body(prompt(1000, next(fresh)), 300)):
            time.sleep(0.002 * index)


@quick_on()
def test_a_network_that_is_cut_for_20_seconds_bans_nobody(rig, isolated):
    need(isolated, "root and iproute2")
    losses = rig.decode.log.count(LOSS)
    with contextlib.ExitStack() as cut:
        with rig.holding() as held_up:
            cut.enter_context(leaving_client(rig.lb, body(prompt(1500, next(fresh)))))
            held_up()
            subprocess.run(
                ["tc", "qdisc", "add", *LOOPBACK, "tbf", "rate", "8bit", "burst", "1", "limit", "1"], check=True
            )
            cut.callback(subprocess.run, ["tc", "qdisc", "del", *LOOPBACK], check=True)
        time.sleep(20)
    assert rig.decode.log.count(LOSS) == losses + 2
    wait_for(lambda: rig.decode.metric("pool_quarantined_tokens") == 0)
