"""Turns a prompt's recipe into token ids, and those into text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from tokenizers import Tokenizer

from pdserve.errors import StartupError, one_line
from pdserve.loadgen.workload import BenchRequest, RandomTokens
from pdserve.models.loading.folder import TEKKEN, TIKTOKEN, vocabulary_file
from pdserve.models.loading.hub import locate_tokenizer
from pdserve.models.loading.tiktoken_formats import convert_tokenizer
from pdserve.system.text_files import read_text

# After a space, each is one token in the usual vocabularies.
COMMON_WORDS = re.findall(
    r"\w+",
    """the of and to in is you that it he was for on are as with his they at be this have from or one had by word but
    not what all were we when your can said there use an each which she do how their if will up other about out many
    then them these so some her would make like him into time has look two more write go see number no way could people
    my than first water been call who oil its now find long down day did get come made may part over new sound take only
    little work know place year live me back give most very after thing our just name good man think say great where
    help through much before line right too mean old any same tell boy follow came want show also around form three
    small set put end does another well large must big even such because turn here why ask went men read need land home
    us move try kind hand picture again change off play air away house point page letter mother answer found study""",
)
FIRST_ID = 32  # past the special tokens that many vocabularies begin with, and all still under 256
MIN_WORDS = 50
SALT_TOKENS = 3


@dataclass(frozen=True)
class PromptMaker:
    """Makes random prompts whose text has exactly as many tokens as were asked for."""

    ids: Sequence[int]  # that stay one token each, however they are strung together
    text: Callable[[list[int]], str]

    @classmethod
    def from_common_words(cls) -> "PromptMaker":
        """For a server whose tokenizer is not at hand."""
        spellings = {FIRST_ID + index: f" {word}" for index, word in enumerate(COMMON_WORDS)}
        return cls(list(spellings), lambda ids: "".join(map(spellings.__getitem__, ids)))

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer) -> "PromptMaker":
        """From a tokenizer's whole words, or from its letters if it has too few of those."""
        ids = sorted(set(tokenizer.get_vocab().values()) - set(tokenizer.get_added_tokens_decoder()))
        twice = dict(zip(ids, tokenizer.decode_batch([[each, each] for each in ids]), strict=True))
        for shape in (r" ?([a-z]{2,}) \1", r"([a-zA-Z])\1"):
            fitting = [each for each, text in twice.items() if re.fullmatch(shape, text)]
            again = tokenizer.encode_batch([twice[each] for each in fitting], add_special_tokens=False)
            stable = [each for each, found in zip(fitting, again, strict=True) if found.ids == [each, each]]
            if len(stable) >= MIN_WORDS:
                return cls(stable, partial(tokenizer.decode, skip_special_tokens=False))
        raise StartupError("the --tokenizer has too few plain words or letters to make prompts of")

    def prompt(self, item: BenchRequest, seed: int, salt: int | None) -> list[int]:
        """A request's token ids. A salt changes the first few, so that what was cached under another is of no use."""
        tokens: list[int] = []
        for part in item.parts:
            tokens += self._random_ids(part, seed) if isinstance(part, RandomTokens) else part
        if salt is not None:
            tokens[:SALT_TOKENS] = self._random_ids(RandomTokens(salt, min(SALT_TOKENS, len(tokens))), seed)
        return tokens

    def _random_ids(self, part: RandomTokens, seed: int) -> list[int]:
        fractions = np.random.default_rng([seed % 2**64, part.key % 2**64]).random(part.length)
        return list(map(self.ids.__getitem__, (fractions * len(self.ids)).astype(np.int64).tolist()))


def load_tokenizer(name: str) -> Tokenizer:
    folder = locate_tokenizer(name, "--tokenizer")
    path = vocabulary_file(folder)
    if path is not None and path.name in (TIKTOKEN, TEKKEN):
        return convert_tokenizer(path).backend
    path = folder / "tokenizer.json"
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises plain Exception
        raise StartupError(f"cannot load {path}: {one_line(error)}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
