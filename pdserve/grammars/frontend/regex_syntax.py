"""Parses a regex in Python's syntax into a tree, which `re` offers no public way to do.

It takes the patterns that `re` can parse, in time that is linear in their length. `regexes.py` makes a grammar of the
tree, and the API measures a `stop_regex` by it before a library compiles that.
"""

import re
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

MAX_COUNT = 2**32 - 2  # of a repeat, as in `re`

_TOKEN = re.compile(r"\\.|.", re.DOTALL)
_COUNTS = re.compile(r"(?=[0-9,])(?P<min>[0-9]*+)(?P<comma>,?)(?P<max>[0-9]*+)\}")
_IGNORED_IF_VERBOSE = re.compile(r"(?:[ \t\n\r\v\f]+|#(?:\\.|[^\\\n])*+)*+", re.DOTALL)
_COMMENT = re.compile(r"#(?:\\.|[^\\)])*+\)", re.DOTALL)
_FLAGS = re.compile(r"(?P<on>[aimsux]*)(?:-(?P<off>[imsx]+))?(?P<end>[:)])")
_UNTIL_PARENTHESIS = re.compile(r"(?P<name>[^)]+)\)")
_GROUP_NAME = re.compile(r"P<(?P<name>[^>]+)>")
_EXTENDED_GROUP_NAME = re.compile(r"(?:P<|<(?=\w+>))(?P<name>[^>]+)>")
# `regex` would read a name with any other character as a pattern, and not as a property.
_PROPERTY_NAME = re.compile(r"\{\^?[A-Za-z0-9 &_.-]*(?:[=:][A-Za-z0-9 &_./-]+)?\}|\w")
_CHARACTER_NAME = re.compile(r"\{(?P<name>[^}]+)\}")
_HEX_DIGITS = {letter: re.compile(f"[0-9a-fA-F]{{{count}}}") for letter, count in (("x", 2), ("u", 4), ("U", 8))}
_UP_TO_TWO_OCTAL_DIGITS = re.compile("[0-7]{0,2}")
_TWO_OCTAL_DIGITS = re.compile("[0-7]{2}")
_DIGIT = re.compile("[0-9]")
_EXTENSION = re.compile(r"(?P<property>\\[pP](?:\{[^}]*\}|\w))|\\.|\(\?<(?=\w+>)")

_CONTROL_CHARACTERS = dict(zip("abfnrtv", b"\a\b\f\n\r\t\v", strict=True))
_SHORT_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Span(NamedTuple):
    """The code points from `low` to `high`, both included."""

    low: int
    high: int


class ClassEscape(NamedTuple):
    r"""A class of characters, as it is written: \d, \s, \w, \p{...}, or the opposite of one."""

    escape: str


SetMember = int | Span | ClassEscape  # a number is one code point


@dataclass(frozen=True, slots=True)
class CharacterSet:
    """One character that is among `members`, or that is not. A plain letter is a set of one."""

    members: tuple[SetMember, ...]
    negated: bool = False


@dataclass(frozen=True, slots=True)
class AnyCharacter:
    """Any character, bar a line break unless the flag `s` is on."""


@dataclass(frozen=True, slots=True)
class Anchor:
    r"""A place between characters: ^, $, \A, \Z, \b or \B."""

    spelling: str


@dataclass(frozen=True, slots=True)
class Backreference:
    group: int


@dataclass(eq=False, slots=True)
class Alternatives:
    """The sides of `|`."""

    options: "list[list[RegexNode]]"


@dataclass(eq=False, slots=True)
class Subpattern:
    """A part in parentheses, with the letters of the flags that it switches."""

    body: "list[RegexNode]"
    captures: bool = False
    flags_on: str = ""
    flags_off: str = ""


@dataclass(eq=False, slots=True)
class Quantified:
    """A repeat. A lazy one matches the same texts as a greedy one, so the two are not told apart."""

    body: "list[RegexNode]"
    min_count: int
    max_count: int | None
    possessive: bool


@dataclass(eq=False, slots=True)
class Lookaround:
    body: "list[RegexNode]"
    ahead: bool = False
    negated: bool = False


@dataclass(eq=False, slots=True)
class AtomicGroup:
    body: "list[RegexNode]"


