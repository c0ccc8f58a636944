"""Estimates for models whose layers differ in their heads, share KV caches, or hold embedding tables."""

import pytest
import transformers

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError
from pdserve.planner.costs import AttentionSpan
from pdserve.planner.estimate import ATTENTION_EFFICIENCY, BANDWIDTH_EFFICIENCY, GpuEstimator
from pdserve.planner.gpus import GPUS
from tests.support.families.gemma import FULL, WINDOW, layers

GPU = GPUS["h100"]
SHAPE = layers(WINDOW, FULL, WINDOW, FULL) | {"num_attention_heads": 16, "num_key_value_heads": 8}
SHAPE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "sliding_window": 1000}


def estimate(folder, num_gpus, **changes):
    transformers.AutoConfig.for_model("gemma4_text", **SHAPE | changes).save_pretrained(folder)
    (worker,) = GpuEstimator(WorkerConfig("decode", str(folder)), folder, GPU).profile("h100", [num_gpus]).sizes
    return worker


@pytest.mark.parametrize(("tp_size", "num_shared"), [(1, 0), (4, 2)])
def test_each_layer_reads_and_scores_by_its_own_heads_and_window(tmp_path, tp_size, num_shared):
    worker = estimate(tmp_path, tp_size, num_kv_shared_layers=num_shared)
    work = AttentionSpan(worker.layout.components, tp_size).decoding([50_000])

    numbers = 2 * (1000 * 8 // tp_size * 256 + 50_000 * max(1, 2 // tp_size) * 512) * 2  # two of each layer, K and V
    assert worker.costs.per_key * work.keys == pytest.approx(
        2 * numbers / (GPU.memory_gbs * 1e9 * BANDWIDTH_EFFICIENCY)
    )
    flops = 2 * 16 * 4 * (1000 * 256 + 50_000 * 512) / tp_size
    assert worker.costs.per_pair * work.pairs == pytest.approx(flops / (GPU.tflops * 1e12 * ATTENTION_EFFICIENCY))


def test_per_layer_tables_take_memory_but_no_time(tmp_path):
    small, large = (estimate(tmp_path, 1, vocab_size_per_layer_input=size) for size in (1 << 18, 1 << 20))
    assert large.weight_bytes - small.weight_bytes == ((1 << 20) - (1 << 18)) * 4 * 256 * 2
    assert large.costs.weights == small.costs.weights


def test_a_model_in_transformers_layers_gets_no_estimate(tmp_path):
    transformers.AutoConfig.for_model("olmo2").save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="olmo2 would run through transformers' layers"):
        GpuEstimator(WorkerConfig("decode", str(tmp_path)), tmp_path, GPU)
