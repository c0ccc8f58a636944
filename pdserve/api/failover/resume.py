"""Takes up a response that another worker began, from its resume log.

The logged tokens are replayed through the detokenizer, the stop rules and the parsers, which brings those to where they
were. Then each unfinished choice becomes an engine request of its own, with its tokens so far after the prompt.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from pdserve.api.failover.resume_log import (
    LoggedToken,
    MigrationTicket,
    PromptStarted,
    ResumeState,
    malformed_log,
    unpack_token,
)
from pdserve.api.input.bodies import BootstrapFields
from pdserve.api.input.headers import RouterHeaders
from pdserve.api.input.limits import MAX_SEQUENCES
from pdserve.api.input.processor import InputProcessor, PromptState
from pdserve.api.output.choice import Choice
from pdserve.errors import RequestError
from pdserve.ipc.messages import EngineInfo
from pdserve.ipc.request import EngineRequest, FinishReason, MigrationSpec, Room, TokenOutput
from pdserve.sampling.params import PACKED_LOGPROB
from router.protocol.errors import answer_does_not_fit

REPLAY_BATCH_TOKENS = 128  # after which other streams get their turn


async def resume_choices(
    processor: InputProcessor,
    choices: list[Choice],
    resumed: ResumeState,
    headers: RouterHeaders,
    bootstrap: BootstrapFields,
    on_replayed: Callable[[Choice], Awaitable[None]],
) -> None:
    """Brings the choices to where the log leaves them, and awaits `on_replayed` for each that gained tokens.

    A migration calls it twice with the same choices: at its pre-copy, and with a longer log at its cutover.
    """
    engine = processor.engine
    engine_info = engine.info
    ticket = resumed.migration_ticket
    if not all(index < len(choices) and choices[index].prompt.index in resumed.prompts for index in resumed.tokens):
        raise malformed_log("a token belongs to no prompt that has begun")
    if ticket is not None and not engine_info.can_migrate:
        raise RequestError(f"this {engine.role} worker cannot take over a running request", 409)

    for choice in choices:
        started = resumed.prompts.get(choice.prompt.index)
        if started is None:
            continue  # its prompt starts afresh
        if choice.index_in_prompt == 0:
            _restore_prompt(choice.prompt, started, engine_info.vocab_size)
        logged = resumed.tokens.get(choice.index, [])
        finish_reason = resumed.finish_reasons.get(choice.index)
        if not _fits(choice.prompt.request, len(logged), engine_info, headers, is_finished=finish_reason is not None):
            raise RequestError(answer_does_not_fit(engine.role), 409)

        if headers.reads_response:
            new_tokens = logged[len(choice.tokens) :]
            await _replay(choice, new_tokens, finish_reason or {}, engine_info.vocab_size)
            if new_tokens:
                await on_replayed(choice)
        choice.finish_reason = choice.logged_finish_reason = finish_reason

        if finish_reason is None:
            request = _continuation(choice, logged, next(engine.request_ids), engine_info.vocab_size)
            if ticket is not None:
                request = _with_migration(request, choice, ticket, processor.bootstrap_room(bootstrap, 0))
            choice.engine_request = request

    if ticket is not None and not all(each.finish_reason or each.engine_request.migration for each in choices):
        raise malformed_log("a prompt that has not begun cannot move")


def _restore_prompt(prompt: PromptState, started: PromptStarted, vocab_size: int) -> None:
    logprobs = started.prefill_stats.prompt_logprobs
    row_bytes = prompt.request.params.logprobs_per_token * PACKED_LOGPROB.size
    if len(logprobs) % row_bytes or not all(0 <= id < vocab_size for id, _ in PACKED_LOGPROB.iter_unpack(logprobs)):
        raise malformed_log("a prompt's logprobs are not those that the request asks for")
    prompt.is_resumed = True
    prompt.rid = started.rid
    prompt.arrival_time = started.arrival_time
    prompt.first_token_time = started.first_token_time
    prompt.prefill_stats = started.prefill_stats
    prompt.replica = started.replica


def _fits(
    request: EngineRequest, num_tokens: int, engine_info: EngineInfo, headers: RouterHeaders, *, is_finished: bool
) -> bool:
    """Whether this worker can hold a choice with so many tokens, and add one to it unless it has finished."""
    if is_finished:
        return num_tokens <= engine_info.context_length
    if headers.role_in_request != "prefill" and num_tokens and num_tokens >= request.params.max_new_tokens:
        return False
    return len(request.prompt) + num_tokens < min(engine_info.context_length, engine_info.max_request_tokens)


async def _replay(choice: Choice, logged: list[LoggedToken], finish_reason: dict[str, Any], vocab_size: int) -> None:
    """Gives logged tokens to the choice, as if the engine had just generated them."""
    # The last token ends as the engine ended it. A stop string is found again in the text.
    engine_finish: FinishReason | None = None
    if finish_reason.get("type") == "length":
        engine_finish = "length"
    elif type(finish_reason.get("matched")) is int:
        engine_finish = "stop"

    for count, logged_token in enumerate(logged, 1):
        if count % REPLAY_BATCH_TOKENS == 0:
            await asyncio.sleep(0)
        token = unpack_token(logged_token, choice.prompt.request.params, vocab_size)
        output = TokenOutput(0, choice.index_in_prompt, token, engine_finish if count == len(logged) else None)
        choice.append(output, handed_over=False)
    choice.num_logged_tokens = len(choice.tokens)


def _continuation(choice: Choice, logged: list[LoggedToken], request_id: int, vocab_size: int) -> EngineRequest:
    """The engine request that goes on with one choice after its logged tokens."""
    token_ids = [token_id for token_id, _ in logged]
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
        raise malformed_log("a token is outside the vocabulary")
    request = choice.prompt.request
    room = request.room
    if room is not None:
        # Each choice needs a room, clear of those of the body's other prompts. The first keeps its prompt's.
        room = Room(room.server, (room.number + choice.index_in_prompt * MAX_SEQUENCES) % 2**63)
    return replace(
        request,
        id=request_id,
        params=replace(request.params, num_choices=1, prompt_logprobs_from=None),
        first_choice=choice.index_in_prompt,
        resumed_tokens=token_ids,
        room=room,
    )


def _with_migration(
    request: EngineRequest, choice: Choice, ticket: MigrationTicket, source: Room | None
) -> EngineRequest:
    """The same request, with its KV cache coming from the worker at `source` in place of a prefill."""
    if source is None or choice.index not in ticket.rooms or not request.resumed_tokens:
        raise malformed_log("a choice that moves has no room, or no token")
    room = Room(source.server, ticket.rooms[choice.index])
    return replace(request, room=room, migration=MigrationSpec(ticket.is_cutover))