@dataclass(eq=False, slots=True)
class Conditional:
    """`(?(group)yes|no)`."""

    options: "list[list[RegexNode]]"


_Leaf = CharacterSet | AnyCharacter | Anchor | Backreference
RegexNode = _Leaf | Alternatives | Subpattern | Quantified | Lookaround | AtomicGroup | Conditional


class RegexTree(NamedTuple):
    nodes: list[RegexNode]  # in a row
    flags: str  # the letters of those that hold for the whole pattern


def parse_tree(pattern: str, *, extended: bool = False) -> RegexTree:
    r"""Parses `pattern`, or raises what `re.compile` would. `extended` adds \p{...}, \z and (?<name>...)."""
    parser = _RegexParser(pattern, extended)
    try:
        return parser.parse()
    except _InvalidRegex:
        pass
    # `re` has the better words for a mistake, and stops at it before it compiles anything.
    re.compile(_EXTENSION.sub(_without_extension, pattern) if extended else pattern)
    raise re.error("unsupported syntax", pattern, parser.position)


def expanded_size(pattern: str) -> int:
    """The number of elements in a pattern, once each repeat is written out as often as it must match and once more."""
    return _size_of_all(parse_tree(pattern).nodes)


def _size_of_all(nodes: list[RegexNode]) -> int:
    return sum(map(_size, nodes))


def _size(node: RegexNode) -> int:
    match node:
        case CharacterSet(members=[int()]) | AnyCharacter() | Anchor() | Backreference():
            return 1
        case CharacterSet():
            members = sum(2 if isinstance(member, Span) else 1 for member in node.members)
            return members + (2 if node.negated else 1)
        case Quantified():
            return (node.min_count + 1) * _size_of_all(node.body)
        case AtomicGroup():
            return 1 + _size_of_all(node.body)
        case Subpattern() | Lookaround():
            return 2 + _size_of_all(node.body)
        case Alternatives() | Conditional():
            return 2 + sum(map(_size_of_all, node.options))


def _without_extension(found: re.Match[str]) -> str:
    """Something of the same syntactic kind that `re` knows."""
    if found["property"]:
        return r"\w"
    return {"(?<": "(?P<", r"\z": r"\Z"}.get(found[0], found[0])


