"""Picks a model's reasoning and tool-call formats, and plans each request's grammar and parsers by them."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from pdserve.errors import RequestError, StartupError
from pdserve.grammars.frontend.formats import GrammarSpec
from pdserve.parsers import harmony, model_formats
from pdserve.parsers.call_format import ToolCallFormat
from pdserve.parsers.call_ids import make_call_id
from pdserve.parsers.call_writer import EXAMPLE_CALL, write_calls
from pdserve.parsers.detection import DERIVED, TAUGHT, TemplateTools, detect_tools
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
MAX_TRANSIENT_CHARACTERS = 64  # enough for the longest pair of markers


def check_parser_flags(tool_call_parser: str, reasoning_parser: str) -> None:
    """Raises StartupError for a parser that does not exist, or two that do not go together."""
    for flag, name, known in (
        ("--tool-call-parser", tool_call_parser, TOOL_CALL_PARSERS),
        ("--reasoning-parser", reasoning_parser, REASONING_PARSERS),
    ):
        if name not in known:
            raise StartupError(f"{flag} {name} is not supported. Choose one of: {', '.join(known)}.")
    named = {TOOL_CALL_ALIASES.get(tool_call_parser, tool_call_parser), reasoning_parser} - {"auto", "none"}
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

        self.template_tools = detect_tools(template) if template else TemplateTools()
        self.tool_format: str | None = TOOL_CALL_ALIASES.get(tool_call_parser, tool_call_parser)
        has_no_format = self.template_tools.name is None and not self.template_tools.shows_calls
        if tool_call_parser == "auto":
            self.tool_format = TAUGHT if has_no_format else self.template_tools.name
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

        # The grammar enforces the variant that the template writes. The parser also takes those that begin otherwise.
        variants = TOOL_CALL_FORMATS.get(self.tool_format or "", (PLAIN_CALLS,))
        self.call_format = variants[0]
        if self.template_tools.call_format and self.template_tools.name == self.tool_format:
            self.call_format = self.template_tools.call_format
        self._call_variants = _told_apart(self.call_format, variants if self.tool_format in TOOL_CALL_FORMATS else ())

        # Whether the prompt must say how to write a call, since the template does not.
        self._is_own_format = not (has_no_format and tool_call_parser == "auto")
        self.explains_calls = self.tool_format not in (None, HARMONY) and not (
            self._is_own_format and self.template_tools.shows_tools
        )

    def plan(self, prompt: PromptEnd, options: OutputOptions) -> OutputPlan:
        """The grammar and the parser for one prompt. Raises RequestError for tools that cannot be offered."""
        options = self._validated(options)
        if self.tool_format == HARMONY:
            state = harmony.find_reasoning_state(prompt)
            make_parser = partial(harmony.HarmonyParser, options, state)
            return OutputPlan(harmony.output_grammar(options, state), make_parser, harmony.MARKERS)

        state = self._reasoning_state(prompt, options)
        markers = self._reasoning_markers
        if options.tools or (self.call_format.markers_are_text and self._is_own_format):
            markers += self.call_format.markers
        start_is_in_prompt = prompt.is_chat and prompt.text.endswith(self.call_format.start)
        before_text = self.call_format.before_text if start_is_in_prompt else ""
        grammar_spec = output_grammar(options, self._reasoning, state, self.call_format, before_text)
        if not options.tools and self._reasoning is None and not before_text:
            return OutputPlan(grammar_spec, lambda: None, markers)
        make_tagged_parser = partial(TaggedParser, options, self._reasoning, state, self._call_variants, before_text)
        return OutputPlan(grammar_spec, make_tagged_parser, markers)

    def transient_end(self, prompt: str) -> str:
        """The opened or empty reasoning that a chat's prompt ends in. Templates leave it out of a past turn."""
        if not self._reasoning_markers:
            return ""
        begin, end = map(re.escape, self._reasoning_markers)
        found = re.search(rf"{begin}\s*(?:{end}\s*)?\Z", prompt[-MAX_TRANSIENT_CHARACTERS:])
        return found[0] if found else ""

    def describe_tool_calls(self) -> str:
        """The format's name, with a digest of its variant and its use in the prompt, for workers to compare."""
        digest = hashlib.blake2b(repr((self.call_format, self.explains_calls)).encode(), digest_size=4).hexdigest()
        return f"{self.tool_format} ({digest})"

    def summarize_tool_calls(self) -> str:
        """For the log: the format, and where it comes from."""
        written = self.template_tools.name
        if self.tool_format is None:
            return 'no format reads back those of the chat template, so tool_choice "auto" is refused'
        if written not in (None, self.tool_format):
            return f"{self.tool_format}, as the flags say, although the chat template writes {written}"
        if self.explains_calls:
            return f"{self.tool_format}, which the system message explains, since the chat template does not"
        if self.tool_format == DERIVED:
            return f"derived from the chat template, as in {write_calls(self.call_format, [EXAMPLE_CALL])!r}"
        return self.tool_format

    def describe_reasoning(self) -> str:
        """A name for the reasoning format that is equal for all its aliases, so that workers can compare it."""
        if not self.separates_reasoning or self.reasoning_format is None:
            return "none"
        return next((name for name, known in REASONING_FORMATS.items() if known == self._reasoning), HARMONY)

    def tool_call_id(self, seed: int, choice: int, index: int, written: str | None = None) -> str:
        """The id that a client gets for a call. `written` is the model's own, if it wrote one."""
        return make_call_id(seed, choice, index, written, short=self.tool_format == "mistral")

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
                'tool_choice "auto" needs the format of this model\'s calls, and its chat template shows none that can '
                'be read back. Use tool_choice "required", "none" or a named tool. Or start the workers with '
                "--tool-call-parser, if the model writes one of its formats."
            )
        return options


def _told_apart(chosen: ToolCallFormat, variants: tuple[ToolCallFormat, ...]) -> tuple[ToolCallFormat, ...]:
    """`chosen`, and the variants that have its start marker and another `after_start`. An empty one comes last."""
    by_after_start = {variant.after_start: variant for variant in (*variants, chosen) if variant.start == chosen.start}
    return tuple(sorted(by_after_start.values(), key=lambda variant: not variant.after_start))
