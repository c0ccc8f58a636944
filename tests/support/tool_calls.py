"""Tools, and calls of them whose values are hard to carry in a format that has no types or no escapes."""

from pdserve.parsers.call_writer import Call
from pdserve.parsers.options import OutputOptions, ToolSpec

_SCHEMAS = {
    "text": {"type": "string"},
    "code": {"type": "string"},
    "zip": {"type": "string"},
    "word": {"type": "string"},
    "note": {"type": ["string", "null"]},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "force": {"type": "boolean"},
    "options": {"type": "object", "properties": {}},
    "rows": {"type": "array", "items": {"type": "object", "properties": {}}},
}
PARAMETERS = {
    "type": "object",
    "properties": {key: schema | {"description": "A value."} for key, schema in _SCHEMAS.items()},
    "required": [],
}
NAMES = ("write", "write_all")
OPTIONS = OutputOptions(tuple(ToolSpec(name, PARAMETERS, False) for name in NAMES), "auto")
_PLAIN = PARAMETERS | {"properties": {"text": PARAMETERS["properties"]["text"]}}  # some templates fail on the others
TOOLS = [{"type": "function", "function": {"name": name, "description": "Do.", "parameters": _PLAIN}} for name in NAMES]
CALLS = [
    Call(
        "write",
        {
            "text": '\n  It\'s "é" 你好 😀 & <b>C:\\new</b>\t{a: [1,\n\n',
            "code": "print('a', end='')\nif a < b: f(x)]",
            "zip": "01234",
            "word": "true",
            "count": -12,
            "ratio": 1.5e-07,
            "force": False,
            "note": None,
            "options": {"a b": {"c": [1, None, True, "x, 'y': \"z\" }\n"]}, "e": {}},
            "rows": [{"k": "1"}, {"k": []}],
        },
    ),
    Call("write_all", {}),
    Call("write", {"text": "", "zip": "123"}),
]
