"""Reading an output as a client would put it together."""

import json
from dataclasses import dataclass, field
from itertools import pairwise

from pdserve.parsers.deltas import ArgumentsDelta, ContentDelta, ReasoningDelta, ToolCallStart


@dataclass
class ParsedOutput:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)
    ids: list = field(default_factory=list, compare=False)

    @property
    def decoded_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def read(plan, text, cuts=None, *, ending="model"):
    """The output, which must be the same whole as cut at `cuts`, by default after each character."""
    whole = _assemble(plan.make_parser(), text, [], ending)
    in_parts = _assemble(plan.make_parser(), text, sorted(cuts or range(len(text) + 1)), ending)
    assert (in_parts, in_parts.ids) == (whole, whole.ids)
    return whole


def _assemble(stream_parser, text, cuts, ending):
    if stream_parser is None:
        return ParsedOutput(content=text)
    output = ParsedOutput()
    for number, (start, end) in enumerate(pairwise([0, *cuts, len(text)])):
        for delta in stream_parser.push(text[start:end], last=number == len(cuts), ending=ending):
            match delta:
                case ReasoningDelta(part) if part:
                    output.reasoning += part
                case ContentDelta(part) if part:
                    output.content += part
                case ToolCallStart(index, name, call_id) if index == len(output.calls):
                    output.calls.append((name, ""))
                    output.ids.append(call_id)
                case ArgumentsDelta(index, part) if part and index == len(output.calls) - 1:
                    output.calls[index] = (output.calls[index][0], output.calls[index][1] + part)
                case _:
                    raise AssertionError(f"{delta} is empty or out of order")
    return output
