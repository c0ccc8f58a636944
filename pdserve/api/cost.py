"""Bounds what one request may cost, over the product of its sizes."""

from pdserve.api import limits
from pdserve.api.admission import Wish
from pdserve.config import Role
from pdserve.errors import RequestError
from pdserve.protocol import Ready
from pdserve.sampling.params import SamplingParams


class RequestCost:
    """The running cost of one body. What is known before tokenizing is checked at once."""

    def __init__(self, wishes: list[Wish], engine: Ready, role: Role) -> None:
        if sum(wish.sampling.n or 1 for wish in wishes) > limits.MAX_SEQUENCES:
            raise RequestError(f"prompts times choices must not exceed {limits.MAX_SEQUENCES}")
        if sum(len(wish.sampling.logit_bias or ()) for wish in wishes) > limits.MAX_VALUES:
            raise RequestError(f"prompts times the entries of logit_bias must not exceed {limits.MAX_VALUES}")
        self._prompt_logprobs = 0

    def charge(self, wish: Wish, prompt_length: int, params: SamplingParams) -> SamplingParams:
        """Adds one prompt, and returns the parameters that it runs with."""
        self._prompt_logprobs += len(params.scored_rows(prompt_length)) * params.score_width * params.choices
        if self._prompt_logprobs > limits.MAX_PROMPT_LOGPROBS:
            raise RequestError(f"a body must not ask for more than {limits.MAX_PROMPT_LOGPROBS} prompt logprobs")
        return params
