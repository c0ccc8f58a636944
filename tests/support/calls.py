"""Tools with every kind of parameter, calls of them, and a small vocabulary in which to spell one format's calls."""

import msgspec

from pdserve.grammars.backends import open_backend
from pdserve.grammars.frontend.structural_tags import SpecParser
from pdserve.grammars.vocabulary import Vocabulary
from pdserve.parsers.call_writer import Call
from pdserve.parsers.fixed_text import TAG, words
from pdserve.parsers.options import ToolSpec
from tests.support.grammars import allowed
from tests.support.schemas import BOOLEAN, NULL, array, record, ref, text, whole

STRING = {"type": "string"}
# The properties are in alphabetical order, which some formats demand.
_EDIT = {
    "code": STRING,
    "diff": text(50_000),
    "id": {"type": "string", "pattern": r"^(?!00)[0-9a-f]{2,4}$"},
    "line": whole(1, 500),
    "mode": {"enum": ["add", "add all", "7"]},
    "note": text(6, 2),
    "ratio": {"type": "number", "minimum": 0, "maximum": 1},
    "undo": BOOLEAN,
}
_PLAN = {
    "any": {},
    "day": {"type": "string", "format": "date"},
    "extra": {"type": "object", "additionalProperties": whole()},
    "limit": {"anyOf": [whole(), NULL]},
    "tags": {"anyOf": [STRING, array({"enum": ["a", "b"]}) | {"uniqueItems": True}]},
    "tree": ref("node"),
}
_NODE = {"type": "object", "properties": {"done": BOOLEAN, "kids": array(ref("node"), 2), "name": STRING}}
STRICT_TOOLS = (
    ToolSpec("edit", {"type": "object", "properties": _EDIT, "required": ["line"]}, strict=True),
    ToolSpec("edit_plan", {"type": "object", "properties": _PLAN, "$defs": {"node": _NODE}}, strict=True),
    ToolSpec("env", record(name=text(3)) | {"additionalProperties": whole()}, strict=True),
    ToolSpec("ping", None, strict=True),
)
CODE = 'if a < b:\n    print("é\\n" * 2, [1], {2: 3})  # it\'s </b>\n'
VALID_CALLS = [
    Call("edit", {"code": CODE, "id": "0a", "line": 12, "mode": "add all", "note": "<b>", "ratio": 0.5, "undo": True}),
    Call("edit", {"code": "", "diff": "- <a> + </b>", "line": 500, "mode": "7", "undo": False}),
    Call("edit_plan", {"any": [1, {"a": "b"}], "day": "2024-02-29", "extra": {"New York": 3}, "limit": None}),
    Call("edit_plan", {"limit": 3, "tags": ["b", "a"], "tree": {"kids": [{"done": True, "name": "x y"}, {}]}}),
    Call("edit_plan", {"tags": "plain"}),
    Call("edit_plan", {}),
    Call("env", {"name": "abc", "names": 1, "z": 2}),
    Call("ping", {}),
]
INVALID_ARGUMENTS = [
    Call("edit", {}),
    Call("edit", {"line": 501}),
    Call("edit", {"line": "many"}),
    Call("edit", {"id": "00a", "line": 1}),
    Call("edit", {"line": 1, "mode": "drop"}),
    Call("edit", {"line": 1, "note": "x"}),
    Call("edit", {"line": 1, "note": "seven x"}),
    Call("edit", {"line": 1, "other": 1}),
    Call("edit_plan", {"day": "2023-02-29"}),
    Call("edit_plan", {"tags": ["a", "a"]}),
    Call("edit_plan", {"tree": {"kids": [{"done": 1}]}}),
    Call("env", {"name": "a", "z": "b"}),
    Call("ping", {"a": 1}),
]
# A template for SmolLM2's tokenizer, whose calls are XML.
XML_TEMPLATE = """
{%- if tools %}<|im_start|>system
You can call these functions:
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}{{ "" if loop.first else "\\n" }}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>
{{ value if value is string else value | tojson }}
</parameter>
{% endfor %}</function>
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
END = 256
DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"


class Speller:
    """A backend whose tokens are the bytes, the end, a format's markers, and its fixed texts whole and in words."""

    def __init__(self, backend, call_format, *, special):
        markers = {tag.group() for marker in call_format.markers for tag in TAG.finditer(marker)}
        markers = [DSML] if DSML in call_format.start else sorted(markers)
        markers = markers if special else []
        fixed = [call_format.after_arguments, call_format.end, call_format.separator, call_format.before_name]
        if pairs := call_format.key_values:
            fixed += [pairs.before_key, pairs.after_key, pairs.after_value, pairs.quote, pairs.after_string_key]
        self._phrases = [phrase for phrase in fixed if phrase and "\0" not in phrase]
        texts = {word for phrase in self._phrases for word in (phrase, *words(phrase))} | {'",', '"}', "',", "é"}
        texts = sorted(word.encode() for word in texts if len(word) > 1 and not any(tag in word for tag in markers))
        plain = [bytes([byte]) for byte in range(256)]
        self._spellings = [*plain, b"", *(marker.encode() for marker in markers), *texts]
        special_tokens = {marker: END + 1 + index for index, marker in enumerate(markers)}
        self._vocabulary = Vocabulary([*plain, *[b""] * (1 + len(markers)), *texts], special_tokens, [END])
        self._backend = open_backend(backend, self._vocabulary)
        self._longest_first = sorted(enumerate(self._spellings), key=lambda item: -len(item[1]))[: -len(plain) - 1]

    def load(self, spec):
        expression = SpecParser(self._vocabulary).parse(msgspec.json.encode(spec))
        return self._backend.load(self._backend.translate(expression, any_whitespace=True))

    def tokenize(self, text):
        data, tokens = text.encode(), []
        while data:
            tokens.append(next((token for token, word in self._longest_first if data.startswith(word)), data[0]))
            data = data[len(self._spellings[tokens[-1]]) :]
        return tokens

    def allows(self, start, text):
        matcher = start.copy()
        for token in [*self.tokenize(text), END]:
            if not matcher.next_token_mask()[token // 8] >> token % 8 & 1:
                return False
            matcher.accept_token(token)
        return True

    def walk(self, start, chance, lead=""):
        """A random text that begins with `lead`, or None if it grows too long. It likes markers and punctuation."""
        matcher, tokens, phrase = start.copy(), [], self.tokenize(lead)
        phrases = [self.tokenize(text) for text in (*self._phrases * 2, *"\"\"''[]]{}}),: \n\\<1", "null", "True")]
        while len(tokens) < 800:
            choices = set(allowed(matcher).tolist())
            if not phrase or phrase[0] not in choices:
                fitting = [phrase for phrase in phrases if phrase[0] in choices]
                if END in choices and chance.random() < 0.5:
                    return b"".join(self._spellings[token] for token in tokens).decode(errors="replace")
                if not fitting or chance.random() < 0.4:
                    fitting = [[token] for token in sorted(choices)]
                phrase = list(chance.choice(fitting))
            tokens.append(phrase.pop(0))
            if tokens[-1] == END:
                return b"".join(self._spellings[token] for token in tokens).decode(errors="replace")
            matcher.accept_token(tokens[-1])
        return None
