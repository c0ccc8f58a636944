"""`ToolCallFormat`: the description of how a model writes tool calls, which the parser and the grammar both follow."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

ID = "\0"  # in a format's fixed text, the place where the model writes an id or a number of its own


class ValueSyntax(Enum):
    """How the value of one argument is written."""

    BARE = auto()  # a string as it is, with no quotes or escapes, and any other value as JSON
    PYTHON = auto()  # as in Python or in JSON: a string has either kind of quotes, and escapes
    QUOTED = auto()  # as in JSON, but a string stands unescaped between two `quote`, and an object's keys are bare


@dataclass(frozen=True)
class KeyValues:
    """Arguments that are written one by one: `PAIR (separator PAIR)*`, or nothing if there are none.

    A PAIR is `before_key KEY after_key VALUE after_value`.
    """

    before_key: str
    after_key: str
    after_value: str = ""
    separator: str = ""
    syntax: ValueSyntax = ValueSyntax.BARE
    after_string_key: str = ""  # replaces `after_key` before a string, in formats that say which values are strings
    quote: str = ""  # of QUOTED strings. Under PYTHON, a quote between which the template escapes nothing.
    python_literals: bool = False  # templates may write a BARE value as Python prints it: True, None, {'a': 1}
    python_containers: bool = False  # the template does so for lists and objects, so the grammar allows that too
    sorts_keys: bool = False  # the template writes them in alphabetical order


@dataclass(frozen=True)
class ToolCallFormat:
    """How a model writes tool calls: `start after_start CALL after_call (separator CALL after_call)* end`.

    With an `arguments_key`, a CALL is a JSON object that has a name, and its arguments under that key. Otherwise it is
    the name between the two strings of `around_name`, and then the arguments: `key_values`, or else a JSON object.
    """

    start: str
    markers: tuple[str, ...] = ()  # all that may be special tokens, or may contain one
    arguments_key: str | None = None
    name_key: str = "name"
    id_key: str | None = None  # of an `ID` that comes first in the object
    last_id_key: str | None = None  # of an `ID` that may come last in the object, and that the parser passes over
    line_breaks: tuple[str, str] = ("", "")  # before each key of that object, and before its closing brace
    around_name: tuple[str, str] = ("", "")  # either may contain `ID`
    key_values: KeyValues | None = None
    after_start: str = ""
    after_call: str = ""
    separator: str = ""
    end: str = ""
    id_pattern: str = "[0-9]{1,6}"  # a regex for `ID`
    history_id: str = ""  # where the template prints a call's id: the one, from {name} and {id}, that repeats `ID`
    space_after_start: bool = False  # some tokenizers put one there
    start_is_optional: bool = False  # where the output begins with a call
    start_is_common: bool = False  # ordinary text has it too, as with "[", so only what follows makes it a call
    markers_are_text: bool = False  # they are ordinary text to a client that parses calls for itself
    before_text: str = ""  # begins an output that does not begin with a call. The prompt then ends in `start`.

    @property
    def triggers(self) -> tuple[str, ...]:
        """The texts that begin a call in an answer. A textual `start` that words follow is only being mentioned."""
        if self.markers_are_text and self.before_name:
            opening = "{" if self.arguments_key else self.before_name
            return tuple(self.start + after for after in ("\n", opening, " " + opening, " \n"))
        return (self.start,)

    def triggers_for(self, names: Iterable[str]) -> tuple[str, ...]:
        """The texts that begin a call of one of these tools in an answer, also where `start_is_common`."""
        if not self.start_is_common:
            return self.triggers
        if (
            self.arguments_key and len(self.start) > 1
        ):  # this is rare enough, and the JSON after it may be spaced anyhow
            return ((self.start + self.after_start).rstrip(),)
        return tuple(self.start + self.after_start + self.before_arguments(name).partition(ID)[0] for name in names)

    @property
    def triggers_in_reasoning(self) -> tuple[str, ...]:
        """The texts that begin a call in reasoning. They are narrower, since models quote their format there."""
        if self.start_is_common or not self.markers:
            return ()
        if not self.markers_are_text or not self.before_name:
            return (self.start,)
        return self.start + self.after_start + self.before_name, self.start + self.before_name

    @property
    def before_name(self) -> str:
        """A CALL up to its name."""
        return self.before_arguments("*").partition("*")[0]

    def before_arguments(self, name: str) -> str:
        """A CALL of this tool, up to its arguments. It may contain `ID`."""
        if not self.arguments_key:
            return name.join(self.around_name)
        id_field = f'"{self.id_key}": "{ID}", ' if self.id_key else ""
        name_field = f'"{self.name_key}": {json.dumps(name, ensure_ascii=False)}'
        line_break = self.line_breaks[0]
        return f'{{{line_break}{id_field}{name_field},{line_break or " "}"{self.arguments_key}": '

    @property
    def after_arguments(self) -> str:
        """The rest of a CALL, and `after_call`."""
        return (self.line_breaks[1] + "}" if self.arguments_key else "") + self.after_call
