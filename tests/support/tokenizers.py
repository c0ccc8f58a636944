"""Small tokenizers, one for each way of turning tokens into text."""

import json
import string

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
SPECIAL = ["<unk>", "<s>", "</s>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def save_sentencepiece(folder, *, metaspace=False, adds_bos=True, **settings):
    """Like Llama 2's: a mark for spaces that the first word loses, a token for each byte, and BOS."""
    merges = [(SPACE, "a"), (SPACE, "H"), (SPACE, SPACE)]
    words = [*SPECIAL, *BYTES, SPACE, *string.ascii_letters, *map("".join, merges)]
    vocabulary = {word: index for index, word in enumerate(words)}
    inner = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    inner.normalizer = normalizers.Replace(" ", SPACE)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    inner.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()] if metaspace else steps)
    if adds_bos:
        inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return _save(folder, inner, **settings)


def save_wordpiece(folder):
    words = [*SPECIAL, "a", "b", ".", "##a", "##b", "n't"]
    inner = Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    return _save(folder, inner)


def save_word_ends(folder):
    """A suffix ends each word, and becomes a space unless it is the last."""
    words = [*SPECIAL, "a", "b", "a</w>", "b</w>"]
    vocabulary = {word: index for index, word in enumerate(words)}
    inner = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", end_of_word_suffix="</w>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder()
    return _save(folder, inner)


def _save(folder, inner, **settings):
    """`settings` go into tokenizer_config.json."""
    template = "<s>{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder
