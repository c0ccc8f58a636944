import asyncio
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from pdserve.api.tokenizer import Tokenizer
from pdserve.errors import StartupError
from pdserve.models import files
from tests.support.engine import generate, load
from tests.support.models import END, prompt, save_tiny


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        load(files.locate(str(folder)), **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "bert"}, "unsupported architecture 'bert'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "'spiral'"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"num_hidden_layers": 4}, "lacks the tensor layers.3"),
        ({"intermediate_size": 101}, "config.json implies (101, 72)"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(folder, changes, cause):
    edit_config(folder, **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "config.json"),
        ("config.json", b"{", "cannot read"),
        ("config.json", b"[]", "JSON object"),
        ("model.safetensors", None, "only safetensors"),
        ("model.safetensors", b"a pointer, not weights", "cannot read"),
    ],
)
def test_a_missing_or_damaged_file_is_named(folder, name, content, cause):
    (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_total_tokens": 10**13}, "Lower --max-total-tokens"),
        ({"max_total_tokens": 3}, "less than one page"),
        ({"context_length": 10**6}, "beyond the model's 16384"),
    ],
)
def test_a_size_that_cannot_work_is_refused(tiny, settings, cause):
    assert cause in refusal(tiny, **settings)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_load_the_same(tiny, folder, encoding):
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    ours, theirs = load(tiny), load(files.locate(str(folder)))
    assert generate(theirs, [prompt(9)], 5) == generate(ours, [prompt(9)], 5)
    assert theirs.model.fingerprint == ours.model.fingerprint
    assert files.end_of_text_ids(folder) == {END}
    texts = [Tokenizer(path).render_chat([{"role": "user", "content": "é"}], {}) for path in (tiny, folder)]
    assert texts[0] == texts[1]
    assert len(asyncio.run(Tokenizer(folder).encode("é", 10, special_tokens=True))) == 2


def test_the_fingerprint_follows_the_weights_but_not_the_sharding(tmp_path):
    whole, sharded, other = (
        load(save_tiny(tmp_path / name, "llama", **changes)).model.fingerprint
        for name, changes in (("whole", {}), ("sharded", {"shard": "100KB"}), ("other", {"seed": 1}))
    )
    assert whole == sharded
    assert [field for field in whole if whole[field] != other[field]] == ["weights"]


def test_tied_weights_are_held_once_even_if_saved_twice(tmp_path):
    path = save_tiny(tmp_path, "llama", tie_word_embeddings=True) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, path)
    decoder = load(tmp_path).model.decoder
    assert decoder.head is decoder.embedding
    assert decoder.head.weight.dtype == torch.float16
