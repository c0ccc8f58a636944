"""The size of a pool on a GPU, and callbacks that follow its work, with a stand-in for torch's view of one."""

import dataclasses
import queue
import threading
from types import SimpleNamespace

import pytest
import torch

from pdserve.errors import StartupError
from pdserve.runner.device_events import DeviceCallbacks
from pdserve.runner.memory_profile import SPARE_BYTES, pool_budget, warmup_batches
from pdserve.sampling.params import MAX_PROMPT_LOGPROB_ROWS
from tests.support.drafting import drafted_by
from tests.support.engine import load
from tests.support.families import CASES
from tests.support.heads import save_with_mtp
from tests.support.models import VOCAB, save_tiny
from tests.support.needs import cases

GB = 10**9
TOTAL, WEIGHTS, STEP = 80 * GB, 16 * GB, GB
PROMPT_LOGITS = 2 * MAX_PROMPT_LOGPROB_ROWS * VOCAB * 4


def load_case(folder, case):
    family, changes = CASES[case]
    return load(save_tiny(folder, family, **changes), attention_backend="reference", max_running_requests=3)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return load_case(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def budget(llama, monkeypatch):
    def measure(free, engine=llama, context_length=4, peaks=(), **flags):
        peaks = iter(peaks)
        gpu = SimpleNamespace(
            memory_allocated=lambda _: WEIGHTS,
            max_memory_allocated=lambda _: WEIGHTS + next(peaks, STEP),
            mem_get_info=lambda _: (free, TOTAL),
            **dict.fromkeys(("empty_cache", "reset_peak_memory_stats", "synchronize"), lambda *_: None),
        )
        monkeypatch.setattr(torch, "get_device_module", lambda _: gpu)
        config = dataclasses.replace(engine.sizing.config, context_length=context_length, **flags)
        return pool_budget(config, engine.model.decoder, "float16", engine.drafter)

    return measure


@pytest.mark.parametrize("case", cases("gpt_oss", "qwen3_next", rest=["gpt2", "deepseek_v32"]))
def test_the_pool_gets_what_the_largest_steps_leave(budget, tmp_path, case):
    engine = load_case(tmp_path, case)
    assert budget(63 * GB, engine, context_length=70) == 63 * GB - 2 * STEP - SPARE_BYTES - PROMPT_LOGITS - TOTAL // 50


@pytest.mark.parametrize(
    ("algorithm", "num_steps"),
    [
        pytest.param("NGRAM", 2, marks=pytest.mark.matrix),
        pytest.param("STANDALONE", 4, marks=pytest.mark.matrix),
        ("NEXTN", 4),
    ],
)
def test_drafts_and_a_drafter_are_profiled_too(budget, tmp_path, tiny, algorithm, num_steps):
    settings = drafted_by(tiny if algorithm == "STANDALONE" else None, algorithm)
    engine = load(save_with_mtp(tmp_path, "qwen3_next"), max_running_requests=3, **settings)
    graph_logits = (3 * 4 + 3 * (engine.drafter is not None)) * VOCAB * 4  # of three sequences with three drafts
    set_aside = SPARE_BYTES + PROMPT_LOGITS + graph_logits + TOTAL // 50
    assert budget(63 * GB, engine) == 63 * GB - num_steps * STEP - set_aside
    num_plain_steps = len(warmup_batches(4, 3))  # the largest verification comes next, and is also kept as a graph
    assert budget(63 * GB, engine) - budget(63 * GB, engine, peaks=[STEP] * num_plain_steps + [2 * STEP]) == 2 * STEP


def test_a_small_step_that_takes_more_than_the_largest_counts(budget):
    """The first two steps are prefills of one token, which is like a decode, and of two."""
    assert budget(63 * GB) - budget(63 * GB, peaks=[2 * STEP, STEP]) == 2 * STEP
    assert budget(63 * GB) - budget(63 * GB, peaks=[STEP, 2 * STEP]) == STEP


def test_a_fraction_covers_the_weights_and_gives_way_to_what_is_free(budget, caplog):
    assert budget(63 * GB, mem_fraction_static=0.5) == 24 * GB
    assert "asks for" not in caplog.text
    assert budget(20 * GB, mem_fraction_static=0.5) == 18 * GB - SPARE_BYTES - PROMPT_LOGITS
    assert "asks for a pool of 24.0 GB, but 16.9 GB fit" in caplog.text


@pytest.mark.parametrize(
    ("free", "fraction", "cause"),
    [(63 * GB, 0.1, "the weights take 16.0 GB, 0.20 of"), (3 * GB, None, "steps need 3.1 GB"), (GB, 0.9, "steps need")],
)
def test_no_room_for_a_pool_is_an_error_that_says_why(budget, free, fraction, cause):
    with pytest.raises(StartupError, match=cause):
        budget(free, mem_fraction_static=fraction)


def test_callbacks_wait_for_the_device_and_their_caller_does_not(monkeypatch):
    done, called = threading.Semaphore(0), queue.SimpleQueue()
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=done.acquire))
    gpu = SimpleNamespace(set_device=lambda _: None, current_stream=lambda _: stream)
    monkeypatch.setattr(torch, "get_device_module", lambda _: gpu)
    callbacks = DeviceCallbacks(torch.device("cuda", 0))
    for layer in range(3):
        callbacks.when_done(lambda layer=layer: called.put(layer))
    for layer in range(3):
        with pytest.raises(queue.Empty):
            called.get(timeout=0.05)
        done.release()
        assert called.get(timeout=10) == layer
