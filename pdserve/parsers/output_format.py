"""Picks a model's reasoning and tool-call formats, and plans each request's grammar and parsers by them."""

import hashlib
import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from pdserve.errors import RequestError, StartupError
from pdserve.grammars.frontend.formats import GrammarSpec
from pdserve.parsers import harmony, model_formats
from pdserve.parsers.model_formats import (
    HARMONY,
    PLAIN_CALLS,
    REASONING_FORMATS,
    TOOL_CALL_ALIASES,
    TOOL_CALL_FORMATS,
    ReasoningState,
)
from pdserve.parsers.options import OutputOptions
from pdserve.parsers.output_grammar import output_grammar
from pdserve.parsers.prompt_end import PromptEnd, find_reasoning_state
from pdserve.parsers.stream_parser import StreamParser
from pdserve.parsers.tagged import TaggedParser

TOOL_CALL_PARSERS = ("auto", *sorted([*TOOL_CALL_FORMATS, *TOOL_CALL_ALIASES, HARMONY]))
REASONING_PARSERS = ("auto", "none", *sorted([*REASONING_FORMATS, HARMONY]))
ALPHANUMERIC = string.ascii_letters + string.digits


def check_parser_flags(tool_call_parser: str, reasoning_parser: str) -> None:
    """Raises StartupError for a parser that does not exist, or two that do not go together."""
    for flag, name, known in (
        ("--tool-call-parser", tool_call_parser, TOOL_CALL_PARSERS),
        ("--reasoning-parser", reasoning_parser, REASONING_PARSERS),
    ):
        if name not in known:
            raise StartupError(f"{flag} {name} is not supported. Choose one of: {', '.join(known)}.")
    named = {tool_call_parser, reasoning_parser} - {"auto", "none"}
    if HARMONY in named and len(named) > 1:
        raise StartupError(
            f"--tool-call-parser {tool_call_parser} does not go with --reasoning-parser {reasoning_parser}: "
            f"{HARMONY} is one format for both. Name it in either flag, and leave the other out."
        )


@dataclass(frozen=True)
class OutputPlan:
    """How the output for one prompt is constrained and parsed."""

    grammar_spec: GrammarSpec | None  # of the whole output, reasoning included
    make_parser: Callable[[], StreamParser | None]  # one for each choice; None if the text is content as it stands
    markers: tuple[str, ...] = ()  # that the detokenizer must keep, even where they are special tokens


class OutputFormat:
    """A model's formats for reasoning and tool calls: those that the flags name, or that its chat template shows."""

    def __init__(self, tool_call_parser: str, reasoning_parser: str, chat_template: str | None) -> None:
        check_parser_flags(tool_call_parser, reasoning_parser)
        template = chat_template or ""
        template_reasoning = model_formats.reasoning_format_of(template)

        self.tool_format: str | None = TOOL_CALL_ALIASES.get(tool_call_parser, tool_call_parser)
        if tool_call_parser == "auto":
            self.tool_format = model_formats.tool_format_of(template)
        self.separates_reasoning = reasoning_parser != "none"
        self.reasoning_format = reasoning_parser if self.separates_reasoning else None
        if reasoning_parser == "auto":
            self.reasoning_format = template_reasoning
        if HARMONY in (self.tool_format, self.reasoning_format):
            self.tool_format = HARMONY
            self.reasoning_format = HARMONY
        self.arguments_as_text = model_formats.joins_arguments(template)  # the template needs them as a JSON string

        self._reasoning = REASONING_FORMATS.get(self.reasoning_format or "")
        # Reasoning that is not separated stays in the content, where it needs its markers too.
        marked = self._reasoning or REASONING_FORMATS.get(template_reasoning or "")
        self._reasoning_markers: tuple[str, ...] = (marked.begin, marked.end) if marked else ()
        # The parser takes every variant of the format, and the grammar enforces the one that the template writes.
        self._call_variants = TOOL_CALL_FORMATS.get(self.tool_format or "", (PLAIN_CALLS,))
        self._call_format = self._call_variants[-1 if "[ARGS]" in template else 0]

    def plan(self, prompt: PromptEnd, options: OutputOptions) -> OutputPlan:
        """The grammar and the parser for one prompt. Raises RequestError for tools that cannot be offered."""
        options = self._validated(options)
        if self.tool_format == HARMONY:
            state = harmony.find_reasoning_state(prompt)
            make_parser = partial(harmony.HarmonyParser, options, state)
            return OutputPlan(harmony.output_grammar(options, state), make_parser, harmony.MARKERS)

        state = self._reasoning_state(prompt, options)
        grammar_spec = output_grammar(options, self._reasoning, state, self._call_format)
        markers = self._reasoning_markers
        if options.tools or self._call_format.markers_are_text:
            markers += self._call_format.markers
        if not options.tools and self._reasoning is None:
            return OutputPlan(grammar_spec, lambda: None, markers)
        return OutputPlan(
            grammar_spec, partial(TaggedParser, options, self._reasoning, state, self._call_variants), markers
        )

    def describe_reasoning(self) -> str:
        """A name for the reasoning format that is equal for all its aliases, so that workers can compare it."""
        if not self.separates_reasoning or self.reasoning_format is None:
            return "none"
        return next((name for name, known in REASONING_FORMATS.items() if known == self._reasoning), HARMONY)

    def tool_call_id(self, seed: int, choice: int, index: int) -> str:
        """The id of a tool call. It follows from the seed, so a worker that resumes the stream gives the same."""
        digest = hashlib.sha256(f"{seed} {choice} {index}".encode()).digest()
        letters = "".join(ALPHANUMERIC[byte % len(ALPHANUMERIC)] for byte in digest)
        if self.tool_format == "mistral":  # its templates take only ids of nine letters
            return letters[:9]
        return f"call_{letters[:24]}"

    def _reasoning_state(self, prompt: PromptEnd, options: OutputOptions) -> ReasoningState:
        """The state in which the prompt leaves the model, where a response format may rule reasoning out."""
        if self._reasoning is None:
            return ReasoningState.CLOSED
        state = find_reasoning_state(prompt, self._reasoning)
        if state is not ReasoningState.OPTIONAL or options.response_format is None:
            return state
        if not prompt.is_chat:  # nothing would take the reasoning out of its text
            return ReasoningState.CLOSED
        if options.keeps_whitespace and self._reasoning.begin in str(options.response_format).replace("\\", ""):
            return ReasoningState.CLOSED  # a marker that the client's grammar spells belongs to the answer
        return state

    def _validated(self, options: OutputOptions) -> OutputOptions:
        """The options with tools only where they may be called, and a response format only where it may be used."""
        if options.tool_choice == "required" and not options.tools:
            raise RequestError('tool_choice "required" needs at least one tool in "tools"')
        if options.tool_choice == "none" or not options.tools:
            return OutputOptions(response_format=options.response_format)
        names = {tool.name for tool in options.tools}
        if len(names) < len(options.tools):
            raise RequestError('two tools have the same name; give each tool in "tools" its own')
        for name in names:
            if not name or any(letter.isspace() or letter in '"\\<>[]{}' for letter in name):
                raise RequestError(f"{name[:80]!r} cannot name a tool: use no whitespace, quote, backslash or bracket")
        if options.tool_choice == "required":
            return replace(options, response_format=None)
        if self.tool_format is None:
            raise RequestError(
                'tool_choice "auto" needs the format of this model\'s calls, which its chat template does not show. '
                'Start the workers with --tool-call-parser, or use tool_choice "required", "none" or a named tool.'
            )
        return options
