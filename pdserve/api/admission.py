"""From what a client asked for to requests that the engine can trust."""

import secrets
from dataclasses import dataclass
from typing import TypeVar

from pdserve.api.bodies import Bootstrap, Sampling, refuse
from pdserve.api.text import TextRules
from pdserve.config import DEFAULT_BOOTSTRAP_PORT, Role
from pdserve.errors import RequestError
from pdserve.protocol import Ready
from pdserve.request import Address, Room
from pdserve.sampling.params import SamplingParams

MARKER_HOST = "2.2.2.2"  # never contacted: it means "skip the transfer"
MAX_SEQUENCES = 4096  # prompts times choices, in one body
GREEDY_BELOW = 1e-6

Item = TypeVar("Item")


@dataclass(frozen=True)
class Wish:
    """One prompt of a body, in terms that all routes share."""

    prompt: str | list[int]
    sampling: Sampling
    max_tokens: int | None  # None: `default_tokens`, or as many as fit
    default_tokens: int | None
    min_tokens: int | None
    seed: int | None
    top_logprobs: int | None
    templated: bool = False  # the text already has its special tokens

    @property
    def text_rules(self) -> TextRules:
        stop = self.sampling.stop
        strings = tuple(filter(None, [stop] if isinstance(stop, str) else stop or ()))
        return TextRules(strings, bool(self.sampling.no_stop_trim), self.sampling.skip_special_tokens is not False)


def sampling_params(wish: Wish, prompt: list[int], limits: Ready, role: Role, end_of_text: set[int]) -> SamplingParams:
    s = wish.sampling
    refuse(
        json_schema=s.json_schema, regex=s.regex, ebnf=s.ebnf, structural_tag=s.structural_tag, stop_regex=s.stop_regex
    )
    if not prompt:
        raise RequestError("the prompt is empty")
    for name, ids in (("the prompt", prompt), ("stop_token_ids", s.stop_token_ids), ("logit_bias", s.logit_bias)):
        if ids and not 0 <= min(ids) <= max(ids) < limits.vocab_size:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise RequestError(f"token id {wrong} in {name} is outside the vocabulary of {limits.vocab_size} tokens")
    stop_ids = {*(s.stop_token_ids or ()), *(() if s.ignore_eos else end_of_text)}
    temperature = 1.0 if s.temperature is None else s.temperature
    return SamplingParams(
        max_new_tokens=_new_tokens(wish, len(prompt), limits, role),
        min_new_tokens=wish.min_tokens or 0,
        choices=s.n or 1,
        temperature=0.0 if temperature < GREEDY_BELOW or s.top_k == 1 else temperature,
        top_k=max(0, s.top_k or 0),
        top_p=s.top_p or 1.0,
        min_p=s.min_p or 0.0,
        frequency_penalty=s.frequency_penalty or 0.0,
        presence_penalty=s.presence_penalty or 0.0,
        repetition_penalty=s.repetition_penalty or 1.0,
        logit_bias=tuple(sorted((s.logit_bias or {}).items())),
        stop_token_ids=tuple(sorted(token for token in stop_ids if 0 <= token < limits.vocab_size)),
        top_logprobs=wish.top_logprobs and min(wish.top_logprobs, limits.vocab_size),
    )


def seed(wish: Wish, index: int, from_router: str | None) -> int:
    if wish.seed is not None:
        return wish.seed % 2**63
    if from_router is None:
        return secrets.randbits(63)
    if not (from_router.isascii() and from_router.isdigit() and len(from_router) < 20):
        raise RequestError("the x-pdserve-seed header must be a 63-bit number")
    return (int(from_router) + index) % 2**63


def room(fields: Bootstrap, index: int) -> Room | None:
    """Where the body's prompt at `index` is handed over. None for the marker host."""
    host, number = _entry(fields.bootstrap_host, index), _entry(fields.bootstrap_room, index)
    if host == MARKER_HOST:
        return None
    if host is None or number is None:
        raise RequestError(
            f"{'bootstrap_room' if number is None else 'bootstrap_host'} is missing: this worker does half of a "
            "request. Send it to the load balancer, or run `pdserve serve`."
        )
    server = Address(host.strip("[]"), _entry(fields.bootstrap_port, index) or DEFAULT_BOOTSTRAP_PORT)
    return Room(server, number if isinstance(fields.bootstrap_room, list) else (number + index) % 2**63)


def _entry(field: Item | list[Item | None] | None, index: int) -> Item | None:
    if isinstance(field, list):
        return field[index] if index < len(field) else None
    return field


def _new_tokens(wish: Wish, length: int, limits: Ready, role: Role) -> int:
    """What can never fit is refused. A length that the client did not choose is cut to fit instead."""
    wanted = max(1, wish.min_tokens or 0) if wish.max_tokens is None else wish.max_tokens
    if (wish.min_tokens or 0) > wanted:
        raise RequestError(f"the minimum of {wish.min_tokens} new tokens is above the maximum of {wanted}")
    for limit, name in ((limits.context_length, "context length"), (limits.pool_tokens, "pool")):
        if length + (1 if role == "prefill" else wanted) > limit:
            cause = "the prompt is too long" if length >= limit else "max_tokens or max_new_tokens is too large"
            raise RequestError(
                f"{cause}: a prompt of {length} and an answer of {wanted} tokens can never fit "
                f"the {role} worker's {name} of {limit}"
            )
    if wish.max_tokens is not None:
        return wanted
    room_left = min(limits.context_length, limits.pool_tokens) - length
    return max(wanted, min(wish.default_tokens or room_left, room_left))
