"""Builds a tokenizer of the `tokenizers` library from Kimi's tiktoken.model, or from Mistral's tekken.json.

Both files list byte strings by rank, for tiktoken, which merges the two neighbours that make the token of lowest rank.
That is byte-level BPE whose merges are all the ways to cut a token into two others, in the order of the tokens.
"""

from base64 import b64decode
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from pdserve.errors import StartupError, one_line
from pdserve.grammars.vocabulary import BYTE_LEVEL_ALPHABET
from pdserve.models.loading.folder import TEKKEN, TIKTOKEN, is_kimi_tokenizer, tokenizer_config
from pdserve.system.text_files import read_text

SPELLING_OF_BYTE = {byte: letter for letter, byte in BYTE_LEVEL_ALPHABET.items()}

# Kimi's split pattern is in its tokenizer's code and in no data file. Chinese characters never join other letters.
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    rf"\p{{Han}}+|{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KIMI_RESERVED_IDS = 256  # they follow the ranks, and tokenizer_config.json names some
KIMI_ROLES = {"bos_token": "[BOS]", "eos_token": "[EOS]", "unk_token": "[UNK]", "pad_token": "[PAD]"}

TEKKEN_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
EARLY_TEKKEN_VERSIONS = ("v1", "v2", "v3", "v7")
EARLY_TEKKEN_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
"""The special tokens of those versions, whose files need not list them."""

Parsed = TypeVar("Parsed")
TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**24)]
Spelling = Annotated[str, msgspec.Meta(min_length=1)]


@dataclass(frozen=True)
class ConvertedTokenizer:
    """What a tokenizer.json and its config would hold."""

    backend: Tokenizer
    roles: dict[str, str]  # the spellings of `bos_token`, `eos_token` and the like


class _NamedToken(msgspec.Struct):
    content: Spelling
    special: bool = False


class _KimiConfig(msgspec.Struct):
    added_tokens_decoder: Annotated[dict[TokenId, _NamedToken], msgspec.Meta(min_length=1)]


class _TekkenSettings(msgspec.Struct):
    pattern: Spelling
    default_vocab_size: TokenId
    default_num_special_tokens: Annotated[int, msgspec.Meta(ge=0, le=2**16)]
    version: str


class _TekkenToken(msgspec.Struct):
    rank: int
    token_bytes: bytes


class _TekkenSpecialToken(msgspec.Struct):
    rank: int
    token_str: Spelling


class _TekkenFile(msgspec.Struct):
    config: _TekkenSettings
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenSpecialToken] | None = None


def convert_tokenizer(path: Path) -> ConvertedTokenizer:
    """Reads a tiktoken.model or a tekken.json."""
    return {TIKTOKEN: _read_kimi, TEKKEN: _read_tekken}[path.name](path)


def _read_kimi(path: Path) -> ConvertedTokenizer:
    config = tokenizer_config(path.parent)
    config_path = path.with_name("tokenizer_config.json")
    if not is_kimi_tokenizer(config):
        raise StartupError(
            f"{path} does not say how to split a text, and {config_path} does not name Kimi's TikTokenTokenizer. "
            "Give a --tokenizer-path that has a tokenizer.json."
        )
    named = _parse(config_path, msgspec.json.encode(config), _KimiConfig).added_tokens_decoder
    tokens = _read_ranks(path)
    first_named = min(named)
    if first_named != len(tokens):
        raise StartupError(
            f"{path} has {len(tokens)} tokens, but the special tokens in {config_path.name} begin at {first_named}. "
            "It may be cut short, or be another model's."
        )
    reserved = range(len(tokens), len(tokens) + KIMI_RESERVED_IDS)
    added = {id: _NamedToken(f"<|reserved_token_{id}|>", special=True) for id in reserved} | named
    backend = _byte_level_bpe(path, tokens, 0, added, KIMI_PATTERN)

    roles = {role: _spelling(config.get(role) or default) for role, default in KIMI_ROLES.items()}
    return ConvertedTokenizer(backend, _known_roles(roles, added))


def _spelling(token: Any) -> str:
    """A token of tokenizer_config.json, which older versions of transformers write as an object."""
    return str(token.get("content") if isinstance(token, dict) else token)


