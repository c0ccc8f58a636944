"""Takes up an answer that another worker began: its tokens go through the same text rules and parsers again."""

import asyncio
from functools import partial

from msgspec.structs import replace

from pdserve.api import admission
from pdserve.api.bodies import Bootstrap
from pdserve.api.choice import Choice
from pdserve.api.dialect import Dialect, aside
from pdserve.api.notes import Past, malformed, noted_token
from pdserve.errors import RequestError
from pdserve.request import Finish, Move, Output, Room
from pdserve.sampling.params import SCORE

TURN_TOKENS = 128  # after which other streams get their turn
INLINE_TOKENS = 1000


async def resume(dialect: Dialect, choices: list[Choice], bootstrap: Bootstrap) -> None:
    """Each choice of a prompt that has begun becomes a request of its own. It may be called again, with more notes."""
    service, past = dialect.service, dialect.caller.past
    if not all(index < len(choices) and choices[index].prompt.index in past.prompts for index in past.tokens):
        raise malformed("a token belongs to no prompt that has begun")
    if past.crossing is not None and not service.limits.migrates:
        raise RequestError(f"this {service.engine.role} worker cannot take over a running request", 409)
    for choice in choices:
        if (begun := past.prompts.get(choice.prompt.index)) is None:
            continue
        prompt, request = choice.prompt, choice.prompt.request
        prompt.rid, prompt.receipt, prompt.replica = begun.rid, begun.receipt, begun.replica
        prompt.started, prompt.first_token = begun.started, begun.first_token
        if not choice.number:
            _check_scores(choice, service.limits.vocab_size)
        noted = past.tokens.get(choice.index, [])
        if not _fits(dialect, choice, len(noted), ended=choice.index in past.finishes):
            raise RequestError(f"the answer so far does not fit this {service.engine.role} worker", 409)
        if dialect.caller.reads:
            await _replay(dialect, choices, choice, noted[len(choice.tokens) :])
        choice.finish = choice.noted_finish = past.finishes.get(choice.index)
        if choice.finish is None:
            tokens, params = [token for token, _ in noted], replace(request.params, choices=1, score_from=None)
            if tokens and not 0 <= min(tokens) <= max(tokens) < service.limits.vocab_size:
                raise malformed("a token is outside the vocabulary")
            room, move = _way(past, choice, bootstrap, service.config.peer_bootstrap_port)
            leg = replace(request, id=next(service.engine.ids), params=params, choice=choice.number, resumed=tokens)
            choice.leg = replace(leg, room=room, move=move)
    if past.crossing is not None and not all(choice.finish or choice.leg.move for choice in choices):
        raise malformed("a prompt that has not begun cannot move")


def _fits(dialect: Dialect, choice: Choice, tokens: int, *, ended: bool) -> bool:
    limits, request = dialect.service.limits, choice.prompt.request
    if ended:
        return tokens <= limits.context_length
    spent = dialect.caller.role != "prefill" and tokens and tokens >= request.params.max_new_tokens
    return not spent and len(request.prompt) + tokens < min(limits.context_length, limits.pool_tokens)


async def _replay(dialect: Dialect, choices: list[Choice], choice: Choice, noted: list[tuple[int, bytes]]) -> None:
    params, vocab = choice.prompt.request.params, dialect.service.limits.vocab_size
    finish = dialect.caller.past.finishes.get(choice.index, {})
    last: Finish | None = "stop" if type(finish.get("matched")) is int else None
    last = "length" if finish.get("type") == "length" else last
    for count, (number, scores) in enumerate(noted, 1):
        if not count % TURN_TOKENS:
            await asyncio.sleep(0)
        token = noted_token(number, scores, params, vocab)
        choice.extend(Output(0, choice.number, token, last if count == len(noted) else None), handed_over=False)
    choice.noted = len(choice.tokens)
    if noted and dialect.routing.stream:  # the client has had this event, and the dialect must know what was in it
        await aside(len(noted) * params.score_width > INLINE_TOKENS, partial(dialect.event, choice, choices))
        choice.mark_told()


def _check_scores(choice: Choice, vocab: int) -> None:
    scores, params = choice.prompt.receipt.scores, choice.prompt.request.params
    if len(scores) % (params.score_width * SCORE.size) or not all(0 <= n < vocab for n, _ in SCORE.iter_unpack(scores)):
        raise malformed("a prompt's logprobs are not those that the request asks for")


def _way(past: Past, choice: Choice, bootstrap: Bootstrap, usual_port: int) -> tuple[Room | None, Move | None]:
    if past.crossing is None:
        room = choice.prompt.request.room
        return room and admission.resumed_room(room, choice.number), None
    room = admission.room(bootstrap, 0, usual_port)
    if room is None or choice.index not in past.crossing.rooms or not past.tokens.get(choice.index):
        raise malformed("a choice that moves has no room, or no token")
    return Room(room.server, past.crossing.rooms[choice.index]), Move(past.crossing.whole)
