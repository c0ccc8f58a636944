"""What web pages, in a real browser, and callers from beyond loopback can do to real servers."""

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.backends import private_network
from tests.support.browser import chromium
from tests.support.cluster import body, http, wait_for
from tests.support.needs import cases, need

PROMPT = {"prompt": "a", "max_tokens": 3, "ignore_eos": True}
READ = """async ([url, options]) => {
    try {
        const response = await fetch(url, options);
        return [response.status, await response.text()];
    } catch { return "blocked"; }
}"""
OPEN_SOCKET = """url => new Promise(done => {
    const socket = new WebSocket(url);
    socket.onopen = () => done("open");
    socket.onerror = () => done("refused");
})"""
SHOW_IMAGE = """url => new Promise(done => {
    Object.assign(new Image(), {referrerPolicy: "no-referrer", onload: done, onerror: done, src: url});
}).then(() => null)"""


@contextlib.contextmanager
def web_site(upstream=None):
    """The URL of a blank page, or of a reverse proxy that replaces the Host."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, kind, content = 200, "text/html", b"<title>blank</title>"
            if upstream is not None:
                sent = self.rfile.read(int(self.headers.get("content-length", 0)))
                headers = {name: value for name, value in self.headers.items() if name.lower() != "host"}
                answer = http.request(self.command, upstream + self.path, headers=headers, content=sent)
                status, kind, content = answer.status_code, answer.headers["content-type"], answer.content
            self.send_response(status)
            self.send_header("content-type", kind)
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def friend():
    with web_site() as url:
        yield url


@pytest.fixture(scope="module")
def worker(module_servers, tiny, friend):
    """It serves both roles behind the balancer."""
    flags = {"cors_allowed_origins": friend, "max_body_memory": 8}
    return module_servers.start("prefill", model=tiny, threads=1, **flags)


@pytest.fixture(scope="module")
def lb(module_servers, worker, friend):
    words = ("--prefill", worker.url, "--cors-allowed-origins", "https://other.example", friend)
    started = module_servers.start("lb", *words, allowed_hosts="proxy.example")
    worker.wait()
    return started.wait()


@pytest.fixture(scope="module")
def browser():
    with chromium("--host-resolver-rules=MAP *.example 127.0.0.1", "--no-proxy-server") as launched:
        yield launched


@pytest.fixture
def tab(browser):
    with contextlib.closing(browser.new_page()) as page:
        page.set_default_timeout(60_000)
        yield page


def status_of(tab, url, script, argument):
    """What the server answered, which the page itself may not see."""
    with tab.expect_response(url) as awaited:
        tab.evaluate(script, argument)
    return awaited.value.status


def posting(content, **headers):
    return {"method": "POST", "body": json.dumps(content), "headers": headers}


def test_a_page_of_another_origin_can_neither_act_nor_prompt(lb, worker, tab):
    content = {"mode": "decode", "registry_url": lb.url, "role": "decode", "abort_all": True} | PROMPT
    paths = [(lb, "/register"), (lb, "/abort_request"), (lb, "/v1/completions"), (worker, "/role"), (worker, "/drain")]
    bootstrap = f"127.0.0.1:{worker.flags['bootstrap_port']}"
    with web_site() as stranger:
        tab.goto(stranger)
        for server, path in paths:
            url = server.url + path
            assert status_of(tab, url, READ, [url, posting(content) | {"mode": "no-cors"}]) == 403, url
        for url in (f"{lb.url}/flush_cache", f"{worker.url}/flush_cache", f"http://{bootstrap}/health"):
            assert status_of(tab, url, READ, [url, {"mode": "no-cors"}]) == 403, url
        tab.evaluate(SHOW_IMAGE, f"{worker.url}/flush_cache")
        assert tab.evaluate(OPEN_SOCKET, f"ws://{bootstrap}/pair") == "refused"
        assert status_of(tab, f"{lb.url}/flush_cache", "url => { location = url }", f"{lb.url}/flush_cache") == 403
    health = worker.get("/health").json()
    assert (health["status"], health["role"], health["flushes"]) == ("ok", "prefill", 0)
    assert lb.get("/workers").json()["total"] == 1


def test_a_named_origin_reads_streams_and_errors_and_nothing_else(lb, worker, friend, tab):
    tab.goto(friend)
    preflighted = {"content-type": "application/json", "authorization": "Bearer any", "x-pdserve-alone": "1"}
    for server in (lb, worker):
        url = f"{server.url}/v1/completions"
        status, text = tab.evaluate(READ, [url, posting(PROMPT | {"stream": True}, **preflighted)])
        assert (status, text.endswith("data: [DONE]\n\n")) == (200, True)
        assert tab.evaluate(READ, [url, posting(PROMPT | {"max_tokens": "x"}, **preflighted)])[0] == 400
        assert tab.evaluate(READ, [f"{server.url}/v1/models", {}])[0] == 200
        assert tab.evaluate(READ, [f"{server.url}/server_info", {}]) == "blocked"
        url = f"{server.url}/flush_cache"
        assert status_of(tab, url, READ, [url, posting({}) | {"mode": "no-cors"}]) == 403


def test_a_name_that_was_rebound_to_loopback_is_refused_on_every_port(lb, worker, tab):
    for port in (lb.flags["port"], worker.flags["port"], worker.flags["bootstrap_port"]):
        response = tab.goto(f"http://rebound.example:{port}/health")
        assert (response.status, "--allowed-hosts" in response.text()) == (403, True)


@pytest.mark.matrix
def test_the_live_page_prompts_by_an_allowed_name_and_through_a_proxy_that_replaces_the_host(lb, tab):
    with web_site(upstream=lb.url) as proxy:
        for url in (f"http://proxy.example:{lb.flags['port']}", proxy):
            assert tab.goto(url).status == 200
            assert tab.evaluate(READ, ["status", {}])[0] == 200
            assert tab.evaluate(READ, ["v1/completions", posting(PROMPT)])[0] == 200


@pytest.mark.parametrize(
    ("path", "size", "header"), [("/generate", 2 << 20, "x-pdserve-notes: 2000000\r\n"), ("/role", 1 << 20, "")]
)
def test_a_worker_holds_stalled_uploads_within_its_budget_and_serves_meanwhile(lb, worker, path, size, header):
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {size}\r\n{header}\r\n".encode()
    with contextlib.ExitStack() as stack:
        uploads = [stack.enter_context(socket.create_connection(("127.0.0.1", worker.flags["port"]))) for _ in range(8)]
        for upload in uploads:
            upload.sendall(head + b" " * (size - 1))
            upload.setblocking(False)

        def refused(upload):
            with contextlib.suppress(BlockingIOError):
                return upload.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 429"
            return False

        wait_for(lambda: sum(map(refused, uploads)) >= 8 - (3 << 20) // size, 20)
        assert len(lb.generate(body("a"))["output_ids"]) == 8


def test_a_worker_does_not_keep_a_header_that_never_ends(lb, worker):
    with socket.create_connection(("127.0.0.1", worker.flags["port"]), 20) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nx: ".ljust((64 << 10) + 1, b"a"))
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_the_bootstrap_server_takes_only_small_bodies(lb, worker):
    url = f"http://127.0.0.1:{worker.flags['bootstrap_port']}/route"
    assert [http.put(url, content=b" " * size).status_code for size in (100, 100_000)] == [400, 413]


@pytest.mark.parametrize("command", cases("serve", rest=["up"]))
def test_beyond_loopback_and_without_a_cluster_key_prompts_are_served_and_nothing_else(servers, tiny, command):
    with private_network() as private:
        need(private, "root and iproute2")
        server = servers.start(command, model=tiny, threads=1, host="0.0.0.0", api_key="api").wait()
        assert len(server.generate(body("a"))["output_ids"]) == 8
        for path in ("/register", "/workers", "/flush_cache", "/abort_request", "/drain", "/start_profile"):
            response = server.post(path, {})
            assert response.status_code == 403, path
            assert "PDSERVE_CLUSTER_KEY" in response.text and "--trust-network" in response.text


def test_trust_network_opens_a_balancer_to_those_with_its_api_key(servers):
    with private_network() as private:
        need(private, "root and iproute2")
        lb = servers.start("lb", host="0.0.0.0", api_key="api", trust_network=True)
        wait_for(lambda: lb.get("/liveness"))
        assert [lb.get("/flush_cache", headers=shown).status_code for shown in ({}, lb.headers)] == [401, 200]
