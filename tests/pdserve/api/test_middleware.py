import asyncio

from pdserve.api.middleware import AccessMiddleware
from pdserve.config import WorkerConfig


def test_on_a_worker_unread_responses_block_no_control_route_and_give_way_when_overdue(monkeypatch):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})

    async def status_of(path, size, *, reads=True):
        async def receive():
            return {"type": "http.request", "body": b" " * size, "more_body": False}

        async def send(message):
            if not reads:
                await asyncio.Event().wait()
            sent.append(message)

        sent = []
        await middleware(
            {"type": "http", "method": "POST", "path": path, "headers": [(b"host", b"localhost")]}, receive, send
        )
        return sent[0]["status"] if sent else None

    async def check():
        unread = [asyncio.create_task(status_of("/generate", 56 << 10, reads=False)) for _ in range(4)]
        await asyncio.sleep(0)
        assert await status_of("/generate", 10 << 10) == 429
        assert await status_of("/generate", 100) == await status_of("/abort_request", 10 << 10) == 200
        monkeypatch.setattr("router.guards.uploads.UNREAD_SECONDS", 0)
        assert await status_of("/generate", 10 << 10) == 200
        assert await unread[0] is None
        assert not any(task.done() for task in unread[1:])

    middleware = AccessMiddleware(app, WorkerConfig(role="decode", model="m", max_body_memory=1), (), loopback=True)
    asyncio.run(asyncio.wait_for(check(), 20))
