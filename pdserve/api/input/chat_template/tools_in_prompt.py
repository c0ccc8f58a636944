"""Writes into the messages what a chat template cannot show: the tools, how to call one, and earlier calls.

So a model whose template knows no tools can still use them. It is asked for the format that its output is parsed in.
"""

from dataclasses import replace

from pdserve.api.input.chat_template import rewrites
from pdserve.api.input.chat_template.conversation import ChatTurn, TemplateTool, paragraphs
from pdserve.api.input.chat_template.formats import TemplateFormat
from pdserve.parsers.call_writer import EXAMPLE_CALL, Call, write_calls
from pdserve.parsers.model_formats import HARMONY
from pdserve.parsers.output_format import OutputFormat

HOW_TO_CALL = """To call a tool, write the call in exactly this form, with the tool's own name and parameters:
{example}
Then end your reply, and you will be given the result. If you need no tool, answer in words."""


def explain_tools(turns: list[ChatTurn], tools: list[TemplateTool], output_format: OutputFormat) -> list[ChatTurn]:
    """Adds to the system message how to write a call, and the tools too unless the template shows them."""
    if not tools or not output_format.explains_calls:
        return turns
    listed = "" if output_format.template_tools.shows_tools else rewrites.list_tools(tools)
    how_to_call = HOW_TO_CALL.format(example=write_calls(output_format.call_format, [EXAMPLE_CALL]))
    return rewrites.add_to_system(turns, paragraphs([listed, how_to_call]))


def write_past_calls(turns: list[ChatTurn], format: TemplateFormat, output_format: OutputFormat) -> list[ChatTurn]:
    """Where the template takes no calls, each becomes the text that the model wrote for it."""
    takes_calls = format.shows_calls and not format.rules.no_results
    if takes_calls or output_format.tool_format in (None, HARMONY):
        return turns
    result = []
    for turn in turns:
        if turn.calls:
            written = write_calls(output_format.call_format, [Call(call.name, call.arguments) for call in turn.calls])
            turn = replace(turn, parts=(f"{turn.text}\n{written}" if turn.text else written,), calls=())
        result.append(turn)
    return result
