"""A worker's HTTP application."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from pdserve import __version__
from pdserve.api import control, info
from pdserve.api.access import Admit
from pdserve.api.bodies import ChatBody, CompletionBody, GenerateBody, Routing
from pdserve.api.chat import Chat
from pdserve.api.completions import Completions
from pdserve.api.dialect import error_response
from pdserve.api.exchange import begin
from pdserve.api.metrics import EngineCollector
from pdserve.api.native import Generate
from pdserve.api.openapi import takes
from pdserve.api.service import Worker
from pdserve.api.visit import Observer
from pdserve.errors import Failure, RequestError


def create_app(worker: Worker, keys: tuple[bytes, ...], observer: Observer, *, loopback: bool) -> FastAPI:
    app = FastAPI(title="pdserve", version=__version__, docs_url=None, redoc_url=None)  # those pages load scripts
    observer.registry.register(EngineCollector(worker.engine))
    app.add_middleware(Admit, config=worker.config, cluster_keys=keys, loopback=loopback)

    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> Response:
        return error_response(error.failure)

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        failure = Failure(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
        return error_response(failure, dict(error.headers or {}))

    @app.exception_handler(RequestValidationError)
    async def misspelled(_: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        return error_response(Failure(400, f"invalid {problem['loc'][-1]}: {problem['msg']}"))

    @app.post("/generate", openapi_extra=takes(GenerateBody, Routing))
    @app.put("/generate", openapi_extra=takes(GenerateBody, Routing))
    async def generate(request: Request) -> Response:
        return await begin(worker.serving(), observer, request, Generate)

    @app.post("/v1/completions", openapi_extra=takes(CompletionBody, Routing))
    async def completions(request: Request) -> Response:
        return await begin(worker.serving(), observer, request, Completions)

    @app.post("/v1/chat/completions", openapi_extra=takes(ChatBody, Routing))
    async def chat(request: Request) -> Response:
        return await begin(worker.serving(), observer, request, Chat)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(observer.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(info.routes(worker))
    app.include_router(control.routes(worker))
    return app
