"""What the balancer refuses, and who may call it."""

import gzip
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.errors import RouteError
from router.guards.access import OPEN_ROUTES
from router.http.body import parse_fields
from tests.router.scripted import balancer, say, succeed, synchronous

KEY = {"authorization": "Bearer sesame"}


def every_route(rig):
    return [(method, path.replace("*", "x")) for method, path in rig.routes()]


@synchronous
async def test_with_a_key_only_health_and_metrics_are_open():
    async with balancer([succeed], [succeed], api_key="sesame") as rig:
        for method, path in [*every_route(rig), ("GET", "/unknown")]:
            async with rig.open(method, path) as response:
                assert (response.status == 401) == (path not in OPEN_ROUTES), path
                assert path in OPEN_ROUTES or response.headers["www-authenticate"] == "Bearer"
        for wrong in ("sesame", "Bearer sesam", "Bearer sesame1", "Basic sesame", "Bearer sésame", ""):
            status, content = await rig.call("POST", "/generate", json={}, headers={"authorization": wrong})
            assert (status, content["code"], content["error"]["code"]) == (401, 401, "401")
        assert {leg.path for leg in rig.seen} == {"/health_generate"}
        assert (await rig.post(headers={"authorization": "bearer sesame"}))[0] == 200
    assert {leg.headers["authorization"] for leg in rig.seen} == {"Bearer sesame"}
    assert "sesame" not in repr(rig.state.settings)


@synchronous
async def test_without_a_key_the_workers_refusal_reaches_the_client():
    paths = ("/generate", "/server_info", "/model_info", "/flush_cache", "/get_load", "/v1/models")
    locked = dict.fromkeys(paths, say({"message": "no key"}, 401))
    async with balancer([locked], [locked]) as rig:
        for path in paths:
            status, content = await rig.call("POST" if path == "/generate" else "GET", path, json={})
            assert (status, "no key" in content["message"]) == (401, True)
        assert (await rig.call("GET", "/workers"))[0] == 200


@synchronous
async def test_a_body_over_the_limit_is_refused_however_it_comes():
    async def chunks():
        for _ in range(20):
            yield b" " * 100

    head = b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n%s\r\n"
    async with balancer([succeed], [succeed], max_body_bytes=1000) as rig:
        assert await rig.raw(head % (1001, b"")) == 413  # with no byte of it sent
        assert await rig.raw(head % (1001, b"Expect: 100-continue\r\n")) == 413
        assert (await rig.call("POST", "/generate", data=chunks()))[0] == 413
        packed = gzip.compress(b'{"text": "%s"}' % (b"a" * 100_000))
        assert (await rig.post(packed, headers={"content-encoding": "gzip"}))[0] == 415
        assert not rig.seen
        assert (await rig.post({"text": "a" * 900}, expect100=True))[0] == 200


@synchronous
async def test_a_body_that_stops_coming_is_given_up(monkeypatch):
    monkeypatch.setattr("router.guards.uploads.STALL_SECONDS", 0.1)
    async with balancer([], []) as rig:
        assert await rig.raw(b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{") == 408


@pytest.mark.parametrize(
    ("start", "piece", "cause"), [(b"{", b'"a": 1,', "more than 1,000 fields"), (b'{"a":', b"[", "nested too deeply")]
)
def test_a_body_that_is_too_wide_or_deep_is_refused_before_anything_is_built(start, piece, cause):
    body = memoryview(start + piece * 3_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(RouteError, match=cause):
            parse_fields(body)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@given(
    st.lists(st.sampled_from([b"{", b"}", b"[", b"]", b'"', b'"a":', b"\\", b"\\ud800", b"\xff", b"1", b",", b"\0"]))
)
def test_any_body_is_fields_or_a_400(pieces):
    try:
        parse_fields(memoryview(b"{" + b"".join(pieces) + b"}"))
    except RouteError as error:
        assert error.status == 400


@synchronous
async def test_nonsense_is_never_a_500_or_a_traceback(monkeypatch):
    monkeypatch.setattr("router.policy.placement.GRACE_SECONDS", 0)
    monkeypatch.setattr("router.workers.models.SETTLE_SECONDS", 0)
    bodies = (
        b"",
        b"null",
        b"[" * 5000,
        b'{"x":' + b"[" * 5000,
        b'{"url": "\xff"}',
        b'{"rid": 1e999}',
        b'{"\\ud800": 1}',
    )
    async with balancer([succeed], [succeed]) as rig:
        for method, path in every_route(rig):
            for body in bodies if method in ("POST", "PUT") else bodies[:1]:
                async with rig.open(method, path, data=body, params={"timeout": "nan"}) as response:
                    assert response.status != 500, (path, body)
        for data, status in [
            (b"GET /\xff\xed\xa0\x80 HTTP/1.1\r\nHost: localhost\r\n\r\n", (400, 404)),
            (b"GET /workers/%ff%00 HTTP/1.1\r\nHost: localhost\r\n\r\n", (404,)),
            (b"GET /flush_cache?timeout=%ff HTTP/1.1\r\nHost: localhost\r\n\r\n", (400,)),
            (b"GET /health HTTP/1.1\r\nHost: localhost\r\nno colon\r\n\r\n", (400,)),
            (b"GET /health HTTP/1.1\r\nHost: localhost\r\nx: " + b"a" * 20_000 + b"\r\n\r\n", (400,)),
            (b"GET /x HTTP/1.1\r\nHost: localhost\r\nExpect: \xff\r\n\r\n", (404,)),
            (b"GET /generate HTTP/1.1\r\nHost: localhost\r\n\r\n", (405,)),
            (b"\x16\x03\x01 hello\r\n\r\n", (400,)),
            (b"POST /generate HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", (400,)),
            (
                b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Encoding: br\r\nContent-Length: 2\r\n\r\n{}",
                (415,),
            ),
            (
                b"POST /generate HTTP/1.1\r\nHost: localhost\r\nAuthorization: \xff\r\nContent-Length: 2\r\n\r\n{}",
                (200,),
            ),
        ]:
            assert await rig.raw(data) in status, data
