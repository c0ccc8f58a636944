"""Finds the format of a model's tool calls: the one that reads back what its chat template writes.

A format is accepted only if it spells simple calls as the template does, and the parser returns harder ones unchanged.
The tables are tried first, and then what `derivation.py` makes of the template's text.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from pdserve.parsers.call_format import ID, ToolCallFormat, ValueSyntax
from pdserve.parsers.call_writer import Call, write_calls
from pdserve.parsers.deltas import ArgumentsDelta, ToolCallStart
from pdserve.parsers.derivation import derive_formats
from pdserve.parsers.model_formats import HARMONY, TEMPLATE_HINTS, TOOL_CALL_FORMATS, ReasoningState
from pdserve.parsers.options import OutputOptions
from pdserve.parsers.tagged import TaggedParser
from pdserve.parsers.template_calls import (
    CALL_IDS,
    HARD_CALLS,
    NESTED_CALLS,
    SIMPLE_CALLS,
    TOOLS,
    CallStyle,
    TemplateCalls,
)

DERIVED = "derived"  # the name of a format that no table has
TAUGHT = "hermes"  # the format that the prompt asks for, where the template has none

# The parser takes the fields of a JSON call in any order, and passes over an id at their end.
_TRAILING_ID = re.compile(rf',\s*"id":\s*"(?:{"|".join(CALL_IDS)})"(?=\s*}})')
_NAME_LAST = re.compile(r'("(?:arguments|parameters)":\s*\{[^{}]*\})(,\s*)("name":\s*"\w+")')
_SPACED_STRING = re.compile(rf"\s*{SIMPLE_CALLS[0].arguments['qza']}\s*")


@dataclass(frozen=True)
class TemplateTools:
    """What a chat template does with tools."""

    name: str | None = None  # of its format, if it has one that we can read
    call_format: ToolCallFormat | None = None  # None for gpt-oss too
    shows_tools: bool = True
    shows_calls: bool = True


@lru_cache(maxsize=8)
def detect_tools(template: str) -> TemplateTools:
    """Renders sample calls with the template, and reads them back."""
    rendered = TemplateCalls(template)
    styles = rendered.styles()
    if "<|channel|>" in template:
        turns = [rendered.turn(SIMPLE_CALLS[:1], style) for style in styles]
        if not turns or f"to=functions.{SIMPLE_CALLS[0].name}" in turns[0]:
            return TemplateTools(HARMONY, None, rendered.shows_tools, bool(styles))
    if not styles:
        hinted = next((name for name, hint in TEMPLATE_HINTS.items() if hint in template), None)
        hinted = hinted or _format_shown_in(rendered.prompt)
        if hinted:
            return TemplateTools(hinted, TOOL_CALL_FORMATS[hinted][0], rendered.shows_tools, shows_calls=False)
        # A template that renders nothing, for want of a variable that clients give it, tells nothing.
        if not rendered.renders_chats:
            return TemplateTools()
        return TemplateTools(shows_tools=rendered.shows_tools, shows_calls=False)
    name, call_format = next(_readable_formats(rendered, styles), (None, None))
    return TemplateTools(name, call_format, rendered.shows_tools)


def _format_shown_in(prompt: str) -> str | None:
    """The format of which a template's instructions give an example."""
    unspaced = "".join(prompt.split())
    for name, (call_format, *_) in TOOL_CALL_FORMATS.items():
        opening = call_format.start + call_format.after_start + call_format.before_name
        before_key = call_format.key_values.before_key if call_format.key_values else ""
        is_shown = all("".join(text.split()) in unspaced for text in (opening, before_key))
        if is_shown and not call_format.start_is_common:
            return name
    return None


def _readable_formats(rendered: TemplateCalls, styles: list[CallStyle]) -> Iterator[tuple[str, ToolCallFormat]]:
    """The formats that fit, with their names, the best first."""
    samples = [_Sample(rendered, style) for style in styles]
    tabled = [(name, variant) for name, variants in TOOL_CALL_FORMATS.items() for variant in variants]
    for same_spacing in (True, False):
        for sample in samples:
            yield from sample.fitting(tabled, same_spacing=same_spacing)
    for sample in samples:
        derived = ((DERIVED, call_format) for call_format in derive_formats(sample.turn, sample.calls))
        yield from sample.fitting(derived, same_spacing=False)


class _Sample:
    """The simple calls as a template writes them: both, or one where it takes no more."""

    def __init__(self, rendered: TemplateCalls, style: CallStyle) -> None:
        self._rendered = rendered
        self._style = style
        both = rendered.turn(SIMPLE_CALLS, style)
        self.calls = SIMPLE_CALLS if all(call.name in both for call in SIMPLE_CALLS) else SIMPLE_CALLS[:1]
        without_ids = _TRAILING_ID.sub("", rendered.turn(self.calls, style))
        self.turn = _NAME_LAST.sub(r"\3\2\1", without_ids)

    def fitting(
        self, candidates: Iterable[tuple[str, ToolCallFormat]], *, same_spacing: bool
    ) -> Iterator[tuple[str, ToolCallFormat]]:
        for name, call_format in candidates:
            # JSON has one way to write a string, even if a template forgets to escape it.
            checks: list[Sequence[Call]] = [self.calls, NESTED_CALLS, *([HARD_CALLS] if call_format.key_values else [])]
            if name == DERIVED and len(self.calls) > 1:  # two calls do not show all that varies from call to call
                checks.append((*self.calls, *NESTED_CALLS))
            if self._is_spelled_alike(call_format, same_spacing) and all(
                self._reads_back(call_format, calls) for calls in checks
            ):
                yield name, call_format

    def _is_spelled_alike(self, call_format: ToolCallFormat, same_spacing: bool) -> bool:
        """Other spacing is harmless, except around a value without quotes, where it would join the value."""
        syntax = call_format.key_values.syntax if call_format.key_values else None

        def normalized(text: str) -> str:
            text = text.replace("'", '"').strip()
            if same_spacing:
                return text
            if syntax is ValueSyntax.PYTHON:  # some templates forget the quotes that their models write
                text = text.replace('"', "")
            return "".join(text.split())

        written = write_calls(call_format, self.calls, numbered=False)
        if syntax is ValueSyntax.BARE and _SPACED_STRING.findall(written) != _SPACED_STRING.findall(self.turn):
            return False
        turn = self.turn.removeprefix(call_format.start) if call_format.start_is_optional else self.turn
        pattern = re.escape(normalized(written)).replace(ID, call_format.id_pattern)
        return bool(re.fullmatch(pattern, normalized(turn)))

    def _reads_back(self, call_format: ToolCallFormat, calls: Sequence[Call]) -> bool:
        parser = TaggedParser(OutputOptions(TOOLS, "auto"), None, ReasoningState.CLOSED, (call_format,))
        deltas = parser.push(self._rendered.turn(calls, self._style), last=True)
        if len(deltas) != 2 * len(calls):
            return False
        for call, start, arguments in zip(calls, deltas[::2], deltas[1::2], strict=True):
            if not (isinstance(start, ToolCallStart) and isinstance(arguments, ArgumentsDelta)):
                return False
            try:
                if Call(start.name, json.loads(arguments.text)) != call:
                    return False
            except ValueError:
                return False
        return True