class _InvalidRegex(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _InvalidRegex


class _RegexParser:
    """Recursive descent over one pattern. Each method starts at `position`, and leaves it after what it has read."""

    def __init__(self, pattern: str, extended: bool) -> None:
        self.position = 0
        self._pattern = pattern
        self._extended = extended
        self._global_flags = ""
        self._verbose = False
        self._num_groups = 0
        self._closed_groups: set[int] = set()
        self._group_numbers: dict[str, int] = {}
        self._highest_condition = 0  # a conditional may name a group that comes after it
        self._groups_before_lookbehind: int | None = None  # while inside one

    def parse(self) -> RegexTree:
        nodes = self._alternatives(outermost=True)
        _require(self.position == len(self._pattern))
        _require(self._highest_condition <= self._num_groups)
        _require(not {"a", "u"} <= set(self._global_flags))
        return RegexTree(nodes, self._global_flags)

    # Reading

    def _take(self, text: str) -> bool:
        if not self._pattern.startswith(text, self.position):
            return False
        self.position += len(text)
        return True

    def _match(self, shape: re.Pattern[str]) -> re.Match[str] | None:
        found = shape.match(self._pattern, self.position)
        if found:
            self.position = found.end()
        return found

    def _expect(self, shape: re.Pattern[str]) -> re.Match[str]:
        found = self._match(shape)
        if found is None:
            raise _InvalidRegex
        return found

    def _token(self) -> str:
        """The next character, or a backslash and the character after it."""
        token = self._expect(_TOKEN)[0]
        _require(token != "\\")
        return token

    # Structure

    def _alternatives(self, *, outermost: bool = False) -> list[RegexNode]:
        options = [self._row(allows_global_flags=outermost)]
        while self._take("|"):
            options.append(self._row())
        return options[0] if len(options) == 1 else _factored(options)

    def _row(self, *, allows_global_flags: bool = False) -> list[RegexNode]:
        """The nodes up to the next `|` or `)`, or to the end."""
        nodes: list[RegexNode] = []
        while True:
            if self._verbose:
                self._match(_IGNORED_IF_VERBOSE)
            if self._pattern[self.position : self.position + 1] in ("", "|", ")"):
                return [inner for node in nodes for inner in _unwrapped(node)]
            token = self._token()
            if counts := self._counts(token):
                _require(nodes and not isinstance(nodes[-1], Anchor | Quantified))
                is_lazy = self._take("?")
                is_possessive = not is_lazy and self._take("+")
                nodes[-1] = Quantified(_unwrapped(nodes[-1]), *counts, is_possessive)
            elif token != "(":
                nodes.append(self._atom(token))
            elif group := self._group(allows_global_flags and not nodes):
                nodes.append(group)

    def _counts(self, token: str) -> tuple[int, int | None] | None:
        """The fewest and most matches, if `token` begins a quantifier. A brace that begins none is a plain one."""
        if token != "{":
            return _SHORT_REPEATS.get(token)
        found = self._match(_COUNTS)
        if found is None:
            return None
        min_count = int(found["min"] or 0)
        _require(min_count <= MAX_COUNT)
        if not found["comma"]:
            return min_count, min_count
        if not found["max"]:
            return min_count, None
        _require(min_count <= int(found["max"]) <= MAX_COUNT)
        return min_count, int(found["max"])

    # Groups

    def _group(self, allows_global_flags: bool) -> RegexNode | None:
        """What follows `(`. A comment and global flags match nothing, and give None."""
        if not self._take("?"):
            return self._capture(None)
        if named := self._match(_EXTENDED_GROUP_NAME if self._extended else _GROUP_NAME):
            return self._capture(named["name"])
        if self._match(_COMMENT):
            return None
        if self._take("P="):
            return self._backreference(self._number_of(self._expect(_UNTIL_PARENTHESIS)["name"]))
        for sign in "=!":
            if self._take(sign):
                return Lookaround(self._group_body(), ahead=True, negated=sign == "!")
            if self._take(f"<{sign}"):
                return self._lookbehind(negated=sign == "!")
        if self._take(">"):
            return AtomicGroup(self._group_body())
        if self._take("("):
            return self._conditional()
        return self._flag_group(allows_global_flags)

    def _group_body(self) -> list[RegexNode]:
        nodes = self._alternatives()
        _require(self._take(")"))
        return nodes

    def _capture(self, name: str | None) -> Subpattern:
        self._num_groups += 1
        number = self._num_groups
        if name is not None:
            _require(name.isidentifier() and name not in self._group_numbers)
            self._group_numbers[name] = number
        body = self._group_body()
        self._closed_groups.add(number)
        return Subpattern(body, captures=True)

    def _flag_group(self, allows_global_flags: bool) -> Subpattern | None:
        """`(?i)`, `(?i-s:...)`, or `(?:...)`, which switches none."""
        found = self._expect(_FLAGS)
        flags_on = found["on"]
        flags_off = found["off"] or ""
        _require(not {"a", "u"} <= set(flags_on) and set(flags_on).isdisjoint(flags_off))
        verbose_outside = self._verbose
        self._verbose = (verbose_outside or "x" in flags_on) and "x" not in flags_off
        if found["end"] == ")":
            _require(allows_global_flags and flags_on and not flags_off)
            self._global_flags += flags_on
            return None
        body = self._group_body()
        self._verbose = verbose_outside
        return Subpattern(body, flags_on=flags_on, flags_off=flags_off)

    def _lookbehind(self, *, negated: bool) -> Lookaround:
        outer = self._groups_before_lookbehind
        if outer is None:
            self._groups_before_lookbehind = self._num_groups
        body = self._group_body()
        self._groups_before_lookbehind = outer
        return Lookaround(body, negated=negated)

    def _conditional(self) -> Conditional:
        name = self._expect(_UNTIL_PARENTHESIS)["name"]
        number = int(name) if name.isascii() and name.isdecimal() else self._number_of(name)
        _require(number > 0)
        if self._groups_before_lookbehind is not None:
            self._check_reference(number)
        self._highest_condition = max(self._highest_condition, number)
        options = [self._row()]
        if self._take("|"):
            options.append(self._row())
        _require(self._take(")"))
        return Conditional(options)

    def _number_of(self, name: str) -> int:
        _require(name in self._group_numbers)
        return self._group_numbers[name]

    def _backreference(self, number: int) -> Backreference:
        self._check_reference(number)
        return Backreference(number)

    def _check_reference(self, number: int) -> None:
        """A group can be referred to once it is closed, but not from a lookbehind that holds it."""
        _require(number in self._closed_groups)
        _require(self._groups_before_lookbehind is None or number <= self._groups_before_lookbehind)

    # Characters

    def _atom(self, token: str) -> RegexNode:
        if token == ".":
            return AnyCharacter()
        if token == "[":
            return self._character_set()
        if token in ("^", "$", r"\A", r"\Z", r"\b", r"\B"):
            return Anchor(token)
        if token == r"\z" and self._extended:
            return Anchor(r"\Z")
        # Outside a set, a backslash and digits are octal only if they begin with 0 or there are three.
        if len(token) == 2 and token[1] in "123456789":
            is_octal = token[1] < "8" and _TWO_OCTAL_DIGITS.match(self._pattern, self.position)
            if not is_octal:
                second_digit = self._match(_DIGIT)
                return self._backreference(int(token[1] + (second_digit[0] if second_digit else "")))
        return CharacterSet((self._character(token),))

    def _character_set(self) -> CharacterSet:
        """What follows `[`. A `]` that comes first, and a `-` at either end, are members."""
        negated = self._take("^")
        members: list[SetMember] = []
        while not (members and self._take("]")):
            low = self._character(self._token())
            if self._pattern.startswith("-]", self.position) or not self._take("-"):
                members.append(low)
                continue
            high = self._character(self._token())
            if isinstance(low, ClassEscape) or isinstance(high, ClassEscape) or low > high:
                raise _InvalidRegex
            members.append(Span(low, high))
        return CharacterSet(tuple(dict.fromkeys(members)), negated)

    def _character(self, token: str) -> int | ClassEscape:
        """What a token stands for, with any further characters that its escape takes."""
        if len(token) == 1:
            return ord(token)
        letter = token[1]
        if letter in "dDsSwW":
            return ClassEscape(token)
        if letter in "pP" and self._extended:
            return ClassEscape(token + self._expect(_PROPERTY_NAME)[0])
        if letter in _CONTROL_CHARACTERS:
            return _CONTROL_CHARACTERS[letter]
        if letter in _HEX_DIGITS:
            code = int(self._expect(_HEX_DIGITS[letter])[0], 16)
            _require(code <= 0x10FFFF)
            return code
        if letter in "01234567":
            code = int(letter + self._expect(_UP_TO_TWO_OCTAL_DIGITS)[0], 8)
            _require(code <= 0o377)
            return code
        if letter == "N":
            try:
                return ord(unicodedata.lookup(self._expect(_CHARACTER_NAME)["name"]))
            except (KeyError, TypeError):  # the name is unknown, or that of several characters
                raise _InvalidRegex from None
        _require(not (letter.isascii() and letter.isalnum()))
        return ord(letter)


def _unwrapped(node: RegexNode) -> list[RegexNode]:
    """The contents of `(?:...)`, whose parentheses mean nothing once it is parsed. Any other node stays whole."""
    if isinstance(node, Subpattern) and not (node.captures or node.flags_on or node.flags_off):
        return node.body
    return [node]


def _factored(options: list[list[RegexNode]]) -> list[RegexNode]:
    """Alternatives in the form that is cheapest to match: `ab|ac` is `a(?:b|c)`, and that is `a[bc]`."""
    shared: list[RegexNode] = []
    for column in zip(*options, strict=False):
        if any(node != column[0] for node in column):
            break
        shared.append(column[0])
    rests = [option[len(shared) :] for option in options]
    members: list[SetMember] = []
    for rest in rests:
        match rest:
            case [CharacterSet(negated=False) as only]:
                members += only.members
            case _:
                return [*shared, Alternatives(rests)]
    return [*shared, CharacterSet(tuple(dict.fromkeys(members)))]
