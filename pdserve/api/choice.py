"""A body's prompts and their choices, as they grow."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pdserve.api.admission import Wish
from pdserve.api.text import TextRules, TextStream
from pdserve.api.tokenizer import Tokenizer
from pdserve.errors import ABORTED
from pdserve.replies.pieces import Content, Ending, Piece
from pdserve.replies.style import Plan
from pdserve.request import Output, Receipt, Request
from pdserve.sampling.params import SCORE, Token

NO_TOKENS = {"type": "length", "length": 0}  # also how routers expect a prefill worker to finish


@dataclass(eq=False)
class Prompt:
    index: int
    rid: str
    wish: Wish
    request: Request
    rules: TextRules
    plan: Plan
    request_id: str = ""  # of the HTTP request, as logs and traces have it
    receipt: Receipt = field(default_factory=Receipt)
    replica: int = 0
    started: float = field(default_factory=time.time)  # by a clock that another worker can go on with
    first_token: float | None = None

    def scored(self) -> Iterator[Token]:
        """Its tokens whose logprobs were asked for. The first has none, since nothing listed comes before it."""
        request, start = self.request, self.wish.listed_from
        if start is None or start == len(request.prompt):
            return
        yield Token(request.prompt[start])
        scores, row_bytes = self.receipt.scores, request.params.score_width * SCORE.size
        for row_start in range(0, len(scores), row_bytes):
            yield Token.unpack(scores[row_start : row_start + row_bytes], request.params)

    def timings(self) -> dict[str, Any]:
        receipt, decoding = self.receipt, 0.0 if self.first_token is None else max(0.0, time.time() - self.first_token)
        stages = {"queue": receipt.queue, "prefill": receipt.prefill, "transfer": receipt.transfer, "decode": decoding}
        return {f"{stage}_ms": round(seconds * 1000, 2) for stage, seconds in stages.items()} | {
            "transfer_bytes": receipt.transfer_bytes,
            "transfer_backend": receipt.transfer_backend,
        }


class Choice:
    """`text` and `pieces` hold what its client has not been told yet, and `tokens` from `told` on."""

    def __init__(self, index: int, number: int, prompt: Prompt, tokenizer: Tokenizer) -> None:
        self.index, self.number, self.prompt = index, number, prompt  # among the body's choices, and its prompt's
        answer_finder = prompt.plan.reader() if prompt.wish.stops_skip_reasoning else None
        self.stream = TextStream(tokenizer, prompt.request.prompt, prompt.rules, answer_finder)
        self._tokenizer, self._reader = tokenizer, prompt.plan.reader()
        self.tokens: list[Token] = []
        self._texts: list[str] = []  # adding to one string would copy it for each token
        self.pieces: list[Piece] = []
        self.told = self.reasoning_tokens = self.preemptions = 0
        self.finish: dict[str, Any] | None = None
        self.leg, self.replica = prompt.request, 0  # what it runs as in the engine, and where
        self.noted = 0  # tokens that our balancer has notes of
        self.noted_finish: dict[str, Any] | None = None

    @property
    def news(self) -> list[Token]:
        return self.tokens[self.told :]

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def mark_told(self) -> None:
        self.told, self._texts, self.pieces = len(self.tokens), [], []

    def extend(self, output: Output, *, handed_over: bool) -> None:
        prompt, token = self.prompt, output.token
        if output.receipt is not None and prompt.first_token is None:
            prompt.receipt, prompt.replica, prompt.first_token = output.receipt, output.replica, time.time()
        if prompt.wish.max_tokens == 0:  # the token came with the prompt's logprobs
            self.finish = NO_TOKENS
            return
        self.tokens.append(token)
        self.preemptions, self.replica = output.preemptions, output.replica
        ends_text = output.finish == "stop"
        shown = None if ends_text and not prompt.rules.keep_stop else token.id
        may_stop = len(self.tokens) > prompt.request.params.min_new_tokens
        text = self.stream.push(shown, last=bool(output.finish), may_stop=may_stop, ends_text=ends_text)
        if handed_over:
            self.finish = NO_TOKENS
        elif self.stream.matched is not None:
            self.finish = {"type": "stop", "matched": self.stream.matched}
        elif output.finish == "stop":
            self.finish = {"type": "stop", "matched": token.id}
        elif output.finish == "length":
            self.finish = {"type": "length", "length": len(self.tokens)}
        ending: Ending = "model" if ends_text else "limit"
        self._read(text, token.id, ending if self.stream.matched is None else "stop rule")

    def abort(self) -> None:
        """What was held back stays back, since it may be the start of a stop string."""
        self.finish = {"type": "abort", "message": ABORTED.message, "status_code": None, "err_type": None}
        self._read("", None, "limit")

    def _read(self, text: str, token: int | None, ending: Ending) -> None:
        self._texts.append(text)
        reader, in_pieces = self._reader, self.prompt.wish.in_pieces
        if reader is None or not in_pieces:
            self.pieces.append(Content(text))
        if reader is not None:
            if not in_pieces:  # it only counts, and needs the markers that the text lacks
                text = "" if token is None else self._tokenizer.piece(token).decode(errors="replace")
            reasoning, pieces = reader.reasoning, reader.push(text, last=self.finish is not None, ending=ending)
            self.pieces += pieces if in_pieces else ()
            self.reasoning_tokens += token is not None and (reasoning or reader.reasoning)
