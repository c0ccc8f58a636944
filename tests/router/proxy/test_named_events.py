"""Streams of the APIs whose events have names: several for a token, no `[DONE]`, and errors in each API's form."""

import json

import pytest

from router.http.body import parse_fields
from router.policy.prompt_hash import hash_prompt
from router.protocol.response_store import ResponseStore
from router.protocol.stream import DONE
from tests.router.scripted import balancer, emit, fail, say, succeed, synchronous

ONE, TWO = b"event: a\ndata: 1\n", b"event: b\ndata: 2\n"
TOKEN = b":0 5\n" + ONE + b":+\n" + TWO + b"\n"
SENT = ONE + b"\n" + TWO + b"\n"


@synchronous
async def test_the_events_of_one_token_arrive_all_or_not_at_all():
    async def decode(request):
        if "x-pdserve-notes" in request.headers:
            return await emit(TOKEN, ONE + b":+\n" + DONE)(request)
        return await emit(TOKEN, TOKEN[:-1], cut=True)(request)

    async with balancer([{"/v1/messages": succeed}], [{"/v1/messages": decode}] * 2) as rig:
        assert await rig.call("POST", "/v1/messages", json={}) == (200, (SENT + SENT + ONE + b"\n").decode())
        assert (rig.seen[-1].headers["x-pdserve-sent-events"], rig.seen[-1].body[:6]) == ("2", b":0 5\n{")


@pytest.mark.parametrize(
    ("path", "expected"),
    [("/v1/messages", {"type": "error"}), ("/v1/responses", {"type": "error", "sequence_number": 2, "code": "502"})],
)
@synchronous
async def test_a_stream_that_is_lost_for_good_ends_with_an_error_event(path, expected):
    async with balancer([{path: succeed}], [{path: emit(TOKEN, cut=True)}], attempts=1) as rig:
        _, stream = await rig.call("POST", path, json={})
    error = json.loads(stream.removeprefix(f"{SENT.decode()}event: error\ndata: "))
    assert error.items() >= expected.items() and "lost" in error["error"]["message"]


@synchronous
async def test_another_worker_tokenizes_if_one_fails_but_not_if_the_request_is_at_fault():
    prefill = {"/tokenize": fail(503), "/detokenize": fail(400)}
    async with balancer([prefill], [dict.fromkeys(prefill, say({"count": 1}))]) as rig:
        assert await rig.call("POST", "/tokenize", json={}) == (200, {"count": 1})
        assert await rig.call("POST", "/detokenize", json={}) == (400, {"error": {"message": "the real cause"}})


@pytest.mark.parametrize(("preamble", "turns"), [("system", "messages"), ("instructions", "input")])
def test_routing_hashes_the_whole_prompt_of_each_api(preamble, turns):
    def hashes(rules, *texts, request=0):
        header = [{"type": "text", "text": f"x-anthropic-billing-header: cch={request};"}]
        body = {turns: [{"role": "user", "content": text * 2000} for text in texts]}
        body[preamble] = [*header, {"type": "text", "text": rules}] if preamble == "system" else rules
        return hash_prompt(parse_fields(memoryview(json.dumps(body).encode()))).block_hashes

    first = hashes("Rules", "a")
    assert len(first) > 2 and hashes("Rules", "a", "b", request=1)[: len(first) - 1] == first[:-1]
    assert hashes("Other", "a")[0] != first[0] != hashes("Rules", "b")[0]


def test_a_continued_response_shares_its_prefix_with_the_first_whatever_its_options():
    def fields(**given):
        return parse_fields(memoryview(json.dumps({"text": {"format": {"type": "text"}}} | given).encode()))

    store = ResponseStore(1 << 20, 60)
    first, second = fields(input="a" * 4000), fields(input="b", previous_response_id="resp_a")
    store.add(store.begin(first, 1 << 20, 0), b'{"id": "resp_a", "output": []}', 0)
    store.begin(second, 1 << 20, 0)
    shared = hash_prompt(first).block_hashes[:-1]
    assert len(shared) > 5 and hash_prompt(second).block_hashes[: len(shared)] == shared
