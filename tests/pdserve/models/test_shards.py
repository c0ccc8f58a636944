"""What each rank reads, the room that it asks for, and the digest that the ranks arrive at together."""

import logging
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve.errors import StartupError
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.digest import shard_digest, weights_digest
from pdserve.models.quantization.stored_tensor import StoredTensor
from pdserve.system import machine
from tests.support.families import CASES
from tests.support.models import save_tiny
from tests.support.needs import cases
from tests.support.quantize import edit_tensors
from tests.support.ranks import Ranks

QUICK = ("gemma3_text",)
FAMILIES = cases(*QUICK, rest=[name for name, (family, _) in CASES.items() if name == family and name not in QUICK])


def digest(ranks):
    return weights_digest(model.digests for model in ranks.models)


@pytest.mark.parametrize("family", FAMILIES)
def test_ranks_agree_with_one_alone_on_the_digest(tmp_path, family):
    save_tiny(tmp_path, family, **CASES[family][1])
    whole, split = Ranks(tmp_path, "reference"), Ranks(tmp_path, "reference", tp=4, pp=2)
    assert digest(split) == digest(whole)
    assert all(model.fingerprint == whole.models[0].fingerprint for model in split.models)


def test_ranks_together_take_little_more_from_the_files_than_one_alone(tiny, monkeypatch):
    taken, read = [], StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda *arguments: taken.append(read(*arguments)) or taken[-1])
    Ranks(tiny, "reference", tp=2, pp=3)
    assert sum(tensor.numel() for tensor in taken) == pytest.approx(sum(Checkpoint(tiny).sizes.values()), rel=0.01)


def test_the_digest_follows_one_weight_but_not_the_files(tmp_path):
    whole, sharded = save_tiny(tmp_path / "whole", "llama"), save_tiny(tmp_path / "sharded", "llama", shard="100KB")
    before = digest(Ranks(whole, "reference"))
    assert digest(Ranks(sharded, "reference", tp=2)) == before

    def nudge(tensors):
        tensors["model.layers.2.mlp.down_proj.weight"][71, 99] *= 1 + 2e-7
        return tensors

    edit_tensors(whole, nudge)
    assert digest(Ranks(whole, "reference", tp=2)) != before


@given(st.lists(st.integers(2, 9), min_size=1, max_size=3), st.data())
def test_shards_add_up_and_moved_elements_show(shape, data):
    bits, cuts = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape) << 20, list(map(range, shape))
    axis = data.draw(st.integers(0, len(shape) - 1))
    edge = data.draw(st.integers(1, shape[axis] - 1))
    halves = [
        shard_digest("w", [*cuts[:axis], cut, *cuts[axis + 1 :]], bits.take(cut, axis))
        for cut in (range(edge), range(edge, shape[axis]))
    ]
    whole = weights_digest([shard_digest("w", cuts, bits)])
    assert weights_digest(halves + halves) == whole != weights_digest(halves[:1])
    assert weights_digest([shard_digest("w", cuts, np.roll(bits, edge, axis))]) != whole


def test_a_rank_needs_room_for_its_shard_alone(tiny, monkeypatch, caplog):
    monkeypatch.setattr(machine, "available_memory", lambda: 3 * sum(Checkpoint(tiny).sizes.values()))
    with pytest.raises(StartupError, match=r"the weights need [\d.]+ kB in float32"):
        Ranks(tiny, "reference")
    with caplog.at_level(logging.INFO, "pdserve"):
        Ranks(tiny, "reference", tp=2)
    assert [int(percent) // 25 for percent in re.findall(r"(\d+)%", caplog.text)] == [1, 2, 3, 4] * 2


def test_memory_that_others_take_during_loading_ends_it_with_an_error(tiny, monkeypatch):
    free = iter([10**9] * 3)
    monkeypatch.setattr(machine, "available_memory", lambda: next(free, 0))
    with pytest.raises(StartupError, match="kB more in float32"):
        Ranks(tiny, "reference")
