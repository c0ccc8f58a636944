import json

import msgspec
import pytest
from transformers import AutoTokenizer

from pdserve.grammars.backends import open_backend
from pdserve.grammars.forced_tokens import ForcedTokenFinder
from pdserve.grammars.frontend.structural_tags import SpecParser
from pdserve.grammars.vocabulary import Vocabulary
from tests.support.schemas import record, text

WORDS = [b"n", b"", b"na", b"name", b"no", b"n", *[b"x" * length for length in range(1, 41)]]


@pytest.mark.parametrize(
    ("allowed", "forced"),
    [([0, 2, 3], 3), ([0, 2, 4], None), ([1], 1), ([1, 2], None), ([0, 5], 5), ([7, 40], 40), (range(6, 46), None)],
    ids=["one text", "two texts", "special", "text or its end", "byte fallback", "two words of a mask", "too many"],
)
def test_a_token_is_forced_where_all_that_are_allowed_begin_one_text(allowed, forced):
    mask = sum(1 << token for token in allowed).to_bytes(8, "little")
    assert ForcedTokenFinder(Vocabulary(WORDS, {"<end>": 1}, [1])).guess(mask, 0) == forced


def test_the_forced_tokens_of_json_keys_are_the_tokenizers_own_or_soon_learned(smol, library):
    tokenizer = AutoTokenizer.from_pretrained(smol)
    vocabulary = Vocabulary.from_tokenizer(tokenizer, len(tokenizer), {tokenizer.eos_token_id})
    value = dict.fromkeys(["first_name", "shipping_address", "shipping_date", "postal_code"], "N")
    schema = record(**dict.fromkeys(value, text()))
    backend = open_backend(library.name, vocabulary)
    grammar = SpecParser(vocabulary).parse(msgspec.json.encode({"type": "json_schema", "json_schema": schema}))
    matcher = backend.load(backend.translate(grammar, any_whitespace=True)).copy()

    finder, right, wrong = ForcedTokenFinder(vocabulary), [], []
    for position, token in enumerate(tokenizer.encode(json.dumps(value), add_special_tokens=False)):
        forced = finder.guess(matcher.next_token_mask(), position)
        if forced is not None:
            (right if forced == token else wrong).append(forced)
        matcher.accept_token(token)
        finder.observe([token], position)
    assert tokenizer.decode(right) == '{"first_nameipping_address":shipping_date":postal_code":'
    assert tokenizer.convert_ids_to_tokens(wrong) == ['":"', "ship"]
