"""The routes that need only the model's tokenizer. Any one of its workers answers them."""

import random
from dataclasses import dataclass

import msgspec
from aiohttp import web

from router.admin.fan_out import FanOut
from router.errors import RouteError
from router.guards.uploads import Upload
from router.http.body import parse_fields, read_body
from router.policy.placement import model_name_of
from router.protocol.apis import RESPONSES, api_of
from router.proxy.stored_responses import continue_conversation
from router.state import RouterState


@dataclass(frozen=True)
class TokenizerRoute:
    state: RouterState

    async def handle(self, request: web.BaseRequest) -> web.Response:
        state = self.state
        with Upload(state.body_budget) as upload:
            fields = parse_fields(await read_body(request, state.settings.max_body_bytes, upload))
            if api_of(request.path) is RESPONSES:
                continue_conversation(state, fields, upload)
                fields.pop("previous_response_id", None)  # or the worker would look for it among its own
            group = await state.placer.wait_for_workers(model_name_of(fields))
            body = msgspec.json.encode(fields)
            fan_out = FanOut(state, request, request.path, bytes, method="POST", body=body, slow=True)

            # Prefill workers go first, since a decode worker's HTTP process has streams to keep flowing.
            prefills = random.sample(group.prefills, len(group.prefills))
            decodes = random.sample(group.decodes, len(group.decodes))
            *first_choices, last_choice = [*prefills, *decodes][: state.settings.attempts]
            for worker in first_choices:
                try:
                    return _json_response(await fan_out.ask(worker))
                except RouteError as error:
                    if error.status < 500:
                        raise
            return _json_response(await fan_out.ask(last_choice))


def _json_response(content: bytes) -> web.Response:
    return web.Response(body=content, content_type="application/json")
