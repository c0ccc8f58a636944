"""The entry point of every generation route: takes a request from its body to a response that is ready to run."""

from contextlib import suppress
from functools import partial

from fastapi import Request, Response

from pdserve.api.failover.resume import resume_choices
from pdserve.api.failover.resume_log import ResumeState
from pdserve.api.input.bodies import BootstrapFields, CommonFields
from pdserve.api.input.generate_input import GenerateInput
from pdserve.api.input.headers import RouterHeaders
from pdserve.api.input.limits import MAX_SEQUENCES
from pdserve.api.input.parsing import check_json_size, parse, parse_bootstrap, refuse_unsupported
from pdserve.api.middleware import take_body
from pdserve.api.output.choice import Choice, make_choices
from pdserve.api.output.request_stats import RequestStats
from pdserve.api.routes.base import MakeHandler, RouteHandler
from pdserve.api.routes.response import GenerateResponse, PrecopiedRequests, maybe_in_thread, refusal
from pdserve.api.state import ServerState
from pdserve.errors import Failure, RequestError
from pdserve.ipc.messages import Reject
from pdserve.ipc.request import Room
from router.protocol.apis import api_of

INLINE_BYTES = 1 << 16  # a larger body is parsed on a thread
INLINE_OBJECTS = 64  # and so is one with more objects, since a chat template takes its time for each message
INLINE_REPLAYED_LOGPROBS = 1000  # the event of a longer replay is built on a thread


class GenerateEndpoint:
    """Serves the generation routes of one worker."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._precopied: PrecopiedRequests = {}

    async def handle(self, request: Request, make_handler: MakeHandler) -> Response:
        """Admits a request, or refuses it. Generating starts when the server runs the response that this returns."""
        state = self._state
        state.require_loaded()
        engine = state.engine
        headers = RouterHeaders.parse(request.headers, engine.role, has_switched=engine.role_switches.times > 0)
        stats = RequestStats(state.telemetry, headers, request.scope["path"], request.headers)
        resumed, body = await _split_resume_log(take_body(request), headers)

        parser = _RequestParser(state, headers, resumed, body)
        try:
            handler, choices = await parser.run(make_handler, self._precopied)
        except RequestError as error:
            parser.reject_other_leg(error.failure)
            stats.set_outcome(error.failure)
            stats.record()
            response = refusal(api_of(request.scope["path"]), error.failure, parser.common, headers)
            response.headers.update(stats.response_headers())
            return response
        stats.on_admitted(choices)
        return GenerateResponse(state, handler, choices, resumed, stats, self._precopied)


class _RequestParser:
    """The steps from one request's body to its choices. What it has parsed so far says how to report a refusal."""

    def __init__(self, state: ServerState, headers: RouterHeaders, resumed: ResumeState, body: bytearray) -> None:
        self._config = state.config
        self._engine = state.engine
        self._processor = state.require_loaded()
        self._headers = headers
        self._resumed = resumed
        self._body = body
        self.common = CommonFields()
        self._num_prompts = 1

    async def run(self, make_handler: MakeHandler, precopied: PrecopiedRequests) -> tuple[RouteHandler, list[Choice]]:
        """Parses, tokenizes and validates the request. Raises RequestError to refuse it."""
        processor = self._processor
        body = self._body
        ticket = self._resumed.migration_ticket
        if ticket is None or ticket.migration_id not in precopied:
            is_large = len(body) > INLINE_BYTES or body.count(b"{") > INLINE_OBJECTS
            handler, inputs = await maybe_in_thread(is_large, partial(self._parse, make_handler))
            self._num_prompts = len(inputs)
            self._require_queue_space()
            prompts = await processor.process(inputs, self.common, parse_bootstrap(body), self._headers)
            choices = await make_choices(prompts, processor.tokenizer)
        else:
            # A migration's cutover. Its pre-copy did those steps, so that the request's pause is short.
            handler, choices = precopied.pop(ticket.migration_id)
            handler.headers = self._headers

        if self._headers.resume_log_bytes:
            on_replayed = partial(_skip_sent_event, handler, choices)
            await resume_choices(processor, choices, self._resumed, self._headers, parse_bootstrap(body), on_replayed)
        self._require_queue_space()  # others may have been admitted meanwhile
        return handler, choices

    def reject_other_leg(self, failure: Failure) -> None:
        """Makes the other leg of a refused request fail at once with the same cause, if the body names its room."""
        if not self._engine.is_ready:
            return
        with suppress(RequestError):
            bootstrap = parse_bootstrap(self._body)
            if self._resumed.migration_ticket is not None:
                self._reject_migration(bootstrap, list(self._resumed.migration_ticket.rooms.values()), failure)
                return
            role = self._headers.role_in_request
            for index in range(min(max(1, self._num_prompts), MAX_SEQUENCES)):
                room = self._processor.handover_room(bootstrap, index, role)
                if room is not None:
                    self._engine.send(Reject(room, failure, is_sender=role == "prefill"))

    def _reject_migration(self, bootstrap: BootstrapFields, room_numbers: list[int], failure: Failure) -> None:
        source = self._processor.bootstrap_room(bootstrap, 0)
        if self._engine.info.can_migrate and source is not None and room_numbers:
            self._engine.send(Reject(Room(source.server, room_numbers[0]), failure))  # one failure ends them all

    def _parse(self, make_handler: MakeHandler) -> tuple[RouteHandler, list[GenerateInput]]:
        check_json_size(self._body, self._engine.info.context_length)
        self.common = parse(self._body, CommonFields)
        refuse_unsupported(self.common)
        handler = make_handler(self._processor, self.common, self._headers, self._resumed.first_prompt)
        return handler, handler.parse_body(self._body)

    def _require_queue_space(self) -> None:
        """Raises a 429 if the queue is full. A response that has begun elsewhere is never turned away for that."""
        self._engine.require_health()
        max_queued = self._config.max_queued_requests * self._config.dp_size
        if self._engine.num_queued >= max_queued and not self._headers.is_resumed:
            raise RequestError(f"the {self._engine.role} worker is overloaded: {max_queued} requests are waiting", 429)


async def _split_resume_log(raw: bytearray, headers: RouterHeaders) -> tuple[ResumeState, bytearray]:
    """Splits a body into its resume log, if it has one, and its JSON. Completes `headers` from the log."""
    size = headers.resume_log_bytes
    if not size:
        return ResumeState(), raw
    log = bytes(memoryview(raw)[:size])
    raw = raw[size:]
    resumed = await maybe_in_thread(size > INLINE_BYTES, partial(ResumeState.parse, log))
    headers.is_resumed = bool(resumed.prompts)
    if resumed.migration_ticket is not None:
        headers.migration_phase = "cutover" if resumed.migration_ticket.is_cutover else "precopy"
    return resumed, raw


async def _skip_sent_event(handler: RouteHandler, choices: list[Choice], choice: Choice) -> None:
    """Builds and drops the events of a choice's replayed tokens: the client has had them, but the handler has not."""
    if handler.common.stream:
        num_logprobs = (len(choice.tokens) - choice.num_sent_tokens) * choice.prompt.request.params.logprobs_per_token
        await maybe_in_thread(num_logprobs > INLINE_REPLAYED_LOGPROBS, partial(handler.stream_events, choice, choices))
        choice.mark_sent()
