"""`Choice`: one generated sequence of a response, which grows by a token with each of the engine's outputs."""

import asyncio
import time
from typing import Any

from pdserve.api.acceptance import Acceptance
from pdserve.api.input.processor import PromptState
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.api.output.text_stream import TextStream
from pdserve.errors import ABORTED
from pdserve.ipc.request import TokenOutput
from pdserve.parsers.deltas import ContentDelta, Delta, StopCause
from pdserve.sampling.params import SampledToken

NO_TOKENS = {"type": "length", "length": 0}
"""The finish reason of a choice that generates nothing. Routers expect it of a prefill worker too."""


class Choice:
    """One of a prompt's `n` outputs: its tokens, their text, and how much of that its client has been sent."""

    def __init__(self, index: int, index_in_prompt: int, prompt: PromptState, tokenizer: Tokenizer) -> None:
        self.index = index  # among all the choices of the response
        self.index_in_prompt = index_in_prompt
        self.prompt = prompt
        self.engine_request = prompt.request  # a resumed choice has one of its own
        self.replica = 0

        self.tokens: list[SampledToken] = []
        self.finish_reason: dict[str, Any] | None = None  # in SGLang's form
        self.num_reasoning_tokens = 0
        self.num_preemptions = 0
        self.acceptance = Acceptance()

        self._tokenizer = tokenizer
        self._parser = prompt.output_plan.make_parser()
        reasoning_parser = prompt.output_plan.make_parser() if prompt.input.stops_skip_reasoning else None
        self.text_stream = TextStream(tokenizer, prompt.request.prompt, prompt.text_rules, reasoning_parser)

        # What the client has not been sent yet
        self.num_sent_tokens = 0
        self.unsent_deltas: list[Delta] = []  # the text, parsed into reasoning, content and tool calls
        self._unsent_texts: list[str] = []  # adding to one string would copy it for each token

        # What the balancer has in its resume log
        self.num_logged_tokens = 0
        self.logged_finish_reason: dict[str, Any] | None = None

    @property
    def unsent_tokens(self) -> list[SampledToken]:
        return self.tokens[self.num_sent_tokens :]

    @property
    def unsent_text(self) -> str:
        return "".join(self._unsent_texts)

    def mark_sent(self) -> None:
        self.num_sent_tokens = len(self.tokens)
        self.unsent_deltas = []
        self._unsent_texts = []

    def append(self, output: TokenOutput, *, handed_over: bool) -> None:
        """Adds the next token: detokenizes it, checks the stop rules, and parses its text.

        With `handed_over`, this is a prefill worker, where the first token ends the choice.
        """
        prompt = self.prompt
        token = output.token
        if output.prefill_stats is not None and prompt.first_token_time is None:
            prompt.first_token_time = time.time()
            prompt.prefill_stats = output.prefill_stats
            prompt.replica = output.replica
        if prompt.input.max_tokens == 0:  # the token only came with the prompt's logprobs
            self.finish_reason = NO_TOKENS
            return
        self.tokens.append(token)
        self.acceptance.add_token(output.verification)
        self.num_preemptions = output.preemptions
        self.replica = output.replica

        is_stop_token = output.finish_reason == "stop"
        text = self.text_stream.push(
            None if is_stop_token and not prompt.text_rules.keep_stop else token.id,
            last=output.finish_reason is not None,
            may_stop=len(self.tokens) > prompt.request.params.min_new_tokens,
            is_stop_token=is_stop_token,
        )

        matched_rule = self.text_stream.matched
        if handed_over:
            self.finish_reason = NO_TOKENS
        elif matched_rule is not None:
            self.finish_reason = {"type": "stop", "matched": matched_rule}
        elif is_stop_token:
            self.finish_reason = {"type": "stop", "matched": token.id}
        elif output.finish_reason == "length":
            self.finish_reason = {"type": "length", "length": len(self.tokens)}

        if matched_rule is not None:
            self._add_text(text, token.id, "stop rule")
        else:
            self._add_text(text, token.id, "model" if is_stop_token else "limit")

    def abort(self) -> None:
        """Ends the choice where it is. Text that was held back stays back, since it may begin a stop string."""
        self.finish_reason = {"type": "abort", "message": ABORTED.message, "status_code": None, "err_type": None}
        self._add_text("", None, "limit")

    def _add_text(self, text: str, token: int | None, stop_cause: StopCause) -> None:
        """Adds text to what is unsent, and counts reasoning tokens. `stop_cause` matters only for the last text."""
        self._unsent_texts.append(text)
        parser = self._parser
        if parser is None:
            self.unsent_deltas.append(ContentDelta(text))
            return

        was_reasoning = parser.in_reasoning
        is_last = self.finish_reason is not None
        if self.prompt.input.parse_output:
            self.unsent_deltas += parser.push(text, last=is_last, ending=stop_cause)
        else:
            # The parser only counts. It gets the token's own text, which has the markers that `text` may lack.
            self.unsent_deltas.append(ContentDelta(text))
            token_text = "" if token is None else self._tokenizer.token_bytes(token).decode(errors="replace")
            parser.push(token_text, last=is_last, ending=stop_cause)
        if token is not None and (was_reasoning or parser.in_reasoning):
            self.num_reasoning_tokens += 1


async def make_choices(prompts: list[PromptState], tokenizer: Tokenizer) -> list[Choice]:
    """The empty choices of a response: `n` for each prompt, in the prompts' order."""
    choices: list[Choice] = []
    for prompt in prompts:
        if prompt.index:
            await asyncio.sleep(0)  # a large batch must not hold up streams and health checks
        for index_in_prompt in range(prompt.request.params.num_choices):
            choices.append(Choice(len(choices), index_in_prompt, prompt, tokenizer))
    return choices


def prompts_of(choices: list[Choice]) -> list[PromptState]:
    """The prompts of all the choices of a response, each once."""
    return [choice.prompt for choice in choices if choice.index_in_prompt == 0]
