"""Reading a reply as a client would put it together."""

from dataclasses import dataclass, field
from itertools import pairwise

from pdserve.parsers.deltas import ArgumentsDelta, ContentDelta, ReasoningDelta, ToolCallStart


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)


def read(plan, text, cuts=None, *, ending="model"):
    """The reply, which must be the same whole as cut at `cuts`, by default after each character."""
    whole = _assemble(plan.make_parser(), text, [], ending)
    assert _assemble(plan.make_parser(), text, sorted(cuts or range(len(text) + 1)), ending) == whole
    return whole


def _assemble(reader, text, cuts, ending):
    if reader is None:
        return Reply(content=text)
    reply = Reply()
    for number, (start, end) in enumerate(pairwise([0, *cuts, len(text)])):
        for piece in reader.push(text[start:end], last=number == len(cuts), ending=ending):
            match piece:
                case ReasoningDelta(part) if part:
                    reply.reasoning += part
                case ContentDelta(part) if part:
                    reply.content += part
                case ToolCallStart(index, name) if index == len(reply.calls):
                    reply.calls.append((name, ""))
                case ArgumentsDelta(index, part) if part and index == len(reply.calls) - 1:
                    reply.calls[index] = (reply.calls[index][0], reply.calls[index][1] + part)
                case _:
                    raise AssertionError(f"{piece} is empty or out of order")
    return reply
