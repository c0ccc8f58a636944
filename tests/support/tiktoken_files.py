"""Small tokenizers in the formats of Kimi and Mistral, and tiktoken as their oracle."""

import functools
import json
from base64 import b64encode

import tiktoken
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from pdserve.grammars.vocabulary import BYTE_LEVEL_ALPHABET

PIECES = ["the", " cat", "'S", "Hello", "XML", "  ", "\n", "\r\n", "1234", "==", "aa"]
PIECES += ["中文", "。", "ひら", "e\u0301", "🙂"]
TEKKEN_PATTERN = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
TEKKEN_SPECIAL = 30
TEKKEN_UNUSED = 10
KIMI_TOKENS = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 11: "<think>", 255: "[PAD]"}


@functools.cache
def ranked_tokens():
    """Trained without a split pattern, so that a wrong one would let other tokens through."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([first + second for first in PIECES for second in PIECES], trainer)
    spellings = map(tokenizer.id_to_token, range(tokenizer.get_vocab_size()))
    return [bytes(BYTE_LEVEL_ALPHABET[letter] for letter in spelling) for spelling in spellings]


def oracle(pattern, tokens):
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding("oracle", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


def save_kimi(folder, **settings):
    tokens = ranked_tokens()
    lines = [f"{b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('the code of a model was run')")
    named = {len(tokens) + at: {"content": text, "special": text != "<think>"} for at, text in KIMI_TOKENS.items()}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": named,
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings))
    return folder


def save_tekken(folder, special_tokens=None, **settings):
    tokens = ranked_tokens()
    config = {
        "pattern": TEKKEN_PATTERN,
        "default_vocab_size": TEKKEN_SPECIAL + len(tokens) - TEKKEN_UNUSED,
        "default_num_special_tokens": TEKKEN_SPECIAL,
        "version": "v3",
    }
    vocab = [{"rank": rank, "token_bytes": b64encode(token).decode()} for rank, token in enumerate(tokens)]
    content = {"config": config | settings, "vocab": vocab}
    if special_tokens is not None:
        content["special_tokens"] = [{"rank": rank, "token_str": text} for rank, text in enumerate(special_tokens)]
    (folder / "tekken.json").write_text(json.dumps(content))
    return folder
