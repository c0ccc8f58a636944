"""A model's way of writing replies, and the plan for one request: its grammar and its readers."""

import hashlib
import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pdserve.errors import RequestError, StartupError
from pdserve.grammars.formats import Format
from pdserve.replies import dialects, grammar, harmony
from pdserve.replies.dialects import ALIASES, CALLING, HARMONY, PLAIN, THINKING, Opening
from pdserve.replies.pieces import Wanted
from pdserve.replies.reader import Reader
from pdserve.replies.tagged import TaggedReader

TOOL_CALL_PARSERS = ("auto", *sorted([*CALLING, *ALIASES, HARMONY]))
REASONING_PARSERS = ("auto", "none", *sorted([*THINKING, HARMONY]))
ALPHANUMERIC = string.ascii_letters + string.digits


def check(tool_call_parser: str, reasoning_parser: str | None) -> None:
    for flag, name, known in (
        ("--tool-call-parser", tool_call_parser, TOOL_CALL_PARSERS),
        ("--reasoning-parser", reasoning_parser, REASONING_PARSERS),
    ):
        if name is not None and name not in known:
            raise StartupError(f"{flag} {name} is not supported. Choose one of: {', '.join(known)}.")
    named = {tool_call_parser, reasoning_parser} - {"auto", "none", None}
    if HARMONY in named and len(named) > 1:
        raise StartupError(
            f"--tool-call-parser {tool_call_parser} does not go with --reasoning-parser {reasoning_parser}: "
            f"{HARMONY} is one format for both. Name it in both flags, or in neither."
        )


@dataclass(frozen=True)
class Plan:
    format: Format | None  # of the whole output, reasoning included
    reader: Callable[[], Reader | None]  # a new one for each choice, or None if the text is content as it stands


class Style:
    def __init__(self, tool_call_parser: str, reasoning_parser: str | None, chat_template: str | None) -> None:
        check(tool_call_parser, reasoning_parser)
        template = chat_template or ""
        tools: str | None = ALIASES.get(tool_call_parser, tool_call_parser)
        self.tool_format = dialects.tool_format_of(template) if tools == "auto" else tools
        self.reasoning_format = (
            dialects.reasoning_format_of(template) if reasoning_parser == "auto" else reasoning_parser
        )
        if HARMONY in (self.tool_format, self.reasoning_format):
            self.tool_format = self.reasoning_format = HARMONY
        self.arguments_as_text = dialects.joins_arguments(template)
        self._thinking = THINKING.get(self.reasoning_format or "")
        self._variants = CALLING.get(self.tool_format or "", (PLAIN,))
        self._calling = self._variants[-1 if "[ARGS]" in template else 0]  # the one that the grammar enforces
        tags = (self._thinking.begin, self._thinking.end) if self._thinking else ()
        self.markers = frozenset(harmony.MARKERS if self.tool_format == HARMONY else (*tags, *self._calling.markers))

    def plan(self, prompt_end: str, wanted: Wanted, template_arguments: dict[str, Any]) -> Plan:
        wanted = self._settled(wanted)
        if self.tool_format == HARMONY:
            opening = harmony.opening(prompt_end)
            return Plan(harmony.reply(wanted, opening), partial(harmony.HarmonyReader, wanted, opening))
        opening = self._opening(prompt_end, template_arguments)
        whole = grammar.reply(wanted, self._thinking, opening, self._calling)
        if not wanted.tools and not self._thinking and (self._calling.textual or not self.markers):
            return Plan(whole, lambda: None)
        return Plan(whole, partial(TaggedReader, wanted, self._thinking, opening, self._variants))

    def call_id(self, seed: int, choice: int, index: int) -> str:
        digest = hashlib.sha256(f"{seed} {choice} {index}".encode()).digest()
        letters = "".join(ALPHANUMERIC[byte % len(ALPHANUMERIC)] for byte in digest)
        return letters[:9] if self.tool_format == "mistral" else f"call_{letters[:24]}"

    def _settled(self, wanted: Wanted) -> Wanted:
        """With tools only where they may be called, and an answer only where one may be given."""
        if wanted.choice == "required" and not wanted.tools:
            raise RequestError('tool_choice "required" needs at least one tool in "tools"')
        if wanted.choice == "none" or not wanted.tools:
            return Wanted(answer=wanted.answer)
        names = {tool.name for tool in wanted.tools}
        if len(names) < len(wanted.tools):
            raise RequestError('two tools have the same name; give each tool in "tools" its own')
        for name in names:
            if not name or any(letter.isspace() or letter in '"\\<>[]{}' for letter in name):
                raise RequestError(f"{name[:80]!r} cannot name a tool: use no whitespace, quote, backslash or bracket")
        if wanted.choice == "required":
            return replace(wanted, answer=None)
        if self.tool_format is None:
            raise RequestError(
                'tool_choice "auto" needs the format of this model\'s calls, which its chat template does not show. '
                'Start the workers with --tool-call-parser, or use tool_choice "required", "none" or a named tool.'
            )
        return wanted

    def _opening(self, prompt_end: str, template_arguments: dict[str, Any]) -> Opening:
        if self._thinking is None:
            return Opening.CLOSED
        for marker, opening in ((self._thinking.begin, Opening.OPEN), (self._thinking.end, Opening.CLOSED)):
            _, found, after = prompt_end.rpartition(marker)
            if found and "<" not in after and "[/" not in after and self._thinking.begin not in after:
                return opening  # no turn has ended since, so the marker is the assistant's
        switched_off = any(template_arguments.get(switch) is False for switch in ("enable_thinking", "thinking"))
        after_tools = prompt_end.endswith(dialects.deepseek("tool outputs end"))  # where R1 answers at once
        return Opening.OPEN if self._thinking.always and not switched_off and not after_tools else Opening.OPTIONAL
