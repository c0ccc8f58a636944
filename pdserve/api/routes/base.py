"""`RouteHandler`: what each generation route implements."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from pdserve.api.acceptance import acceptance_fields
from pdserve.api.failover.resume_log import PromptStarted
from pdserve.api.input.bodies import CommonFields, OpenAIBody, SamplingDefaults
from pdserve.api.input.generate_input import GenerateInput
from pdserve.api.input.headers import RouterHeaders
from pdserve.api.input.parsing import refuse_unsupported
from pdserve.api.input.processor import InputProcessor
from pdserve.api.output.choice import Choice
from pdserve.errors import RequestError
from router.protocol.apis import OPENAI, Api


class RouteHandler(ABC):
    """Translates one request between its route's JSON and the shared forms: `GenerateInput` in, and `Choice` out.

    There is one for each request, so `parse_body` may keep on it whatever the response depends on. Its methods may run
    on a thread, but never two at once.
    """

    api: Api = OPENAI  # which gives errors and events their form
    is_cumulative = False  # each streamed event repeats all that came before

    def __init__(
        self, processor: InputProcessor, common: CommonFields, headers: RouterHeaders, resumed: PromptStarted | None
    ) -> None:
        """If another worker began the response, `resumed` has the id, time and format that it must keep."""
        self.config = processor.config
        self.model = processor.model
        self.tokenizer = processor.tokenizer
        self._speculates = processor.engine.info.max_drafts > 0
        self.common = common
        self.headers = headers
        self.resumed = resumed
        self.created = int(time.time()) if resumed is None else resumed.created

    @abstractmethod
    def parse_body(self, raw: bytearray) -> list[GenerateInput]:
        """Parses the request's JSON into an input for each of its prompts."""

    @abstractmethod
    def full_response(self, choices: list[Choice]) -> Any:
        """The JSON value of a response that is not streamed.

        An iterator may stand for its list of choices, so that only one of them is in memory as JSON at a time.
        """

    @abstractmethod
    def stream_events(self, choice: Choice, choices: list[Choice]) -> list[Any]:
        """The next stream events, as JSON values: this choice's new text and tokens."""

    def closing_events(self, choices: list[Choice]) -> Iterable[Any]:
        """The JSON values of any events that follow the end of the last choice."""
        return ()

    def repeated_bytes(self, choice: Choice) -> int:
        """How much the choice's next event would repeat of its earlier ones."""
        return 0

    def _check_and_fill_in(self, body: OpenAIBody) -> None:
        """Refuses what is not supported, and fills in the model's sampling defaults."""
        refuse_unsupported(body)
        if body.best_of not in (None, 1, body.n):
            raise RequestError("best_of is not supported, unless it is 1 or n")
        if (body.model or "").startswith(f"{self.model.name}:"):
            raise RequestError(f"the model {body.model} names a LoRA adapter, and LoRA is not supported")
        for name in SamplingDefaults.__struct_fields__:
            if getattr(body, name) is None:
                setattr(body, name, getattr(self.model.defaults, name))

    def _name_response(self, id_prefix: str) -> str:
        """The response's id, which it keeps on another worker. It is its prompts' rid too, for /abort_request."""
        rid = self.common.rid or (self.resumed.rid if self.resumed else id_prefix + uuid.uuid4().hex)
        self.common.rid = rid
        return rid if isinstance(rid, str) else rid[0]

    def _speculation_fields(self, choices: list[Choice]) -> dict[str, Any]:
        """What came of these choices' draft tokens. A worker that does not speculate says nothing."""
        if not self._speculates:
            return {}
        return acceptance_fields(choice.acceptance for choice in choices)


MakeHandler = Callable[[InputProcessor, CommonFields, RouterHeaders, PromptStarted | None], RouteHandler]


def pre_encoded(value: Any) -> msgspec.Raw:
    """A part of a response, encoded by itself: one long call would hold the GIL, and its objects much memory."""
    return msgspec.Raw(msgspec.json.encode(value))
