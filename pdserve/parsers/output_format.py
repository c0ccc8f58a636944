"""A model's way of writing replies, and the plan for one request: its grammar and its readers."""

import hashlib
import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from pdserve.errors import RequestError, StartupError
from pdserve.grammars.frontend.formats import GrammarSpec
from pdserve.parsers import harmony, model_formats, output_grammar
from pdserve.parsers.deltas import OutputOptions
from pdserve.parsers.model_formats import (
    HARMONY,
    PLAIN_CALLS,
    REASONING_FORMATS,
    TOOL_CALL_ALIASES,
    TOOL_CALL_FORMATS,
    ReasoningState,
)
from pdserve.parsers.prompt_end import PromptEnd, find_reasoning_state
from pdserve.parsers.stream_parser import StreamParser
from pdserve.parsers.tagged import TaggedParser

TOOL_CALL_PARSERS = ("auto", *sorted([*TOOL_CALL_FORMATS, *TOOL_CALL_ALIASES, HARMONY]))
REASONING_PARSERS = ("auto", "none", *sorted([*REASONING_FORMATS, HARMONY]))
ALPHANUMERIC = string.ascii_letters + string.digits


def check_parser_flags(tool_call_parser: str, reasoning_parser: str) -> None:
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
    grammar_spec: GrammarSpec | None  # of the whole output, reasoning included
    make_parser: Callable[
        [], StreamParser | None
    ]  # a new one for each choice, or None if the text is content as it stands
    markers: tuple[str, ...] = ()  # that the reader must see, even where they are special tokens


class OutputFormat:
    def __init__(self, tool_call_parser: str, reasoning_parser: str, chat_template: str | None) -> None:
        check_parser_flags(tool_call_parser, reasoning_parser)
        template = chat_template or ""
        tools: str | None = TOOL_CALL_ALIASES.get(tool_call_parser, tool_call_parser)
        self.tool_format = model_formats.tool_format_of(template) if tools == "auto" else tools
        self.separates_reasoning = reasoning_parser != "none"
        self.reasoning_format = reasoning_parser if self.separates_reasoning else None
        if reasoning_parser == "auto":
            self.reasoning_format = model_formats.reasoning_format_of(template)
        if HARMONY in (self.tool_format, self.reasoning_format):
            self.tool_format = self.reasoning_format = HARMONY
        self.arguments_as_text = model_formats.joins_arguments(template)
        self._thinking = REASONING_FORMATS.get(self.reasoning_format or "")
        shown = self._thinking or REASONING_FORMATS.get(model_formats.reasoning_format_of(template) or "")
        self._reasoning_markers: tuple[str, ...] = (shown.begin, shown.end) if shown else ()  # also in the content
        self._variants = TOOL_CALL_FORMATS.get(self.tool_format or "", (PLAIN_CALLS,))
        self._calling = self._variants[-1 if "[ARGS]" in template else 0]  # the one that the grammar enforces

    def plan(self, prompt: PromptEnd, wanted: OutputOptions) -> OutputPlan:
        wanted = self._settled(wanted)
        if self.tool_format == HARMONY:
            opening = harmony.find_reasoning_state(prompt.text)
            if opening is ReasoningState.OPTIONAL and not prompt.is_chat and not prompt.text.endswith(harmony.TURN):
                opening = ReasoningState.CLOSED
            reader = partial(harmony.HarmonyParser, wanted, opening)
            return OutputPlan(harmony.output_grammar(wanted, opening), reader, harmony.MARKERS)
        thinking = self._thinking
        opening = ReasoningState.CLOSED if thinking is None else find_reasoning_state(prompt, thinking)
        if thinking and opening is ReasoningState.OPTIONAL and wanted.response_format is not None:
            # Nothing takes reasoning out of a plain prompt's text. And a marker that the grammar spells is its own.
            spells_marker = wanted.keeps_whitespace and thinking.begin in str(wanted.response_format).replace("\\", "")
            opening = ReasoningState.CLOSED if spells_marker or not prompt.is_chat else opening
        whole = output_grammar.output_grammar(wanted, thinking, opening, self._calling)
        markers = self._reasoning_markers
        if wanted.tools or self._calling.markers_are_text:
            markers += self._calling.markers
        if not wanted.tools and thinking is None:
            return OutputPlan(whole, lambda: None, markers)
        return OutputPlan(whole, partial(TaggedParser, wanted, thinking, opening, self._variants), markers)

    def describe_reasoning(self) -> str:
        """Equal for all the names of one format."""
        if not self.separates_reasoning or self.reasoning_format is None:
            return "none"
        return next((name for name, thinking in REASONING_FORMATS.items() if thinking == self._thinking), HARMONY)

    def tool_call_id(self, seed: int, choice: int, index: int) -> str:
        digest = hashlib.sha256(f"{seed} {choice} {index}".encode()).digest()
        letters = "".join(ALPHANUMERIC[byte % len(ALPHANUMERIC)] for byte in digest)
        return letters[:9] if self.tool_format == "mistral" else f"call_{letters[:24]}"

    def _settled(self, wanted: OutputOptions) -> OutputOptions:
        """With tools only where they may be called, and an answer only where one may be given."""
        if wanted.tool_choice == "required" and not wanted.tools:
            raise RequestError('tool_choice "required" needs at least one tool in "tools"')
        if wanted.tool_choice == "none" or not wanted.tools:
            return OutputOptions(response_format=wanted.response_format)
        names = {tool.name for tool in wanted.tools}
        if len(names) < len(wanted.tools):
            raise RequestError('two tools have the same name; give each tool in "tools" its own')
        for name in names:
            if not name or any(letter.isspace() or letter in '"\\<>[]{}' for letter in name):
                raise RequestError(f"{name[:80]!r} cannot name a tool: use no whitespace, quote, backslash or bracket")
        if wanted.tool_choice == "required":
            return replace(wanted, response_format=None)
        if self.tool_format is None:
            raise RequestError(
                'tool_choice "auto" needs the format of this model\'s calls, which its chat template does not show. '
                'Start the workers with --tool-call-parser, or use tool_choice "required", "none" or a named tool.'
            )
        return wanted
