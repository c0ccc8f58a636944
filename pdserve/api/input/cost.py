"""Bounds what one request may cost, over the product of its sizes: prompts, choices, tokens and logprobs.

A refusal depends on the body and the tokenizer alone, and never on a worker's role, context or pool. So the prefill and
the decode worker decide alike, and so does a worker that resumes the response.
"""

from msgspec.structs import replace

from pdserve.api.input import limits
from pdserve.api.input.generate_input import GenerateInput
from pdserve.errors import RequestError
from pdserve.sampling.params import SamplingParams

MIN_OPEN_ENDED_TOKENS = 128  # an output whose length the client left open is cut to fit, but to no fewer than these
SPLIT_ADVICE = "send fewer prompts or choices in each request"


class RequestCost:
    """The running cost of one body. What is known before tokenizing is checked at once."""

    def __init__(self, inputs: list[GenerateInput]) -> None:
        _require("prompts times choices", sum(map(_num_choices, inputs)), limits.MAX_SEQUENCES, SPLIT_ADVICE)
        num_biases = sum(len(input.sampling.logit_bias or ()) for input in inputs)
        _require("prompts times the entries of logit_bias", num_biases, limits.MAX_VALUES, "send fewer prompts in each")
        new_tokens = sum(_num_choices(input) * _guaranteed_tokens(input) for input in inputs)
        _require(
            "max_tokens or max_new_tokens is too large: prompts times choices times new tokens",
            new_tokens,
            limits.MAX_NEW_TOKENS,
            f"lower it, leave it out, or {SPLIT_ADVICE}",
        )
        logprobs = sum(_num_choices(input) * _guaranteed_tokens(input) * _logprobs_per_token(input) for input in inputs)
        _require(
            "prompts times choices times new tokens times the logprobs of each token",
            logprobs,
            limits.MAX_LOGPROBS,
            f"ask for fewer top logprobs, token_ids_logprob or new tokens, or {SPLIT_ADVICE}",
        )

        # What is left of both limits is shared equally by the choices that have no max_tokens.
        open_ended = [input for input in inputs if input.max_tokens is None]
        open_choices = sum(map(_num_choices, open_ended))
        open_logprobs = sum(_num_choices(input) * _logprobs_per_token(input) for input in open_ended)
        self._spare_tokens = (limits.MAX_NEW_TOKENS - new_tokens) // max(1, open_choices)
        if open_logprobs:
            self._spare_tokens = min(self._spare_tokens, (limits.MAX_LOGPROBS - logprobs) // open_logprobs)

        self._prompt_tokens = 0
        self._context_tokens = 0
        self._prompt_logprobs = 0

    def charge(self, input: GenerateInput, prompt_length: int, params: SamplingParams) -> SamplingParams:
        """Adds one tokenized prompt. Returns its parameters, with an open-ended length cut to its share."""
        self._prompt_tokens += prompt_length
        _require("the tokens of all prompts", self._prompt_tokens, limits.MAX_VALUES, "send fewer prompts in each")
        self._context_tokens += prompt_length * params.num_choices
        _require(
            "the tokens of all prompts times choices", self._context_tokens, limits.MAX_CONTEXT_TOKENS, SPLIT_ADVICE
        )
        num_rows = len(params.prompt_logprob_rows(prompt_length))
        self._prompt_logprobs += num_rows * params.logprobs_per_token * params.num_choices
        _require(
            "prompt logprobs, with their alternatives, times choices",
            self._prompt_logprobs,
            limits.MAX_PROMPT_LOGPROBS,
            f"ask for fewer top logprobs, or {SPLIT_ADVICE}",
        )
        allowed_tokens = _guaranteed_tokens(input) + self._spare_tokens
        if input.max_tokens is None and params.max_new_tokens > allowed_tokens:
            return replace(params, max_new_tokens=allowed_tokens)
        return params


def _require(product: str, value: int, limit: int, advice: str) -> None:
    if value > limit:
        raise RequestError(f"{product} must not exceed {limit} in one request, and come to {value} here: {advice}")


def _num_choices(input: GenerateInput) -> int:
    return input.sampling.n or 1


def _guaranteed_tokens(input: GenerateInput) -> int:
    """The new tokens that each choice must be allowed."""
    if input.max_tokens is not None:
        return input.max_tokens
    default = input.default_max_tokens or MIN_OPEN_ENDED_TOKENS
    return max(input.min_tokens or 0, min(default, MIN_OPEN_ENDED_TOKENS))


def _logprobs_per_token(input: GenerateInput) -> int:
    return 0 if input.top_logprobs is None else 1 + input.top_logprobs + len(input.logprob_ids)
