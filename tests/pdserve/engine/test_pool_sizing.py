import msgspec
import pytest

from pdserve.config import WorkerConfig
from pdserve.engine.pool_sizing import size_engine
from pdserve.errors import StartupError
from pdserve.runner.commands import ShardInfo
from pdserve.state.layout import CacheGroup, StateSpec
from tests.support.engine import load
from tests.support.families import CASES
from tests.support.models import save_tiny


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_total_tokens": 10**13}, "Lower --max-total-tokens"),
        ({"max_total_tokens": 3}, "less than one page"),
        ({"context_length": 10**6}, "beyond the model's 16384"),
    ],
)
def test_a_size_that_cannot_work_is_refused(tiny, settings, cause):
    with pytest.raises(StartupError, match=cause):
        load(tiny, **settings)


def sized(specs, free_bytes, **flags):
    shard = ShardInfo(specs, 0, {}, {}, "bfloat16", "float16", 100, 131072, "cpu", 1, False, free_bytes)
    return size_engine(WorkerConfig("colocated", "", **flags), [shard])


def test_windows_leave_memory_for_a_long_context():
    specs = [(StateSpec("", 4, 2, 256, window=None if layer % 6 == 5 else 1024), layer) for layer in range(34)]
    usual, longer = sized(specs, 16 << 30), sized(specs, 16 << 30, max_total_tokens=400_000)
    assert usual.max_request_tokens > 100_000
    assert usual.layout.pages[CacheGroup.WINDOW] == longer.layout.pages[CacheGroup.WINDOW]


def test_a_small_pool_of_tokens_does_not_leave_more_to_recurrent_state():
    specs = [(StateSpec("", 8, 2, 128), 0), (StateSpec("", 100, 1, 250_000, recurrent=True), 1)]
    usual, small = sized(specs, 32 << 30), sized(specs, 32 << 30, max_total_tokens=1024)
    assert usual.layout.pages[CacheGroup.RECURRENT] == small.layout.pages[CacheGroup.RECURRENT] == small.max_running
    with pytest.raises(StartupError, match="Lower --max-mamba-cache-size"):
        sized(specs, 32 << 30, max_mamba_cache_size=1000)


@pytest.mark.parametrize(("change", "cause"), [({"kernels": "avx512"}, "kernels"), ({"digests": {"w": 2}}, "weight w")])
def test_ranks_of_a_layer_must_be_alike(change, cause):
    first = ShardInfo(
        [(StateSpec("", 2, 2, 8), 0)], 0, {"w": 1}, {}, "bfloat16", "float16", 100, 512, "avx2", 1, False, 1 << 32
    )
    with pytest.raises(StartupError, match=cause):
        size_engine(WorkerConfig("colocated", "", tp_size=2), [first, msgspec.structs.replace(first, **change)])


@pytest.mark.parametrize(
    ("family", "flags", "drafts"),
    [
        ("llama", {}, True),
        ("llama", {"attention_backend": "reference"}, False),
        ("llama", {"model_impl": "transformers"}, False),
        ("qwen3_moe", {}, False),
        ("falcon_h1", {}, False),
    ],
)
def test_auto_drafts_only_where_that_was_measured_to_cost_nothing(tmp_path, family, flags, drafts):
    family, changes = CASES[family]
    engine = load(save_tiny(tmp_path, family, **changes), speculative_algorithm="auto", max_total_tokens=256, **flags)
    assert (engine.sizing.speculation is not None) == drafts
