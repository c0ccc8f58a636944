"""Our regex parser against `re`, on seeded random patterns."""

import itertools
import random
import re
import time

import pytest

from pdserve.grammars import ir
from pdserve.grammars.errors import GrammarError
from pdserve.grammars.frontend.regex_syntax import expanded_size, parse_tree
from pdserve.grammars.frontend.regexes import format_regex, parse_regex
from tests.support.needs import cases

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # `re` warns of sets such as [[a]

CHARACTERS = r"a a a b b A 1 é - ] } , . \d \D \s \S \w \W \n \x61 \u00e9 \141 \0 \- \. \\"
SETS = r"[ab] [^a] [a-b] [^\W\d] []a] [a-] [--a] [\b-\n] [\s\S] [^A-Z] [\61]"
QUANTIFIERS = "* + ? *? ?? {2} {,2} {1,} {0,1} {,} {0}"
GROUPS = "( ( (?: (?: (?i: (?-i: (?s: (?x: (?-x: (?P<n>"
UNSUPPORTED = r"(?= (?! (?<= (?<! (?> (?(1) (?(n) (?(2) (?P=n) \1 \2 \11 \b \B *+ {1}+"
MISTAKES = r"""( ) [ [^ { {} {2,1} {4294967295} \ \q \x6 \U00110000 \400 \8 [\8] [b-a] [\d-a] [\A] \N{no}
    (?P<1> (?L: (?-: (?i-i: (?au:"""
FLAGS = ["", "", "", "(?i)", "(?s)", "(?x)", "(?m)", "(?#\\))(?ix)"]
ALPHABET = "abA1é-\n "


def pieces(*lists):
    return " ".join(lists).split()


ATOMS = [*pieces(CHARACTERS, SETS), " ", "#", "\n", "(?#c)", r"\N{DIGIT ONE}"]
ANY_PIECE = [*ATOMS, *pieces(QUANTIFIERS, GROUPS, UNSUPPORTED, MISTAKES, r"| | ) ) ) ) ) ) ^ $ \A \Z"), *FLAGS]


def mostly_valid(chance, depth=0):
    parts = []
    for _ in range(chance.randint(0, 3)):
        if depth < 2 and chance.random() < 0.3:
            parts.append(f"{chance.choice(pieces(GROUPS))}{mostly_valid(chance, depth + 1)})")
        else:
            parts.append(chance.choice(ATOMS))
        if chance.random() < 0.3:
            parts.append(chance.choice(pieces(QUANTIFIERS)))
    if chance.random() < 0.25:
        parts.append("|" + mostly_valid(chance, depth + 1))
    return "".join(parts)


def damaged(chance):
    pattern = chance.choice(FLAGS) + chance.choice(["", "(a)", "(?P<n>a)"]) + mostly_valid(chance, 1)
    for _ in range(chance.randint(0, 3)):
        at = chance.choice([len(pattern), chance.randint(0, len(pattern))])
        pattern = pattern[:at] + chance.choice(ANY_PIECE) + pattern[at:] + chance.choice(["", "", ")"])
    return pattern


def error_of(parse, pattern):
    try:
        parse(pattern)
    except (re.error, OverflowError, ValueError) as error:
        return str(error)
    return None


def ends_of(node, text, starts):
    """Where a match of `node` can end, if it begins at any of `starts`."""
    match node:
        case ir.CharacterClass():
            inside = (at for at in starts if at < len(text))
            return {at + 1 for at in inside if any(low <= ord(text[at]) <= high for low, high in node.ranges)}
        case ir.Alternation():
            return set().union(*(ends_of(part, text, starts) for part in node.parts))
        case ir.Concatenation():
            for part in node.parts:
                starts = ends_of(part, text, starts)
            return starts
    ends = set()
    for count in range((node.min_count + len(text) if node.max_count is None else node.max_count) + 1):
        if count >= node.min_count:
            ends |= starts
        starts = ends_of(node.part, text, starts)
    return ends


def matches(expression, text):
    return len(text) in ends_of(expression, text, {0})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Python 3.11 takes (?(+1)...), and warns
@pytest.mark.parametrize("seed", cases(0, rest=range(1, 20)))
def test_a_pattern_is_refused_where_re_refuses_it_and_in_its_words(seed):
    chance = random.Random(seed)
    num_valid = 0
    for _ in range(3000):
        pattern = damaged(chance)
        expected = error_of(re.compile, pattern)
        if expected and expected.startswith("look-behind requires"):  # that is the compiler's limit, not the syntax's
            expected = None
        assert error_of(parse_tree, pattern) == expected, pattern
        num_valid += expected is None
    assert 600 < num_valid < 2400


