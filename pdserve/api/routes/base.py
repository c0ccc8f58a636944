"""`RouteHandler`: what each generation route implements."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import msgspec

from pdserve.api.acceptance import acceptance_fields
from pdserve.api.failover.resume_log import PromptStarted
from pdserve.api.input.bodies import CommonFields
from pdserve.api.input.generate_input import GenerateInput
from pdserve.api.input.headers import RouterHeaders
from pdserve.api.input.processor import InputProcessor
from pdserve.api.output.choice import Choice


class RouteHandler(ABC):
    """Translates one request between its route's JSON and the shared forms: `GenerateInput` in, and `Choice` out.

    There is one for each request, so `parse_body` may keep on it whatever the response depends on. Its methods may run
    on a thread, but never two at once.
    """

    is_cumulative = False  # each streamed event repeats all that came before

    def __init__(
        self, processor: InputProcessor, common: CommonFields, headers: RouterHeaders, resumed: PromptStarted | None
    ) -> None:
        """If another worker began the response, `resumed` has the id, time and format that it must keep."""
        self.config = processor.config
        self.model = processor.model
        self.tokenizer = processor.tokenizer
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
    def stream_event(self, choice: Choice, choices: list[Choice]) -> Any:
        """The next stream event, as a JSON value: this choice's new text and tokens."""

    def closing_events(self, choices: list[Choice]) -> Iterable[Any]:
        """The JSON values of any events that follow the end of the last choice."""
        return ()

    def repeated_bytes(self, choice: Choice) -> int:
        """How much the choice's next event would repeat of its earlier ones."""
        return 0

    def _speculation_fields(self, choices: list[Choice]) -> dict[str, Any]:
        """What came of these choices' draft tokens. A worker that does not speculate says nothing."""
        if self.config.speculative_algorithm == "none":
            return {}
        return acceptance_fields(choice.acceptance for choice in choices)


def pre_encoded(value: Any) -> msgspec.Raw:
    """A part of a response, encoded by itself: one long call would hold the GIL, and its objects much memory."""
    return msgspec.Raw(msgspec.json.encode(value))
