"""The backend of the extra `xgrammar`. It works most masks out in advance, so a grammar is slow to compile."""

import json
import re
from collections.abc import Callable
from functools import cache

import numpy as np
import xgrammar

from pdserve.grammars import expressions as e
from pdserve.grammars.backends import MAX_WHITESPACE, Library
from pdserve.grammars.interface import GrammarError, Matcher
from pdserve.grammars.json_rules import JsonRules
from pdserve.grammars.lark import Rules, one_of, quoted, repeated
from pdserve.grammars.vocabulary import Vocabulary


# A token without bytes is never allowed, so special tokens get these. No character starts with 0xFF, and free text,
# which xgrammar matches by the byte, is told to exclude the rest.
_MARK = "\x01\x1f\x02\x1e"


class XGrammar(Library):
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._words = (len(vocabulary.tokens) + 31) // 32
        tokens = vocabulary.tokens + [b""] * (self._words * 32 - len(vocabulary.tokens))
        for token in vocabulary.special.values():
            tokens[token] = b"\xff" + _MARK.encode()
        # A tag may end with an end-of-text token, which it could not if xgrammar knew those. It gets a spare one.
        self._info = xgrammar.TokenizerInfo([*tokens, b"end"], stop_token_ids=len(tokens))
        self._ends = vocabulary.end_of_text

    def translate(self, root: e.Expression, *, any_whitespace: bool) -> bytes:
        inner: dict[str, xgrammar.Grammar | str] = {}

        regex = cache(lambda node: _regex(node, regex))

        def special(node: e.Expression) -> str | None:
            name = f"g{len(inner)}"
            if isinstance(node, e.Json):
                value = JsonRules(node.schema, any_whitespace=any_whitespace).root
                if not isinstance(value, e.Json):
                    return rules.name(value)
                inner[name] = xgrammar.Grammar.from_json_schema(json.dumps(node.schema))
            elif isinstance(node, e.FreeText):
                excludes = ", ".join(map(quoted, dict.fromkeys([*node.excludes, _MARK])))
                inner[name] = xgrammar.Grammar.from_ebnf(f"root ::= TagDispatch(excludes=({excludes}))")
            elif isinstance(node, e.Lark):
                inner[name] = node.text
            else:
                return f"/{regex(node)}/" if regex(node) and not isinstance(node, e.Literal) else None
            return f"@{name}"

        rules = Rules(special)
        try:
            text = "\n".join([f"start: {rules.name(root)}", *rules.write()])
            grammar = xgrammar.Grammar.from_lark(text, tokenizer_info=self._info, named_grammars=inner)
            compiler = xgrammar.GrammarCompiler(self._info, max_threads=1)
            return compiler.compile_grammar(grammar).serialize_json().encode()
        except RecursionError:
            raise
        except RuntimeError as error:
            raise GrammarError(re.sub(r"^\[.*?\] \S+: ", "", str(error)).partition("\n")[0][:300]) from None

    def load(self, source: bytes) -> Matcher:
        compiled = xgrammar.CompiledGrammar.deserialize_json(source.decode(), self._info)
        return _Matcher(xgrammar.GrammarMatcher(compiled), self._words, self._ends, False)


def _regex(node: e.Expression, of_part: Callable[[e.Expression], str | None]) -> str | None:
    """If it has a short one. As rules, `"(a|b)*"` costs xgrammar a thousand times more a mask than as a regex."""
    if isinstance(node, e.Characters):
        return one_of(node.ranges)
    if isinstance(node, e.Literal):
        return "".join(one_of([(ord(letter),) * 2]) for letter in node.text) if len(node.text) < 100 else None
    if not isinstance(node, e.Sequence | e.Choice | e.Repeat):
        return None
    parts = []
    for part in e.parts_of(node):
        if (written := of_part(part)) is None:
            return None
        parts.append(written)
    if sum(map(len, parts)) > 2000:
        return None
    if isinstance(node, e.Repeat):
        return repeated(parts[0], node.least, node.most)
    return "".join(parts) if isinstance(node, e.Sequence) or len(parts) == 1 else f"({'|'.join(parts)})"


class _Matcher(Matcher):
    def __init__(self, inner: xgrammar.GrammarMatcher, words: int, ends: list[int], ended: bool) -> None:
        self._inner, self._ends, self._ended = inner, ends, ended
        self._mask = np.zeros(words + 1, np.int32)  # the last holds only the spare end of text

    def copy(self) -> Matcher:
        return _Matcher(self._inner.fork(), len(self._mask) - 1, self._ends, self._ended)

    def consume(self, token: int) -> None:
        if token in self._ends and self._inner.is_completed():
            self._ended = True
        elif self._ended or not self._inner.accept_token(token):
            raise GrammarError(f"the grammar does not allow token {token} here")

    def mask(self) -> bytes:
        if not self._ended:
            self._inner.fill_next_token_bitmask(self._mask)
        mask = bytearray(self._mask.nbytes - 4) if self._ended else bytearray(self._mask[:-1].data)
        if self._ended or self._mask[-1] & 1:
            for token in self._ends:
                mask[token // 8] |= 1 << token % 8
        elif mask == bytes(len(mask)):
            raise GrammarError("the grammar allows nothing here, not even the end")
        return bytes(mask)
