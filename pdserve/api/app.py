"""A worker's HTTP application."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from pdserve import __version__
from pdserve.api.admin import control, info
from pdserve.api.admin.metrics import EngineCollector
from pdserve.api.admin.openapi import request_body_schema
from pdserve.api.input.bodies import ChatBody, CommonFields, CompletionBody, GenerateBody
from pdserve.api.input.processor import ServerState
from pdserve.api.middleware import AccessMiddleware
from pdserve.api.output.request_stats import WorkerTelemetry
from pdserve.api.routes.base import error_response
from pdserve.api.routes.chat import ChatHandler
from pdserve.api.routes.completions import CompletionsHandler
from pdserve.api.routes.endpoint import handle_generate
from pdserve.api.routes.generate import GenerateHandler
from pdserve.errors import Failure, RequestError


def create_app(worker: ServerState, keys: tuple[bytes, ...], observer: WorkerTelemetry, *, loopback: bool) -> FastAPI:
    app = FastAPI(title="pdserve", version=__version__, docs_url=None, redoc_url=None)  # those pages load scripts
    observer.registry.register(EngineCollector(worker.engine))
    app.add_middleware(AccessMiddleware, config=worker.config, cluster_keys=keys, loopback=loopback)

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

    @app.post("/generate", openapi_extra=request_body_schema(GenerateBody, CommonFields))
    @app.put("/generate", openapi_extra=request_body_schema(GenerateBody, CommonFields))
    async def generate(request: Request) -> Response:
        return await handle_generate(worker.serving(), observer, request, GenerateHandler)

    @app.post("/v1/completions", openapi_extra=request_body_schema(CompletionBody, CommonFields))
    async def completions(request: Request) -> Response:
        return await handle_generate(worker.serving(), observer, request, CompletionsHandler)

    @app.post("/v1/chat/completions", openapi_extra=request_body_schema(ChatBody, CommonFields))
    async def chat(request: Request) -> Response:
        return await handle_generate(worker.serving(), observer, request, ChatHandler)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(observer.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(info.routes(worker))
    app.include_router(control.routes(worker))
    return app
