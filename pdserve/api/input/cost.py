"""Bounds what one request may cost, over the product of its sizes.

A refusal depends on the body and the tokenizer alone, and never on a worker's role, context or pool. So both legs of a
pair decide alike, and so does a worker that continues the answer.
"""

from msgspec.structs import replace

from pdserve.api.input import limits
from pdserve.api.input.validation import GenerateInput
from pdserve.config import Role
from pdserve.errors import RequestError
from pdserve.ipc.messages import EngineReady
from pdserve.sampling.params import SamplingParams

SHORTEST_CUT = 128  # tokens. An answer whose length the client left open is cut to fit, but to no fewer than these.
SPLIT = "send fewer prompts or choices in each request"


class RequestCost:
    """The running cost of one body. What is known before tokenizing is checked at once."""

    def __init__(self, wishes: list[GenerateInput], engine: EngineReady, role: Role) -> None:
        _require("prompts times choices", sum(map(_choices, wishes)), limits.MAX_SEQUENCES, SPLIT)
        biases = sum(len(wish.sampling.logit_bias or ()) for wish in wishes)
        _require("prompts times the entries of logit_bias", biases, limits.MAX_VALUES, "send fewer prompts in each")
        new_tokens = sum(_choices(wish) * _least_tokens(wish) for wish in wishes)
        _require(
            "max_tokens or max_new_tokens is too large: prompts times choices times new tokens",
            new_tokens,
            limits.MAX_NEW_TOKENS,
            f"lower it, leave it out, or {SPLIT}",
        )
        logprobs = sum(_choices(wish) * _least_tokens(wish) * _logprobs_per_token(wish) for wish in wishes)
        _require(
            "prompts times choices times new tokens times the logprobs of each token",
            logprobs,
            limits.MAX_LOGPROBS,
            f"ask for fewer top logprobs, token_ids_logprob or new tokens, or {SPLIT}",
        )
        open_ended = [wish for wish in wishes if wish.max_tokens is None]
        open_choices = sum(map(_choices, open_ended))
        open_logprobs = sum(_choices(wish) * _logprobs_per_token(wish) for wish in open_ended)
        self._spare_tokens = (limits.MAX_NEW_TOKENS - new_tokens) // max(1, open_choices)  # for each open choice
        if open_logprobs:
            self._spare_tokens = min(self._spare_tokens, (limits.MAX_LOGPROBS - logprobs) // open_logprobs)
        self._prompt_tokens = self._context_tokens = self._prompt_logprobs = 0

    def charge(self, wish: GenerateInput, prompt_length: int, params: SamplingParams) -> SamplingParams:
        """Adds one prompt, and returns the parameters that it runs with."""
        self._prompt_tokens += prompt_length
        _require("the tokens of all prompts", self._prompt_tokens, limits.MAX_VALUES, "send fewer prompts in each")
        self._context_tokens += prompt_length * params.num_choices
        _require("the tokens of all prompts times choices", self._context_tokens, limits.MAX_CONTEXT_TOKENS, SPLIT)
        self._prompt_logprobs += (
            len(params.prompt_logprob_rows(prompt_length)) * params.logprobs_per_token * params.num_choices
        )
        _require(
            "prompt logprobs, with their alternatives, times choices",
            self._prompt_logprobs,
            limits.MAX_PROMPT_LOGPROBS,
            f"ask for fewer top logprobs, or {SPLIT}",
        )
        most = _least_tokens(wish) + self._spare_tokens
        if wish.max_tokens is None and params.max_new_tokens > most:
            return replace(params, max_new_tokens=most)
        return params


def _require(product: str, value: int, most: int, way_out: str) -> None:
    if value > most:
        raise RequestError(f"{product} must not exceed {most} in one request, and come to {value} here: {way_out}")


def _choices(wish: GenerateInput) -> int:
    return wish.sampling.n or 1


def _least_tokens(wish: GenerateInput) -> int:
    """The new tokens that each choice must be allowed."""
    if wish.max_tokens is not None:
        return wish.max_tokens
    return max(wish.min_tokens or 0, min(wish.default_max_tokens or SHORTEST_CUT, SHORTEST_CUT))


def _logprobs_per_token(wish: GenerateInput) -> int:
    return 0 if wish.top_logprobs is None else 1 + wish.top_logprobs + len(wish.logprob_ids)
