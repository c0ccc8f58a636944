"""What every chat route says about a choice: the ids of its tool calls, and whether the model itself ended it."""

from pdserve.api.input.served_model import ServedModel
from pdserve.api.output.choice import Choice
from pdserve.parsers.deltas import ToolCallStart


def tool_call_id(choice: Choice, call: ToolCallStart, model: ServedModel) -> str:
    """A tool call's id. It follows from the request, so a worker that resumes the response gives the same."""
    request = choice.prompt.request
    seed = (request.seed + len(request.prompt)) % 2**63  # a chat that keeps one seed needs other ids in each turn
    return model.output_format.tool_call_id(seed, choice.index_in_prompt, call.index, call.id)


def model_ended_turn(choice: Choice, model: ServedModel) -> bool:
    """Whether the choice has ended as a turn of the chat template does, and not at a limit or a client's stop rule."""
    matched = choice.finish_reason.get("matched") if choice.finish_reason else None
    return matched in model.eos_token_ids or matched in choice.prompt.input.template_stops
