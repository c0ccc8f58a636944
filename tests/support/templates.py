"""Small chat templates, one for each way in which templates take or lose messages, and random chats to give them."""

import itertools
import json
import random
from dataclasses import dataclass, field

TOOLS = "{% for tool in tools or [] %}<tool>{{ tool | tojson }}{% endfor %}"
STRING = "{{ m.content }}"
PARTS = "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
REASONING = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
OBJECT = "{{ call.function.arguments | tojson }}"
ALTERNATES = """{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}
{%- if (m.role == 'user') != loop.index is odd %}{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"""


def template(*, head=TOOLS, shown="true", reasoning=REASONING, content=STRING, calls="m.tool_calls", arguments=OBJECT):
    """With no arguments, one that shows everything."""
    call = "<call>{{ call.function.name }} " + arguments
    turn = "<{{ m.role }}>" + reasoning + content + "{% for call in " + calls + " or [] %}" + call + "{% endfor %}<end>"
    loop = "{% for m in messages %}{% if " + shown + " %}" + turn + "{% endif %}{% endfor %}"
    return head + loop + "{% if add_generation_prompt %}<assistant>{% endif %}"


def when(condition, then, otherwise=""):
    return "{% if " + condition + " %}" + then + "{% else %}" + otherwise + "{% endif %}"


def refusing(condition):
    """A head that refuses any message `m` for which the condition holds."""
    return "{% for m in messages %}" + when(condition, "{{ raise_exception('refused') }}") + "{% endfor %}" + TOOLS


TYPED_TOOLS = """{% for tool in tools or [] %}<tool>{{ tool.function.name }} {{ tool.function.description }}
{%- for name, schema in (tool.function.parameters.properties or {}).items() %}
{{- ' ' + name + ':' + schema.type }} {{ schema.description }}{% endfor %}{% endfor %}"""
OTHER_IDS = "m.role == 'tool' and m.tool_call_id | length != 9 or m.tool_calls and m.tool_calls[0].id | length != 9"

TEMPLATES = {
    "strings": template(),
    "parts": template(content=PARTS),
    "first part only": template(content="{{ m.content[0].text }}"),
    "parts from the user only": template(content=when("m.role == 'user'", PARTS, STRING)),
    "strings from the user only": template(content=when("m.role == 'user'", STRING, PARTS)),
    "trims": template(content="{{ m.content | trim }}"),
    "escapes": template(content="{{ m.content | tojson(ensure_ascii=true) }}"),
    "removes its switch": template(content="{{ m.content.replace('/no_think', '') }}"),
    "splits off reasoning": template(content="{{ m.content.split('</think>')[-1] }}"),
    "no system": template(shown="m.role != 'system'"),
    "first system only": template(shown="m.role != 'system' or loop.first"),
    "last system only": template(
        shown="m.role != 'system' or m == messages | selectattr('role', 'eq', 'system') | list | last"
    ),
    "system only before a question": template(shown="m.role != 'system' or messages[-1].role == 'user'"),
    "last of each run": template(
        shown="m.role == 'tool' or m.tool_calls or loop.last or loop.nextitem.role != m.role"
        " or m.role not in ('user', 'assistant')"
    ),
    "known roles only": template(shown="m.role in ('system', 'user', 'assistant', 'tool')"),
    "knows no tools": template(head="", shown="m.role in ('system', 'user', 'assistant')", calls="[]"),
    "questions and answers only": template(head="", shown="m.role in ('user', 'assistant')", reasoning="", calls="[]"),
    "first call only": template(calls="(m.tool_calls or [])[:1]"),
    "no calls beside text": template(calls="not m.content and m.tool_calls"),
    "no text beside calls": template(content=when("not m.tool_calls", STRING)),
    "no text beside calls, and alternates": template(head=ALTERNATES + TOOLS, content=when("not m.tool_calls", STRING)),
    "adds content to a string": template(
        content="{{ '' + m.content }}", arguments="{{ '' + call.function.arguments }}"
    ),
    "prints arguments": template(arguments="{{ call.function.arguments }}"),
    "lists arguments": template(
        arguments="{% for key, value in call.function.arguments.items() %}{{ key }}={{ value | tojson }}{% endfor %}"
    ),
    "reads reasoning": template(reasoning="{{ m.reasoning }}"),
    "reads thinking": template(reasoning="{{ m.thinking }}"),
    "reads a thinking part": template(
        reasoning="",
        content=when("m.content is string", STRING, "{% for p in m.content %}{{ p.thinking }}{{ p.text }}{% endfor %}"),
    ),
    "reads no reasoning": template(reasoning=""),
    "refuses system": template(head=refusing("m.role == 'system'")),
    "refuses a later system": template(head=refusing("m.role == 'system' and not loop.first")),
    "refuses results": template(head=refusing("m.role == 'tool'")),
    "refuses a second call": template(head=refusing("m.tool_calls | length > 1")),
    "refuses an empty answer": template(head=refusing("m.role == 'assistant' and m | length == 2 and not m.content")),
    "needs a question": template(head=refusing("'user' not in messages | map(attribute='role')")),
    "needs short ids": template(head=refusing(OTHER_IDS), arguments="{{ call.id }}" + OBJECT),
    "needs named results": template(content=when("m.role == 'tool'", "{{ m.name + ':' }}") + STRING),
    "needs plain types": template(head=TYPED_TOOLS),
}

