"""`GenerateInput`: one prompt of a request and its settings, in the form that all routes share."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pdserve.api.input.bodies import ResponseFormat, SamplingFields
from pdserve.errors import RequestError
from pdserve.grammars.frontend import formats
from pdserve.parsers.options import OutputOptions
from pdserve.parsers.prompt_end import PromptEnd


@dataclass(frozen=True, kw_only=True)
class GenerateInput:
    """One prompt, not yet tokenized or checked against the model. A route's handler makes it from the body.

    `sampling` has the parameters that all routes spell alike. The other fields are those that they spell differently.
    """

    prompt: str | list[int]
    sampling: SamplingFields

    max_tokens: int | None  # None: `default_max_tokens`, or as many as fit
    default_max_tokens: int | None
    min_tokens: int | None
    seed: int | None
    add_special_tokens: bool = True  # such as BOS. A chat template writes its own.

    top_logprobs: int | None  # None: no logprobs at all
    logprob_ids: Sequence[int] = ()  # tokens whose logprobs are wanted at every position
    prompt_logprobs_start: int | None = None  # the prompt's logprobs begin at this position, with a null

    output_options: OutputOptions = field(default_factory=OutputOptions)  # tools and structured output
    chat_prompt_end: PromptEnd | None = None  # None: it is no chat
    parse_output: bool = False  # the output is split into reasoning, content and tool calls
    template_stops: tuple[str, ...] = ()  # stop strings that come with the chat template
    stops_skip_reasoning: bool = False  # stop strings do not apply within reasoning


def requested_grammar(
    sampling: SamplingFields, response_format: ResponseFormat | None = None
) -> formats.GrammarSpec | None:
    """The structured output that a request asks for, in at most one of the five fields that can."""
    given: dict[str, formats.GrammarSpec] = {}
    if sampling.json_schema is not None:
        given["json_schema"] = formats.json_schema(sampling.json_schema)
    if sampling.regex is not None:
        given["regex"] = formats.regex(sampling.regex)
    if sampling.ebnf is not None:
        given["ebnf"] = formats.ebnf(sampling.ebnf)
    if sampling.structural_tag is not None:
        given["structural_tag"] = formats.structural_tag(sampling.structural_tag)
    if response_format is not None and response_format.type != "text":
        given["response_format"] = _grammar_of(response_format)
    if len(given) > 1:
        raise RequestError(f"give only one of {' and '.join(given)}")
    return next(iter(given.values()), None)


def _grammar_of(response_format: ResponseFormat) -> formats.GrammarSpec:
    if response_format.type == "structural_tag":
        fields = {
            "structures": response_format.structures,
            "triggers": response_format.triggers,
            "at_least_one": response_format.at_least_one,
            "format": response_format.format,
        }
        return formats.structural_tag({name: value for name, value in fields.items() if value is not None})
    schema = response_format.schema if response_format.json_schema is None else response_format.json_schema.schema
    if schema is not None:
        return formats.json_schema(schema)
    if response_format.type == "json_schema":
        raise RequestError("a response_format of the type json_schema needs json_schema.schema")
    return formats.json_object()
