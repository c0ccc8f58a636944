"""Workers whose HTTP is unusual."""

import asyncio
import contextlib
import ssl
import subprocess

import pytest

from router.http.worker_client import ConnectionPool
from router.proxy.leg import Leg
from router.workers.worker import Worker
from tests.router.scripted import synchronous, until

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


class Listener:
    def __init__(self):
        self.heard = asyncio.Queue()

    def on_accepted(self, leg, stages):
        pass

    def on_answer(self, leg, content):
        self.heard.put_nowait(content)

    def on_failure(self, leg, failure):
        self.heard.put_nowait(str(failure.error))


class Peer:
    """Sends these bytes for each request, one at a time."""

    def __init__(self, answer, closes=False):
        self.answer, self.closes = answer, closes
        self.heads, self.opened, self.closed = [], 0, 0

    async def _serve(self, reader, writer):
        self.opened += 1
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            while not (self.closes and self.heads):
                self.heads.append(await reader.readuntil(b"{}"))
                for at in range(len(self.answer)):
                    writer.write(self.answer[at : at + 1])
                    await writer.drain()
                    await asyncio.sleep(0)
        self.closed += 1

    @contextlib.asynccontextmanager
    async def listening(self, url="http://127.0.0.1:%d", context=None):
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=context)
        self.worker = Worker("decode", url % server.sockets[0].getsockname()[1], None, lambda: None)
        self.pool = ConnectionPool()
        with contextlib.closing(server), contextlib.closing(self.pool):
            yield self

    def post(self, listener):
        (leg := Leg(listener, self.worker)).post(self.pool, "/generate", "", b"{}", new_connection=False)
        return leg

    async def ask(self):
        self.post(listener := Listener())
        return await asyncio.wait_for(listener.heard.get(), 10)


@pytest.mark.parametrize(
    ("answer", "heard"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nok", b"ok"),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK, b"ok"),
        (OK[:-1], "the connection broke"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n", "the connection broke"),
        (b"SSH-2.0\r\n", "its answer is not HTTP"),
        (b"HTTP/1.1 204 No Content\r\n\r\n", "neither a result nor an error"),
        (b"HTTP/1.1 302 Found\r\nContent-Length: 0\r\n\r\n", "so it is not a worker"),
    ],
)
@synchronous
async def test_only_a_whole_200_is_an_answer(answer, heard):
    async with Peer(answer, closes=True).listening() as peer:
        assert (await peer.ask()).endswith(heard)
        assert not peer.worker.calls


@pytest.mark.parametrize(("header", "opened"), [(b"", 1), (b"Connection: close\r\n", 3)])
@synchronous
async def test_a_connection_is_kept_if_it_may_be_and_closed_when_it_idles(monkeypatch, header, opened):
    monkeypatch.setattr("router.http.worker_client.SWEEP_SECONDS", 0.01)
    async with Peer(OK.replace(b"Content", header + b"Content")).listening("http://127.0.0.1:%d/under") as peer:
        assert [await peer.ask() for _ in range(3)] == [b"ok"] * 3
        await until(lambda: peer.closed == peer.opened == opened)
    assert peer.heads[0].startswith(b"POST /under/generate HTTP/1.1\r\nhost: 127.0.0.1:")


@synchronous
async def test_an_answer_that_is_no_longer_needed_is_not_waited_for_without_end(monkeypatch):
    monkeypatch.setattr("router.http.worker_client.SWEEP_SECONDS", 0.01)
    async with Peer(OK[:-1]).listening() as peer:
        leg = peer.post(listener := Listener())
        await until(lambda: peer.heads)
        leg.linger()
        await until(lambda: peer.closed)
        assert listener.heard.empty()


@synchronous
async def test_https_needs_a_certificate_that_is_trusted(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    words = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=worker"
    words += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *words.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (context := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)).load_cert_chain(certificate, key)
    async with Peer(OK).listening("https://127.0.0.1:%d", context) as peer:
        assert "certificate verify failed" in await peer.ask()
        monkeypatch.setattr(
            "router.http.worker_client._tls_context", lambda: ssl.create_default_context(cafile=certificate)
        )
        assert ([await peer.ask() for _ in range(2)], peer.opened) == ([b"ok"] * 2, 1)
