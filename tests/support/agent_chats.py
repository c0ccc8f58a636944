"""Seeded conversations as agents send them back: each request repeats the one before, and adds the model's turn."""

import itertools
import json
import random

SCHEMAS = [
    {"type": "string"},
    {"type": ["string", "null"]},
    {"type": ["integer"], "description": "A count."},
    {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    {"oneOf": [{"type": "integer"}, {"type": "boolean"}], "default": 3},
    {"allOf": [{"$ref": "#/$defs/Place"}]},
    {"$ref": "#/$defs/Place"},
    {"type": "array"},
    {"type": "array", "items": {"$ref": "#/$defs/Place"}},
    {"type": "array", "items": {"type": ["string", "number"]}},
    {"type": "array", "items": [{"type": "string"}, {"type": "integer"}]},
    {"type": "object", "additionalProperties": False, "properties": {"items": True, "type": {"type": "null"}}},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"enum": ["a", None], "default": None, "description": None},
    {"type": "null"},
    {"const": "a"},
    {},
]
PLACE = {"type": "object", "properties": {"city": {"type": "string"}}}
ID_FORMS = ("call_{:024}", "toolu_01{:022}", "{:09}", "functions.look:{}", "{}", None)
BROKEN_ARGUMENTS = ('{"city": "WORD', '{"city": "WORD"}{"city": "b"}', "WORD", '["WORD"]', '{"city": "WORD\\ud83d"}')
EMPTY_ARGUMENTS = ("", " ", "null", "{}", "{", None)


class AgentChat:
    """`requests` holds the messages of each request. A word occurs once in them, and nowhere else.

    A `tidy` chat has none of the odd turns, so nearly any template takes it as it is.
    """

    def __init__(self, seed, num_turns=6, *, tidy=False):
        self._random = random.Random(seed)
        self._numbers = itertools.count(1000)
        self._tidy = tidy
        self._id_form = "{:09}" if tidy else self._random.choice(ID_FORMS)
        self._messages = []
        self.words = []  # apart from those of the reasoning, which a template may strip
        self.called = {}  # for the word of a result, that of its call
        self.tools = [self._tool() for _ in range(2)]
        self.requests = []

        if not self._odd(0.25):
            self._say("system")
        if self._odd(0.3):
            self._say("developer")
        if not (self._messages and self._odd(0.1)):
            self._say("user")
        for _ in range(num_turns):
            if self._odd(0.2):
                self._say(self._random.choice(["user", "system", "developer"]))
            self.requests.append(list(self._messages))
            self._call_tools() if self._random.random() < 0.7 else self._answer()

    def _odd(self, probability):
        return not self._tidy and self._random.random() < probability

    def _word(self):
        self.words.append(f"word{next(self._numbers)}x")
        return self.words[-1]

    def _say(self, role):
        self._messages.append({"role": role, "content": self._word()})

    def _tool(self):
        function = {"name": self._word()}
        if not self._odd(0.3):
            function["description"] = self._word()
        if self._tidy:
            city = {"type": "string", "description": "Its name."}
            function["parameters"] = {"type": "object", "properties": {"city": city}, "required": ["city"]}
        elif self._odd(0.2):
            function["parameters"] = self._random.choice([None, {}, {"type": "object"}, {"anyOf": [PLACE, PLACE]}])
        else:
            properties = {self._word(): schema for schema in self._random.sample(SCHEMAS, 2)}
            if self._odd(0.1):
                properties["anything"] = True
            function["parameters"] = {"type": "object", "properties": properties, "$defs": {"Place": PLACE}}
        return {"type": "function", "function": function}

    def _assistant(self, text):
        message = {"role": "assistant", "content": text}
        thought = f"thought{next(self._numbers)}x"
        if self._odd(0.2):
            message["content"] = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text or ""}]
        elif self._random.random() < 0.4:
            message["reasoning_content"] = thought
        self._messages.append(message)
        return message

    def _answer(self):
        self._assistant(self._random.choice([None, ""]) if self._odd(0.3) else self._word())
        if self._odd(0.2):
            self._assistant(self._word())
        self._say("user")

    def _call_tools(self):
        if self._odd(0.15):
            self._assistant(self._word())
        message = self._assistant(self._word() if self._random.random() < 0.5 else "")
        if self._odd(0.5):
            message["content"] = message["content"] or None
        results = []
        for position in range(1 if self._tidy else self._random.choice([1, 1, 2, 3])):
            if position and self._odd(0.2):
                message = self._assistant(None)
            call_id = self._id_form and self._id_form.format(next(self._numbers))
            word, arguments = self._arguments()
            function = {"name": self._random.choice(self.tools)["function"]["name"], "arguments": arguments}
            message.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
            if call_id and self._odd(0.1):  # the user interrupted it
                continue
            results.append(
                {"role": "tool", "tool_call_id": call_id, "content": None if self._odd(0.1) else self._word()}
            )
            if word and results[-1]["content"]:
                self.called[results[-1]["content"]] = word
        if self._id_form and self._odd(0.5):
            self._random.shuffle(results)
        if self._odd(0.1):
            self._say("developer")
        self._messages += results
        if not results or self._odd(0.2):
            self._say("user")

    def _arguments(self):
        if self._odd(0.1):
            return None, self._random.choice(EMPTY_ARGUMENTS)
        word = self._word()
        if self._odd(0.2):
            return word, self._random.choice(BROKEN_ARGUMENTS).replace("WORD", word)
        return word, json.dumps({"city": word})
