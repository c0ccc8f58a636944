import msgspec
import pytest
import tokenizers
import transformers

from pdserve.grammars.vocabulary import Vocabulary


def with_byte_fallback():
    words = ["\u2581", "a", "\u2581a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({word: i for i, word in enumerate(words)}, [("\u2581", "a")], byte_fallback=True)
    inner, d = tokenizers.Tokenizer(model), tokenizers.decoders
    inner.normalizer = tokenizers.normalizers.Replace(" ", "\u2581")
    inner.decoder = d.Sequence([d.Replace("\u2581", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")


@pytest.fixture(params=["tiny", "smol", "byte fallback"])
def tokenizer(request):
    if request.param == "byte fallback":
        return with_byte_fallback()
    return transformers.AutoTokenizer.from_pretrained(request.getfixturevalue(request.param))


def test_the_bytes_of_the_tokens_make_up_the_text(tokenizer):
    tokenizer.add_tokens(["</think>", "<\uff5c a \uff5c>"])
    vocabulary = Vocabulary.from_tokenizer(tokenizer, len(tokenizer), {tokenizer.eos_token_id})
    vocabulary = msgspec.msgpack.decode(msgspec.msgpack.encode(vocabulary), type=Vocabulary)
    text = " a é世🙂\n\t</think><\uff5c a \uff5c>"
    tokens = tokenizer.encode(text + tokenizer.eos_token, add_special_tokens=False)
    assert b"".join(vocabulary.token_bytes[token] for token in tokens) == text.encode()
    assert vocabulary.special_tokens[tokenizer.eos_token] == tokens[-1]
    assert "</think>" not in vocabulary.special_tokens


@pytest.mark.parametrize("size", [100, 300])
def test_there_is_a_token_for_each_logit(size):
    vocabulary = Vocabulary.from_tokenizer(with_byte_fallback(), size, {1, 259})
    assert len(vocabulary.token_bytes) == size
    assert not any([vocabulary.token_bytes[1], *vocabulary.token_bytes[259:]])
    assert max(vocabulary.eos_token_ids + list(vocabulary.special_tokens.values())) < size
