"""Signals and the cluster key, on real `lb` and `up` processes."""

import contextlib
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.cluster import Servers, body, events, http, in_background, wait_for, with_variables

KEY = "k" * 32


@pytest.fixture
def held():
    """URLs of a worker for each role, an event for a request's arrival, and one that lets them answer."""
    arrived, release = threading.Event(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-length", "2")
            self.send_header("connection", "close")
            self.end_headers()
            self.wfile.write(b"{}")

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            arrived.set()
            release.wait(60)
            with contextlib.suppress(ConnectionError):  # the balancer may have stopped
                self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield [f"http://127.0.0.1:{server.server_port}/{role}" for role in ("p", "d")], arrived, release
        release.set()
        server.shutdown()


@pytest.mark.parametrize(("then", "status"), [(None, 200), (signal.SIGTERM, 503), (signal.SIGINT, 503)])
def test_sigterm_lets_the_balancers_requests_finish_unless_another_signal_follows(held, then, status):
    (prefill, decode), arrived, release = held
    with Servers() as servers:
        balancer = servers.start("lb", "--prefill", prefill, "--decode", decode).wait()
        request = in_background(balancer.post, "/generate", {})
        assert arrived.wait(30)
        balancer.process.terminate()
        wait_for(lambda: balancer.get("/readiness").status_code == 503)
        assert balancer.post("/generate", {}).status_code == 503
        balancer.process.send_signal(then) if then else release.set()
        assert (request.result(30).status_code, balancer.process.wait(30)) == (status, 0)


def test_the_balancer_reads_the_cluster_key_from_a_file(tmp_path):
    (path := tmp_path / "key").write_text(KEY + "\n")
    with Servers() as servers:
        balancer = servers.start("lb", cluster_key_file=path)
        wait_for(lambda: balancer.get("/liveness"))
        shown = ({}, {"authorization": f"Bearer {KEY}"})
        assert [balancer.get("/flush_cache", headers=headers).status_code for headers in shown] == [401, 200]


@pytest.mark.matrix
def test_up_with_a_cluster_key_finishes_a_stream_after_sigterm_and_leaves_no_worker(tiny):
    with Servers() as servers:
        up = servers.start("up", model=tiny, launcher=with_variables(PDSERVE_CLUSTER_KEY=KEY)).wait()
        shown = ({}, {"authorization": f"Bearer {KEY}"})
        assert [http.post(f"{up.url}/flush_cache", headers=headers).status_code for headers in shown] == [401, 200]
        with up.stream("/generate", body("hi", 200, stream=True)) as response:
            next(stream := events(response))
            stopped = in_background(up.kill, signal.SIGTERM)
            *_, last, done = stream
        assert (len(last["output_ids"]), done, stopped.result(60)) == (200, "[DONE]", 0)


@pytest.mark.matrix
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_up_ends_quietly_while_its_workers_are_starting(tiny, number):
    with Servers() as servers:
        up = servers.start("up", model=tiny)
        wait_for(lambda: len(up.processes()) > 2)
        assert up.kill(number) == 0
