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
from pdserve.api.input.bodies import ChatBody, CommonFields, CompletionBody, DetokenizeBody, GenerateBody, TokenizeBody
from pdserve.api.input.messages_api import CountTokensBody, MessagesBody
from pdserve.api.input.responses_api import ResponsesBody
from pdserve.api.middleware import AccessMiddleware
from pdserve.api.routes.chat import ChatHandler
from pdserve.api.routes.completions import CompletionsHandler
from pdserve.api.routes.endpoint import GenerateEndpoint
from pdserve.api.routes.generate import GenerateHandler
from pdserve.api.routes.messages import MessagesHandler
from pdserve.api.routes.stored_responses import StoredResponses
from pdserve.api.routes.tokenizer import TokenizerEndpoint
from pdserve.api.state import ServerState
from pdserve.errors import Failure, RequestError
from router.protocol.apis import api_of, no_such_route


def create_app(state: ServerState, cluster_keys: tuple[bytes, ...], *, loopback: bool) -> FastAPI:
    """`loopback` says that the server listens there alone, which relaxes the rules for keys."""
    app = FastAPI(title="pdserve", version=__version__, docs_url=None, redoc_url=None)  # those pages load scripts
    app.add_middleware(AccessMiddleware, config=state.config, cluster_keys=cluster_keys, loopback=loopback)
    _add_error_handlers(app)
    state.telemetry.registry.register(EngineCollector(state.engine))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(state.telemetry.registry), media_type=CONTENT_TYPE_LATEST)

    stored = StoredResponses(state)
    _add_generation_routes(app, GenerateEndpoint(state), stored)
    _add_tokenizer_routes(app, TokenizerEndpoint(state), stored)
    _add_stored_response_routes(app, stored)
    app.include_router(info.routes(state))
    app.include_router(control.routes(state))
    return app


def _add_generation_routes(app: FastAPI, endpoint: GenerateEndpoint, stored: StoredResponses) -> None:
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

    @app.post("/v1/messages", openapi_extra=request_body_schema(MessagesBody, CommonFields))
    async def messages(request: Request) -> Response:
        return await endpoint.handle(request, MessagesHandler)

    @app.post("/v1/responses", openapi_extra=request_body_schema(ResponsesBody, CommonFields))
    async def responses(request: Request) -> Response:
        make_handler = await stored.continue_conversation(request)
        return await endpoint.handle(request, make_handler)


def _add_tokenizer_routes(app: FastAPI, endpoint: TokenizerEndpoint, stored: StoredResponses) -> None:
    @app.post("/tokenize", openapi_extra=request_body_schema(TokenizeBody))
    @app.post("/v1/tokenize", include_in_schema=False)
    async def tokenize(request: Request) -> Response:
        return await endpoint.handle(request, endpoint.tokenize)

    @app.post("/detokenize", openapi_extra=request_body_schema(DetokenizeBody))
    @app.post("/v1/detokenize", include_in_schema=False)
    async def detokenize(request: Request) -> Response:
        return await endpoint.handle(request, endpoint.detokenize)

    @app.post("/v1/messages/count_tokens", openapi_extra=request_body_schema(CountTokensBody))
    async def count_tokens(request: Request) -> Response:
        return await endpoint.handle(request, endpoint.count_messages)

    @app.post("/v1/responses/input_tokens", openapi_extra=request_body_schema(ResponsesBody))
    async def input_tokens(request: Request) -> Response:
        await stored.continue_conversation(request)
        return await endpoint.handle(request, endpoint.count_response_input)


def _add_stored_response_routes(app: FastAPI, stored: StoredResponses) -> None:
    @app.get("/v1/responses/{response_id}")
    async def get_response(response_id: str, stream: bool = False) -> Response:
        if stream:
            raise RequestError("a stored response cannot be streamed")
        return stored.get(response_id)

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        return stored.delete(response_id)

    @app.post("/v1/responses/{_}", include_in_schema=False)
    async def unknown_action() -> Response:
        raise HTTPException(404)  # such as `compact`, which is no response's id


def _add_error_handlers(app: FastAPI) -> None:
    """Gives all errors the form of their route's API, those that FastAPI raises too."""

    @app.exception_handler(RequestError)
    async def on_refusal(request: Request, error: RequestError) -> Response:
        return error_response(api_of(request.scope["path"]), error.failure)

    @app.exception_handler(HTTPException)
    async def on_unknown_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        is_unknown = error.status_code == 404
        message = no_such_route(request.method, path) if is_unknown else f"{error.detail}: {request.method} {path}"
        return error_response(api_of(path), Failure(error.status_code, message), dict(error.headers or {}))

    @app.exception_handler(RequestValidationError)
    async def on_invalid_parameter(request: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        failure = Failure(400, f"invalid {problem['loc'][-1]}: {problem['msg']}")
        return error_response(api_of(request.scope["path"]), failure)
