"""Takes up an answer that another worker began: its tokens go through the same text rules and parsers again."""

import asyncio
from functools import partial

from msgspec.structs import replace

from pdserve.api.failover.resume_log import ResumeState, malformed, noted_token
from pdserve.api.input import validation
from pdserve.api.input.bodies import BootstrapFields
from pdserve.api.output.choice import Choice
from pdserve.api.routes.base import RouteHandler, maybe_in_thread
from pdserve.errors import RequestError
from pdserve.ipc.request import FinishReason, MigrationSpec, Room, TokenOutput
from pdserve.sampling.params import PACKED_LOGPROB

TURN_TOKENS = 128  # after which other streams get their turn
INLINE_TOKENS = 1000


async def resume(dialect: RouteHandler, choices: list[Choice], bootstrap: BootstrapFields) -> None:
    """Each choice of a prompt that has begun becomes a request of its own. It may be called again, with more notes."""
    service, past = dialect.service, dialect.headers.past
    if not all(index < len(choices) and choices[index].prompt.index in past.prompts for index in past.tokens):
        raise malformed("a token belongs to no prompt that has begun")
    if past.crossing is not None and not service.limits.can_migrate:
        raise RequestError(f"this {service.engine.role} worker cannot take over a running request", 409)
    for choice in choices:
        if (begun := past.prompts.get(choice.prompt.index)) is None:
            continue
        prompt, request = choice.prompt, choice.prompt.request
        prompt.rid, prompt.prefill_stats, prompt.replica = begun.rid, begun.receipt, begun.replica
        prompt.arrival_time, prompt.first_token_time = begun.started, begun.first_token
        if not choice.index_in_prompt:
            _check_scores(choice, service.limits.vocab_size)
        noted = past.tokens.get(choice.index, [])
        if not _fits(dialect, choice, len(noted), ended=choice.index in past.finishes):
            raise RequestError(f"the answer so far does not fit this {service.engine.role} worker", 409)
        if dialect.headers.reads_response:
            await _replay(dialect, choices, choice, noted[len(choice.tokens) :])
        choice.finish_reason = choice.logged_finish_reason = past.finishes.get(choice.index)
        if choice.finish_reason is None:
            tokens, params = (
                [token for token, _ in noted],
                replace(request.params, num_choices=1, prompt_logprobs_from=None),
            )
            if tokens and not 0 <= min(tokens) <= max(tokens) < service.limits.vocab_size:
                raise malformed("a token is outside the vocabulary")
            room, move = _way(past, choice, bootstrap, service.config.peer_bootstrap_port)
            leg = replace(
                request,
                id=next(service.engine.request_ids),
                params=params,
                first_choice=choice.index_in_prompt,
                resumed_tokens=tokens,
            )
            choice.engine_request = replace(leg, room=room, migration=move)
    if past.crossing is not None and not all(
        choice.finish_reason or choice.engine_request.migration for choice in choices
    ):
        raise malformed("a prompt that has not begun cannot move")


def _fits(dialect: RouteHandler, choice: Choice, tokens: int, *, ended: bool) -> bool:
    limits, request = dialect.service.limits, choice.prompt.request
    if ended:
        return tokens <= limits.context_length
    spent = dialect.headers.role != "prefill" and tokens and tokens >= request.params.max_new_tokens
    return not spent and len(request.prompt) + tokens < min(limits.context_length, limits.max_request_tokens)


async def _replay(dialect: RouteHandler, choices: list[Choice], choice: Choice, noted: list[tuple[int, bytes]]) -> None:
    params, vocab = choice.prompt.request.params, dialect.service.limits.vocab_size
    finish = dialect.headers.past.finishes.get(choice.index, {})
    last: FinishReason | None = "stop" if type(finish.get("matched")) is int else None
    last = "length" if finish.get("type") == "length" else last
    for count, (number, scores) in enumerate(noted, 1):
        if not count % TURN_TOKENS:
            await asyncio.sleep(0)
        token = noted_token(number, scores, params, vocab)
        choice.extend(
            TokenOutput(0, choice.index_in_prompt, token, last if count == len(noted) else None), handed_over=False
        )
    choice.num_logged_tokens = len(choice.tokens)
    if noted and dialect.common.stream:  # the client has had this event, and the dialect must know what was in it
        await maybe_in_thread(
            len(noted) * params.logprobs_per_token > INLINE_TOKENS, partial(dialect.stream_event, choice, choices)
        )
        choice.mark_sent()


def _check_scores(choice: Choice, vocab: int) -> None:
    scores, params = choice.prompt.prefill_stats.scores, choice.prompt.request.params
    if len(scores) % (params.logprobs_per_token * PACKED_LOGPROB.size) or not all(
        0 <= n < vocab for n, _ in PACKED_LOGPROB.iter_unpack(scores)
    ):
        raise malformed("a prompt's logprobs are not those that the request asks for")


def _way(
    past: ResumeState, choice: Choice, bootstrap: BootstrapFields, usual_port: int
) -> tuple[Room | None, MigrationSpec | None]:
    if past.crossing is None:
        room = choice.prompt.request.room
        return room and validation.resumed_room(room, choice.index_in_prompt), None
    room = validation.room(bootstrap, 0, usual_port)
    if room is None or choice.index not in past.crossing.rooms or not past.tokens.get(choice.index):
        raise malformed("a choice that moves has no room, or no token")
    return Room(room.server, past.crossing.rooms[choice.index]), MigrationSpec(past.crossing.whole)
