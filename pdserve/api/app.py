"""A worker's routes."""

import time
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pdserve import __version__
from pdserve.api.engine import EngineClient
from pdserve.api.exchange import begin, error_response
from pdserve.api.metrics import EngineCollector
from pdserve.api.native import Generate
from pdserve.api.openai import Chat, Completions
from pdserve.api.service import Service
from pdserve.config import WorkerConfig
from pdserve.errors import Failure, RequestError


@dataclass
class Worker:
    config: WorkerConfig
    engine: EngineClient
    bootstrap_port: int | None
    service: Service | None = None  # once the tokenizer has loaded

    def serving(self) -> Service:
        if self.config.node_rank:
            raise RequestError(
                f"this is node {self.config.node_rank} of its worker, and only node 0 takes requests", 421
            )
        if self.service is None:
            raise RequestError(f"the {self.config.role} worker is starting", 503)
        return self.service


def create_app(worker: Worker) -> FastAPI:
    app = FastAPI(title="pdserve", version=__version__, openapi_url=None)
    registry, started = CollectorRegistry(), int(time.time())
    registry.register(EngineCollector(worker.engine))

    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> Response:
        return error_response(error.failure)

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        return error_response(Failure(error.status_code, f"{error.detail}: {request.method} {request.url.path}"))

    @app.exception_handler(ClientDisconnect)
    async def left(_: Request, __: ClientDisconnect) -> Response:
        return error_response(Failure(400, "the body ended early"))

    @app.api_route("/generate", methods=["POST", "PUT"])
    async def generate(request: Request) -> Response:
        return await begin(worker.serving(), request, Generate)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await begin(worker.serving(), request, Completions)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await begin(worker.serving(), request, Chat)

    @app.get("/v1/models")
    async def models() -> Any:
        return {"object": "list", "data": [await model()]}

    @app.get("/v1/models/{name:path}")
    async def model() -> Any:
        name, context = worker.config.model, worker.serving().limits.context_length
        about = {"id": name, "object": "model", "created": started, "owned_by": "pdserve", "root": name}
        return about | {"max_model_len": context}

    @app.get("/health")
    @app.get("/readiness")
    async def health() -> Response:
        status = "starting" if worker.service is None and not worker.config.node_rank else worker.engine.status
        body = {"status": status, "role": worker.config.role, "bootstrap_port": worker.bootstrap_port}
        return JSONResponse(body, 200 if status == "ok" else 503)

    @app.get("/get_load")
    async def get_load() -> Any:
        return [
            {
                "dp_rank": replica,
                "num_reqs": load.requests,
                "num_waiting_reqs": load.waiting,
                "num_tokens": load.tokens(lambda usage: usage.held) + load.waiting_tokens,
            }
            for replica, load in enumerate(worker.engine.update.loads)
        ]

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app
