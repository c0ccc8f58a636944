"""Against servers that misbehave on purpose. tests/cluster/test_bench.py has the real ones."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from pdserve.loadgen.client import BenchClient, BenchTarget
from pdserve.loadgen.routes import ROUTES
from pdserve.loadgen.workload import BenchRequest, RandomTokens

TOKEN, END = {"choices": [{"text": "a"}]}, {"choices": [{"text": "", "finish_reason": "length"}]}


def events(*contents, end="\n\n"):
    return "".join(f"data: {json.dumps(content)}{end}" for content in contents).encode()


def run(handler, dues=(0,), backend="openai", most=None, **settings):
    async def send():
        app = web.Application()
        app.router.add_post(ROUTES[backend].path, handler)
        async with TestServer(app) as server:
            target = BenchTarget(f"http://127.0.0.1:{server.port}", ROUTES[backend], **settings)
            async with BenchClient.open(target) as client:
                return await client.run(
                    [BenchRequest((RandomTokens(0, 5),), 3, due) for due in dues], lambda _: "words", most
                )

    return asyncio.run(send()).requests


def answering(body, status=200):
    async def handler(request):
        await (response := web.StreamResponse(status=status)).prepare(request)
        for at in range(0, len(body), 7):
            await response.write(body[at : at + 7])
            await asyncio.sleep(0)
        return response

    return handler


def test_requests_go_out_while_none_is_answered():
    arrived = asyncio.Barrier(150)  # more than aiohttp's usual limit on connections

    async def handler(request):
        await arrived.wait()
        return web.Response(body=events(TOKEN, END))

    dues = [index / 1000 for index in range(150)]
    assert [(sample.start, sample.error) for sample in run(handler, dues, timeout=30)] == [(due, None) for due in dues]


def test_a_wait_for_a_place_counts_as_latency():
    async def handler(request):
        await asyncio.sleep(0.1)
        return web.Response(body=events(TOKEN, END))

    assert run(handler, [0, 0.001, 0.002], most=1)[-1].first_token > 0.28


@pytest.mark.parametrize(
    ("backend", "body", "tokens"),
    [
        ("openai", b": ping\r\n\r\n" + events(TOKEN, {"choices": [{"text": ""}]}, TOKEN, END, end="\r\n\r\n"), 3),
        ("openai", events(TOKEN, TOKEN, {"choices": [{"text": "a", "finish_reason": "stop"}]}), 3),
        (
            "openai-chat",
            events(
                *({"choices": [{"delta": delta}]} for delta in ({"role": "assistant"}, {"reasoning_content": "a"})),
                {"choices": [{"delta": {"content": "b"}}]},
                {"choices": [{"delta": {}, "finish_reason": "stop"}]},
            ),
            2,
        ),
        (
            "sglang",
            events(
                *({"meta_info": {"completion_tokens": count}} for count in (1, 2)),
                {"meta_info": {"completion_tokens": 2, "finish_reason": {"type": "stop"}}},
            ),
            2,
        ),
    ],
)
def test_only_events_with_a_token_are_timed(backend, body, tokens):
    (sample,) = run(answering(body + b"data: [DONE]\n\n"), backend=backend)
    assert (sample.error, sample.output_tokens, len(sample.gaps), sample.input_tokens) == (None, tokens, tokens - 1, 5)


def test_the_servers_counts_win_over_ours():
    usage = {"prompt_tokens": 9, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 4}}
    (sample,) = run(answering(events(TOKEN, TOKEN, END, {"choices": [], "usage": usage})))
    assert (sample.input_tokens, sample.output_tokens, sample.cached_tokens) == (9, 7, 4)


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (429, b'{"error": {"message": "full\\u001b[2J"}}', "429: full?[2J"),
        (502, b"<html>" + b"x" * 10_000, "502: <html>"),
        (307, b"", "307"),
        (200, events(TOKEN, TOKEN) + b"data: [DONE]\n\n", "broke off"),
        (200, events(TOKEN, {"error": {"message": "the worker died"}}, END), "the worker died"),
        (200, events(TOKEN, {"choices": [{"finish_reason": "abort"}]}), "abort"),
        (200, b"data: {]\n\n", "not of this --backend"),
    ],
)
def test_an_answer_that_is_not_whole_is_a_failure(status, body, cause):
    (sample,) = run(answering(body, status))
    assert cause in sample.error and len(sample.error) < 300 and sample.output_tokens == 0


def test_a_silent_server_is_a_failure():
    async def handler(request):
        await asyncio.sleep(1)

    assert "within 0.05 s" in run(handler, timeout=0.05)[0].error