AROUND_WORDS = ("{}", " {} \n", 'a "{}" \\ b', "é {} <&> 你好", "{}\n\nmore", "{} /no_think", "{{'a': {}}}")


@dataclass
class Chat:
    """A request, with the words in it. Each occurs once, and nowhere else."""

    messages: list = field(default_factory=list)
    tools: list = field(default_factory=list)
    continues: bool = False
    words: list = field(default_factory=list)  # apart from those of the reasoning
    reasoning: list = field(default_factory=list)


class RandomChat:
    """Half of the chats are `unruly`: their roles come in orders that some templates refuse."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.unruly = seed % 2 == 1
        self.numbers = itertools.count(100)
        self.chat = Chat()

    def make(self):
        chat = self.chat
        if self.chance(0.5):
            chat.tools = [self.tool() for _ in range(self.random.randint(1, 2))]
        for _ in range(self.random.randint(0, 2 if self.unruly else 1)):
            self.say(self.random.choice(["system", "developer"]))
        for remaining in reversed(range(self.random.randint(1, 3))):
            self.say("user")
            if self.unruly and self.chance(0.4):
                self.say(self.random.choice(["user", "system", "developer", "critic"]))
            for _ in range(self.random.randint(0, 2) if chat.tools or self.chance(0.2) else 0):
                self.call_tools()
            chat.continues = not remaining and self.chance(0.2)
            if chat.continues:
                chat.messages.append({"role": "assistant", "content": self.word()})
            elif remaining:
                for _ in range(2 if self.unruly and self.chance(0.2) else 1):
                    self.answer()
        return chat

    def chance(self, probability):
        return self.random.random() < probability

    def word(self, words=None):
        word = f"word{next(self.numbers)}x"
        (self.chat.words if words is None else words).append(word)
        return word

    def text(self):
        return self.random.choice(AROUND_WORDS).format(self.word())

    def content(self):
        if self.chance(0.6):
            return self.text()
        return [{"type": "text", "text": self.text()} for _ in range(self.random.randint(1, 3))]

    def say(self, role, **fields):
        self.chat.messages.append({"role": role, "content": self.content(), **fields})

    def tool(self):
        parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
        return {"function": {"name": self.word(), "description": self.word(), "parameters": parameters}}

    def answer(self):
        if self.chance(0.15):
            self.chat.messages.append({"role": "assistant", "content": None, "refusal": self.text()})
        else:
            self.say("assistant")
        self.add_reasoning()

    def add_reasoning(self):
        message, key = (
            self.chat.messages[-1],
            self.random.choice([None, None, "reasoning_content", "reasoning", "part"]),
        )
        if key == "part" and isinstance(message["content"], list):
            message["content"].insert(0, {"type": "thinking", "thinking": self.word(self.chat.reasoning)})
        elif key in ("reasoning_content", "reasoning"):
            message[key] = self.word(self.chat.reasoning)

    def call_tools(self):
        calls = []
        for _ in range(self.random.choice([1, 1, 2, 3])):
            arguments = {"city": self.word()}
            spelled = self.random.choice([arguments, json.dumps(arguments), json.dumps(arguments)])
            calls.append(
                {"id": f"call{next(self.numbers):05}", "function": {"name": self.word(), "arguments": spelled}}
            )
        content = self.content() if self.chance(0.4) else self.random.choice([None, ""])
        self.chat.messages.append({"role": "assistant", "content": content, "tool_calls": calls})
        self.add_reasoning()
        for call in calls:
            self.say("tool", tool_call_id=call["id"])
