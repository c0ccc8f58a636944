"""A body's prompts and their choices, as they grow."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pdserve.api.input.tokenizer import Tokenizer
from pdserve.api.input.validation import GenerateInput
from pdserve.api.output.text_stream import TextRules, TextStream
from pdserve.errors import ABORTED
from pdserve.ipc.request import EngineRequest, PrefillStats, TokenOutput
from pdserve.parsers.deltas import ContentDelta, Delta, StopCause
from pdserve.parsers.output_format import OutputPlan
from pdserve.sampling.params import PACKED_LOGPROB, SampledToken

NO_TOKENS = {"type": "length", "length": 0}  # also how routers expect a prefill worker to finish


@dataclass(eq=False)
class PromptState:
    index: int
    rid: str
    input: GenerateInput
    request: EngineRequest
    text_rules: TextRules
    plan: OutputPlan
    request_id: str = ""  # of the HTTP request, as logs and traces have it
    prefill_stats: PrefillStats = field(default_factory=PrefillStats)
    replica: int = 0
    arrival_time: float = field(default_factory=time.time)  # by a clock that another worker can go on with
    first_token_time: float | None = None

    def prompt_logprobs(self) -> Iterator[SampledToken]:
        """Its tokens whose logprobs were asked for. The first has none, since nothing listed comes before it."""
        request, start = self.request, self.input.prompt_logprobs_start
        if start is None or start == len(request.prompt):
            return
        yield SampledToken(request.prompt[start])
        scores, row_bytes = self.prefill_stats.scores, request.params.logprobs_per_token * PACKED_LOGPROB.size
        for row_start in range(0, len(scores), row_bytes):
            yield SampledToken.unpack(scores[row_start : row_start + row_bytes], request.params)

    def timings(self) -> dict[str, Any]:
        receipt, decoding = (
            self.prefill_stats,
            0.0 if self.first_token_time is None else max(0.0, time.time() - self.first_token_time),
        )
        stages = {"queue": receipt.queue, "prefill": receipt.prefill, "transfer": receipt.transfer, "decode": decoding}
        return {f"{stage}_ms": round(seconds * 1000, 2) for stage, seconds in stages.items()} | {
            "transfer_bytes": receipt.transfer_bytes,
            "transfer_backend": receipt.transfer_backend,
        }


class Choice:
    """`text` and `pieces` hold what its client has not been told yet, and `tokens` from `told` on."""

    def __init__(self, index: int, number: int, prompt: PromptState, tokenizer: Tokenizer) -> None:
        self.index, self.index_in_prompt, self.prompt = (
            index,
            number,
            prompt,
        )  # among the body's choices, and its prompt's
        answer_finder = prompt.plan.make_parser() if prompt.input.stops_skip_reasoning else None
        self.text_stream = TextStream(tokenizer, prompt.request.prompt, prompt.text_rules, answer_finder)
        self._tokenizer, self._reader = tokenizer, prompt.plan.make_parser()
        self.tokens: list[SampledToken] = []
        self._texts: list[str] = []  # adding to one string would copy it for each token
        self.pieces: list[Delta] = []
        self.num_sent_tokens = self.num_reasoning_tokens = self.num_preemptions = 0
        self.finish_reason: dict[str, Any] | None = None
        self.engine_request, self.replica = prompt.request, 0  # what it runs as in the engine, and where
        self.num_logged_tokens = 0  # tokens that our balancer has notes of
        self.logged_finish_reason: dict[str, Any] | None = None

    @property
    def unsent_tokens(self) -> list[SampledToken]:
        return self.tokens[self.num_sent_tokens :]

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def mark_sent(self) -> None:
        self.num_sent_tokens, self._texts, self.pieces = len(self.tokens), [], []

    def extend(self, output: TokenOutput, *, handed_over: bool) -> None:
        prompt, token = self.prompt, output.token
        if output.prefill_stats is not None and prompt.first_token_time is None:
            prompt.prefill_stats, prompt.replica, prompt.first_token_time = (
                output.prefill_stats,
                output.replica,
                time.time(),
            )
        if prompt.input.max_tokens == 0:  # the token came with the prompt's logprobs
            self.finish_reason = NO_TOKENS
            return
        self.tokens.append(token)
        self.num_preemptions, self.replica = output.preemptions, output.replica
        ends_text = output.finish_reason == "stop"
        shown = None if ends_text and not prompt.text_rules.keep_stop else token.id
        may_stop = len(self.tokens) > prompt.request.params.min_new_tokens
        text = self.text_stream.push(shown, last=bool(output.finish_reason), may_stop=may_stop, ends_text=ends_text)
        if handed_over:
            self.finish_reason = NO_TOKENS
        elif self.text_stream.matched is not None:
            self.finish_reason = {"type": "stop", "matched": self.text_stream.matched}
        elif output.finish_reason == "stop":
            self.finish_reason = {"type": "stop", "matched": token.id}
        elif output.finish_reason == "length":
            self.finish_reason = {"type": "length", "length": len(self.tokens)}
        ending: StopCause = "model" if ends_text else "limit"
        self._read(text, token.id, ending if self.text_stream.matched is None else "stop rule")

    def abort(self) -> None:
        """What was held back stays back, since it may be the start of a stop string."""
        self.finish_reason = {"type": "abort", "message": ABORTED.message, "status_code": None, "err_type": None}
        self._read("", None, "limit")

    def _read(self, text: str, token: int | None, ending: StopCause) -> None:
        self._texts.append(text)
        reader, in_pieces = self._reader, self.prompt.input.parse_output
        if reader is None or not in_pieces:
            self.pieces.append(ContentDelta(text))
        if reader is not None:
            if not in_pieces:  # it only counts, and needs the markers that the text lacks
                text = "" if token is None else self._tokenizer.token_bytes(token).decode(errors="replace")
            reasoning, pieces = (
                reader.in_reasoning,
                reader.push(text, last=self.finish_reason is not None, ending=ending),
            )
            self.pieces += pieces if in_pieces else ()
            self.num_reasoning_tokens += token is not None and (reasoning or reader.in_reasoning)