def _read_ranks(path: Path) -> list[bytes]:
    """The tokens of a tiktoken.model, in the order of their ranks."""
    ranked = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranked.append((int(rank), b64decode(token, validate=True)))
        except ValueError:
            way_out = " It is a Git LFS pointer: run `git lfs pull`." if "git-lfs" in line else ""
            raise StartupError(
                f"line {number} of {path} is not a token in base64 and its rank: {line[:60]!r}.{way_out}"
            ) from None
    return _in_order(path, ranked)


def _read_tekken(path: Path) -> ConvertedTokenizer:
    """The special tokens take the first ids. The file may list more tokens than the model has."""
    file = _parse(path, read_text(path), _TekkenFile)
    settings = file.config
    num_special = settings.default_num_special_tokens
    tokens = _in_order(path, [(token.rank, token.token_bytes) for token in file.vocab])
    if not num_special <= settings.default_vocab_size <= num_special + len(tokens):
        raise StartupError(
            f"{path} has the default_vocab_size {settings.default_vocab_size}, "
            f"but {len(tokens)} tokens and {num_special} special ones"
        )
    if file.special_tokens is not None:
        names = _in_order(path, [(token.rank, token.token_str) for token in file.special_tokens])
    elif settings.version in EARLY_TEKKEN_VERSIONS:
        names = list(EARLY_TEKKEN_TOKENS)
    else:
        raise StartupError(f"{path} has the version {settings.version!r}, but lists no special_tokens")
    if len(names) > num_special:
        raise StartupError(f"{path} has {len(names)} special tokens, but default_num_special_tokens is {num_special}")
    names += [f"<SPECIAL_{id}>" for id in range(len(names), num_special)]
    added = {id: _NamedToken(name, special=True) for id, name in enumerate(names)}
    used = tokens[: settings.default_vocab_size - num_special]
    backend = _byte_level_bpe(path, used, num_special, added, settings.pattern)

    roles = _known_roles(TEKKEN_ROLES, added)
    if bos := roles.get("bos_token"):
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, names.index(bos))])
    return ConvertedTokenizer(backend, roles)


def _parse(path: Path, text: str | bytes, schema: type[Parsed]) -> Parsed:
    try:
        return msgspec.json.decode(text, type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise StartupError(f"cannot read {path}: {one_line(error)}") from error


def _in_order(path: Path, ranked: list[tuple[int, Parsed]]) -> list[Parsed]:
    """Tokens sorted by their ranks, which must count up from 0."""
    ranked = sorted(ranked, key=lambda entry: entry[0])
    for expected, (rank, _) in enumerate(ranked):
        if rank != expected:
            raise StartupError(f"the ranks in {path} must count up from 0, but {rank} stands in place of {expected}")
    return [token for _, token in ranked]


def _known_roles(roles: dict[str, str], added: dict[int, _NamedToken]) -> dict[str, str]:
    """Those that the tokenizer has. transformers would give any other a new id, which the model lacks."""
    spellings = {token.content for token in added.values()}
    return {role: spelling for role, spelling in roles.items() if spelling in spellings}


def _byte_level_bpe(
    path: Path, tokens: list[bytes], first_id: int, added: dict[int, _NamedToken], pattern: str
) -> Tokenizer:
    """A tokenizer whose ordinary `tokens` have the ids from `first_id` on."""
    spellings = [token.decode("latin-1").translate(SPELLING_OF_BYTE) for token in tokens]
    ordinary = {spelling: id for id, spelling in enumerate(spellings, first_id)}
    vocabulary = ordinary | {token.content: id for id, token in added.items()}
    if len(vocabulary) < len(tokens) + len(added):
        raise StartupError(f"{path} gives one token two ids")
    for letter, byte in BYTE_LEVEL_ALPHABET.items():
        if letter not in ordinary:
            raise StartupError(f"{path} has no token for the byte {byte:#04x}, so a text would lose it")
    merges = [
        (spelling[:cut], spelling[cut:])
        for spelling in spellings
        for cut in range(1, len(spelling))
        if spelling[:cut] in ordinary and spelling[cut:] in ordinary
    ]
    try:
        split = pre_tokenizers.Split(Regex(pattern), behavior="isolated")
    except Exception as error:  # the library raises plain Exception
        raise StartupError(f"the pattern in {path} is not valid: {one_line(error)}") from error

    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))  # a word that is a token is not merged
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(each.content, special=each.special, normalized=False) for each in added.values()])
    return tokenizer