@pytest.mark.parametrize("seed", cases(0, rest=range(1, 20)))
def test_a_pattern_matches_the_texts_that_it_matches_in_re(seed):
    chance = random.Random(seed)
    short_texts = ["".join(letters) for length in range(3) for letters in itertools.product(ALPHABET, repeat=length)]
    num_matches = 0
    for _ in range(250):
        pattern = chance.choice(FLAGS) + chance.choice(["", "^"]) + mostly_valid(chance) + chance.choice(["", r"\Z"])
        if error_of(re.compile, pattern):
            continue
        expression = parse_regex(pattern)
        for text in short_texts + ["".join(chance.choices("aab1", k=chance.randint(3, 5))) for _ in range(10)]:
            expected = bool(re.fullmatch(pattern, text, re.ASCII))
            assert matches(expression, text) == expected, (pattern, text)
            num_matches += expected
    assert num_matches > 500


def with_lookaheads(chance, depth=0):
    parts = []
    for _ in range(chance.randint(1, 3)):
        if depth < 2 and chance.random() < 0.4:
            opening = chance.choice(["(?=", "(?!", "(?:"])
            parts.append(f"{opening}{with_lookaheads(chance, depth + 1)})")
            parts.append(chance.choice(["", "*", "{1,2}"]) if opening == "(?:" else "")
        else:
            parts.append(chance.choice(["a", "b", "a*", ".", ".*", "[^a]?", "b{1,2}", "^", r"\Z", "|"]))
    return "".join(parts)


@pytest.mark.parametrize("seed", cases(0, rest=range(1, 10)))
def test_a_pattern_with_lookaheads_is_rewritten_to_match_the_same_texts(seed):
    chance = random.Random(seed)
    texts = ["".join(letters) for length in range(5) for letters in itertools.product("abé", repeat=length)]
    num_matches = 0
    for _ in range(150):
        pattern = f"(?{chance.choice('=!')}{with_lookaheads(chance, 1)}){with_lookaheads(chance)}"
        expected = [text for text in texts if re.search(pattern, text)]
        try:
            rewritten = format_regex(parse_regex(pattern, search=True))
        except GrammarError as error:
            assert "no text matches" in str(error) and not expected, pattern
            continue
        assert [text for text in texts if re.fullmatch(rewritten, text)] == expected, pattern
        num_matches += len(expected)
    assert num_matches > 1000


@pytest.mark.parametrize(("pattern", "found"), [("b", "b ab ba"), ("^b", "b ba"), ("(b$)", "b ab"), (r"\Ab\z", "b")])
def test_a_search_allows_any_text_at_an_end_without_an_anchor(pattern, found):
    expression = parse_regex(pattern, search=True)
    assert [text for text in ("a", "b", "ab", "ba") if matches(expression, text)] == found.split()


def test_properties_and_named_groups_are_read_only_where_they_mean_something():
    expression = parse_regex(r"(?<name>[\p{Lu}\d])[(?<a>]")
    assert [text for text in ("É(", "1a", "é(", "ÉP") if matches(expression, text)] == ["É(", "1a"]
    with pytest.raises(GrammarError, match="bad character range"):
        parse_regex(r"[_-\p{L}]")
    with pytest.raises(GrammarError, match="unknown property"):
        parse_regex(r"\p{Nothing}")
    with pytest.raises(GrammarError, match="the regex is invalid"):
        parse_regex(r"\p{L|.}")


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("(?<!a)", "lookbehind"), ("a^", "anchor"), ("(^a)+", "anchor"), ("a++", "possessive"), ("(?>a)", "atomic")],
)
def test_what_no_grammar_can_enforce_is_refused_by_name(pattern, cause):
    with pytest.raises(GrammarError, match=cause):
        parse_regex(pattern)


def test_a_brace_that_is_never_closed_is_read_in_linear_time():
    started = time.process_time()
    assert expanded_size("{" + "1" * 50_000) == 50_001
    assert time.process_time() - started < 3


@pytest.mark.parametrize(("pattern", "size"), [("abc", 3), ("a{9}", 10), ("(?:a{9}){9,}", 100), ("[a-z_]*", 4)])
def test_the_size_of_a_pattern_counts_its_repeats_written_out(pattern, size):
    assert expanded_size(pattern) == size
