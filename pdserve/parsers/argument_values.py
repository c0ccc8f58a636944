"""`BareValue`: writes an argument that came without quotes as JSON, with the type that the tool's schema gives it."""

from pdserve.parsers.argument_types import ValueTypes
from pdserve.parsers.cursor import TextSink
from pdserve.parsers.literals import JSON_CONSTANTS, PYTHON_CONSTANTS, is_json, json_characters, literal_as_json

_TYPE_BY_INITIAL = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}


class BareValue:
    """One value. A string is passed on as it comes. What may still be another type is held until it ends."""

    def __init__(self, sink: TextSink, types: ValueTypes, *, python_literals: bool, quote: str = "") -> None:
        self._sink = sink
        self._types = types
        self._python_literals = python_literals
        self._quote = quote
        self._held: list[str] = []
        self._is_string = False

    def write(self, text: str) -> None:
        if self._is_string:
            self._sink(json_characters(text))
            return
        self._held.append(text)
        if not self._may_be_other_type():
            self._begin_string()

    def finish(self, *, is_whole: bool) -> None:
        """Passes on the rest. A string that was cut short is left open, so that no client takes it for whole."""
        if not self._is_string:
            converted = self._as_other_type("".join(self._held))
            if converted is not None:
                self._sink(converted)
                return
            self._begin_string()
        if is_whole:
            self._sink('"')

    def _begin_string(self) -> None:
        self._is_string = True
        self._sink('"' + json_characters("".join(self._held)))

    def _may_be_other_type(self) -> bool:
        """Whether `_as_other_type` might accept a text that begins with what is held."""
        names = self._types.names
        initial = self._held[0][0]
        if "string" not in names:
            return True
        if names == {"string"}:
            return False
        if initial in "{[":
            return _TYPE_BY_INITIAL[initial] in names
        if initial in "-0123456789":
            return "integer" in names
        held = "".join(self._held)
        return any(constant.startswith(held) for constant in (*JSON_CONSTANTS, *PYTHON_CONSTANTS))

    def _as_other_type(self, text: str) -> str | None:
        """The value's JSON, or None if it is a string: by the schema, or because it can be read as nothing else."""
        names = self._types.names
        if "string" not in names:
            return literal_as_json(text, self._quote)
        if text in self._types.listed_strings or text != text.strip():
            return None
        converted = literal_as_json(text, self._quote) if self._python_literals or is_json(text) else None
        if converted is None:
            return None
        number = "integer" if converted.lstrip("-").isdigit() else "number"
        return converted if _TYPE_BY_INITIAL.get(converted[0], number) in names else None
