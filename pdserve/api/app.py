"""The worker's FastAPI application: its routes, its middleware, and how errors become responses."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from pdserve import __version__
from pdserve.api.admin import control, info
from pdserve.api.admin.metrics import EngineCollector
from pdserve.api.admin.openapi import request_body_schema
from pdserve.api.error_responses import error_response
from pdserve.api.input.bodies import ChatBody, CommonFields, CompletionBody, GenerateBody
from pdserve.api.middleware import AccessMiddleware
from pdserve.api.routes.chat import ChatHandler
from pdserve.api.routes.completions import CompletionsHandler
from pdserve.api.routes.endpoint import GenerateEndpoint
from pdserve.api.routes.generate import GenerateHandler
from pdserve.api.state import ServerState
from pdserve.errors import Failure, RequestError


def create_app(state: ServerState, cluster_keys: tuple[bytes, ...], *, loopback: bool) -> FastAPI:
    """`loopback` says that the server listens there alone, which relaxes the rules for keys."""
    app = FastAPI(title="pdserve", version=__version__, docs_url=None, redoc_url=None)  # those pages load scripts
    app.add_middleware(AccessMiddleware, config=state.config, cluster_keys=cluster_keys, loopback=loopback)
    _add_error_handlers(app)
    endpoint = GenerateEndpoint(state)
    state.telemetry.registry.register(EngineCollector(state.engine))

    @app.post("/generate", openapi_extra=request_body_schema(GenerateBody, CommonFields))
    @app.put("/generate", openapi_extra=request_body_schema(GenerateBody, CommonFields))
    async def generate(request: Request) -> Response:
        return await endpoint.handle(request, GenerateHandler)

    @app.post("/v1/completions", openapi_extra=request_body_schema(CompletionBody, CommonFields))
    async def completions(request: Request) -> Response:
        return await endpoint.handle(request, CompletionsHandler)

    @app.post("/v1/chat/completions", openapi_extra=request_body_schema(ChatBody, CommonFields))
    async def chat(request: Request) -> Response:
        return await endpoint.handle(request, ChatHandler)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(state.telemetry.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(info.routes(state))
    app.include_router(control.routes(state))
    return app


def _add_error_handlers(app: FastAPI) -> None:
    """Gives all errors one form, those that FastAPI raises too."""

    @app.exception_handler(RequestError)
    async def on_refusal(_: Request, error: RequestError) -> Response:
        return error_response(error.failure)

    @app.exception_handler(HTTPException)
    async def on_unknown_route(request: Request, error: HTTPException) -> Response:
        failure = Failure(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
        return error_response(failure, dict(error.headers or {}))

    @app.exception_handler(RequestValidationError)
    async def on_invalid_parameter(_: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        return error_response(Failure(400, f"invalid {problem['loc'][-1]}: {problem['msg']}"))
