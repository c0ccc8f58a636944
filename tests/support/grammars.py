"""A grammar backend on a small vocabulary, driven as the engine drives it."""

import msgspec
import numpy as np

from pdserve.grammars.backends import open_backend
from pdserve.grammars.errors import GrammarError
from pdserve.grammars.frontend.structural_tags import SpecParser
from pdserve.grammars.vocabulary import Vocabulary

WORDS = ['",', '":', '{"', '"}', "ab", "ba", "é", '\\"', "00", "</think>", "k>\n", "<tool_call>", '>{"', "}</"]
SPECIAL = ["<|end|>", "<|call|>", "[TOOL_CALLS]", "<|channel|>", "<|message|>", "<\uff5ctool\u2581call\uff5c>"]
END, CALL = 256, 257
VOCABULARY = Vocabulary(
    [bytes([byte]) for byte in range(256)] + [b""] * len(SPECIAL) + [word.encode() for word in WORDS] + [b""] * 3,
    {spelling: 256 + at for at, spelling in enumerate(SPECIAL)},
    [END, CALL],
)
SPELLINGS = [*VOCABULARY.token_bytes[:256], *(text.encode() for text in SPECIAL + WORDS), b"", b"", b""]
WEIGHTS = np.array([8 if data in b'"]},' else 0.3 if data > b"\x7f" else 1 for data in SPELLINGS])


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.next_token_mask(), np.uint8), bitorder="little"))


def tokenize(text):
    data, tokens = text.encode(), []
    while data:
        tokens.append(max((len(word), at) for at, word in enumerate(SPELLINGS) if data.startswith(word))[1])
        data = data[len(SPELLINGS[tokens[-1]]) :]
    return tokens


class Library:
    def __init__(self, name):
        self.name, self.backend = name, open_backend(name, VOCABULARY)

    def load(self, format, any_whitespace=True):
        meaning = SpecParser(VOCABULARY).parse(msgspec.json.encode(format))
        return self.backend.load(self.backend.translate(meaning, any_whitespace=any_whitespace))


def accepts(start, text):
    matcher = start.copy()
    for token in [*(tokenize(text) if isinstance(text, str) else text), END]:
        if token not in allowed(matcher):
            try:
                matcher.accept_token(token)
            except GrammarError:
                return False
            raise AssertionError(f"token {token} was consumed though it was masked")
        matcher.accept_token(token)
    return True


def sample(start, count, most=1000):
    """The texts of those random walks that finish."""
    random, texts = np.random.default_rng(0), []
    for _ in range(count):
        matcher, data = start.copy(), b""
        for _ in range(most):
            tokens = allowed(matcher)
            token = int(random.choice(tokens, p=WEIGHTS[tokens] / WEIGHTS[tokens].sum()))
            matcher.accept_token(token)
            if token in VOCABULARY.eos_token_ids:
                texts.append(data.decode())
                break
            assert VOCABULARY.token_bytes[token], f"special token {token} is allowed after {data}"
            data += VOCABULARY.token_bytes[token]
    return texts
