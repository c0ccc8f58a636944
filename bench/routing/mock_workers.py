"""Workers that compute nothing, for a router to stand in front of. Their decode steps are taken on cue."""

import asyncio
import contextlib
import json
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import web

from router.protocol.headers import RESUME_LOG_HEADER, STAGES_HEADER
from router.protocol.stream import DONE, entry_line, token_line

PATH = "/v1/chat/completions"
HEAD = {"id": "chatcmpl-" + "5f" * 16, "created": 1_800_000_000, "model": "mock"}
USAGE = {"prompt_tokens": 500, "completion_tokens": 100, "total_tokens": 600}
MESSAGE = {"role": "assistant", "content": "word " * 100}
WHOLE = json.dumps(
    HEAD
    | {"object": "chat.completion", "usage": USAGE}
    | {"choices": [{"index": 0, "message": MESSAGE, "logprobs": None, "finish_reason": "length"}]}
).encode()
DELTA = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": None}
EVENT = b"data: %b\n\n" % json.dumps(HEAD | {"object": "chat.completion.chunk", "choices": [DELTA]}).encode()
FIRST_LOG_LINE = entry_line(json.dumps(HEAD | USAGE).encode())
TOKEN_LOG_LINE = token_line(0, 31337)
STAGES = json.dumps(
    dict.fromkeys(("queue", "prefill", "transfer", "first_token"), 1 / 3)
    | dict.fromkeys(("cached_tokens", "prompt_tokens", "tokens", "choices", "transfer_bytes"), 500)
    | {"transfer_backend": "mooncake"}
)


@dataclass
class MockSequence:
    request: web.Request
    streamed: bool
    done: asyncio.Future[web.StreamResponse]
    headers: dict[str, str]
    stream: web.StreamResponse | None = None

    async def step(self, last: bool) -> None:
        if not self.streamed:
            self.done.set_result(web.Response(body=WHOLE, content_type="application/json", headers=self.headers))
            return
        log_lines = TOKEN_LOG_LINE if self.stream else FIRST_LOG_LINE + TOKEN_LOG_LINE
        event = log_lines + EVENT if RESUME_LOG_HEADER in self.request.headers else EVENT
        if self.stream is None:
            self.stream = web.StreamResponse(
                headers={"content-type": "text/event-stream; charset=utf-8"} | self.headers
            )
            await self.stream.prepare(self.request)
        await self.stream.write(event)
        if last:
            await self.stream.write_eof(DONE)
            self.done.set_result(self.stream)


class MockWorkers:
    def __init__(self) -> None:
        self.urls: dict[str, list[str]] = {"prefill": [], "decode": []}
        self.running: list[MockSequence] = []  # on all decode workers

    async def step(self, *, last: bool) -> None:
        """A token for every sequence, in one burst."""
        for sequence in self.running:
            await sequence.step(last)
        if last:
            self.running.clear()

    def application(self, role: str) -> web.Application:
        async def generate(request: web.Request) -> web.StreamResponse:
            streamed = bool((await request.json()).get("stream"))
            ours = role == "decode" and RESUME_LOG_HEADER in request.headers
            headers = {STAGES_HEADER: STAGES} if ours else {}
            sequence = MockSequence(request, streamed, asyncio.get_running_loop().create_future(), headers)
            if role == "prefill":
                await sequence.step(last=True)
            else:
                self.running.append(sequence)
            return await sequence.done

        async def health(_: web.Request) -> web.Response:
            sizes = {"max_running": 1024, "pool_tokens": 1 << 20, "prefill_rate": 1e4}
            return web.json_response({"status": "ok", "role": role, "model": "mock", "bootstrap_port": 8998} | sizes)

        async def information(_: web.Request) -> web.Response:
            """It has no `model_path`, whose tokenizer the Rust router would try to download."""
            return web.json_response({"served_model_name": "mock", "disaggregation_mode": role})

        application = web.Application()
        application.router.add_post(PATH, generate)
        application.router.add_get("/health", health)
        for path in ("/server_info", "/get_server_info", "/model_info", "/get_model_info"):
            application.router.add_get(path, information)
        return application


@contextlib.asynccontextmanager
async def mock_workers(each: int) -> AsyncIterator[MockWorkers]:
    workers = MockWorkers()
    async with contextlib.AsyncExitStack() as stack:
        for role in [*workers.urls] * each:
            runner = web.AppRunner(workers.application(role), access_log=None, shutdown_timeout=0.1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            listener = socket.create_server(("127.0.0.1", 0))
            await web.SockSite(runner, listener, backlog=4096).start()
            workers.urls[role].append(f"http://127.0.0.1:{listener.getsockname()[1]}")
        yield workers
