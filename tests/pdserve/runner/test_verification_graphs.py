"""Steps with drafts replay CUDA graphs on the Triton kernels, and give the tokens of plain decoding."""

import pytest

from pdserve.runner.cuda_graphs import VERIFICATION_ROWS, CudaGraphRunner, verification_sizes
from tests.pdserve.runner.test_cuda_graphs import SMALL, captures, saved  # noqa: F401 (a fixture)
from tests.pdserve.runner.test_draft_heads import save_drafted
from tests.support.drafting import drafted_by, record_proposals, save_similar
from tests.support.engine import generate, load, skip_interpreted_kernel_check
from tests.support.gpu import ON_GPU, TRITON
from tests.support.models import prompt
from tests.support.needs import cases
from tests.support.speculation import assert_same_drafts, know_answers, record_steps

KINDS = ["qwen3_next", "granitemoehybrid", "deepseek_v3", "deepseek_v32", "gpt_oss", "deepseek_v4"]
DRAFTERS = [
    *(f"STANDALONE {case}" for case in ("a small llama", "qwen3_next", "deepseek_v3")),
    *("EAGLE3 llama", "NEXTN deepseek_v3"),
]
PROMPTS = [prompt(length) for length in (1, 2, 5)]
NEW_TOKENS = 60 if ON_GPU else 7
SAMPLING = {"temperature": 0.8, "seed": 3, "frequency_penalty": 0.5}
FLAGS = {"dtype": "float32", **SMALL, "max_running_requests": 3, "max_mamba_cache_size": 60}
DRAFTING = {"speculative_num_steps": 15 if ON_GPU else 3, "disable_adaptive_speculation": True}


@pytest.fixture(autouse=True)
def no_kernel_check(monkeypatch):
    skip_interpreted_kernel_check(monkeypatch)


@pytest.fixture
def replays(monkeypatch):
    """The graph runner, the rows and the sequences of each replay."""
    replayed, replay = [], CudaGraphRunner.replay

    def noting(self, batch):
        replayed.append((self, len(batch.input_ids), len(batch.seq_lens)))
        return replay(self, batch)

    monkeypatch.setattr(CudaGraphRunner, "replay", noting)
    return replayed


def plain_answers(folder):
    return generate(load(folder, **FLAGS, **TRITON if ON_GPU else {}), PROMPTS, NEW_TOKENS, **SAMPLING)


def assert_same_answers(engine, expected):
    """A GPU's sums depend on the batch, so logprobs may differ in their last bits."""
    for tokens, plain in zip(generate(engine, PROMPTS, NEW_TOKENS, **SAMPLING), expected, strict=True):
        assert [token.id for token in tokens] == [token.id for token in plain]
        assert [token.logprob for token in tokens] == pytest.approx([token.logprob for token in plain], abs=2e-3)


@pytest.mark.parametrize("case", cases("a small llama", rest=KINDS))
def test_drafts_of_any_lengths_replay_graphs_and_change_no_token(tmp_path, case, replays):
    expected = plain_answers(saved(tmp_path, case))
    engine = load(tmp_path, speculative_algorithm="NGRAM", **FLAGS, **TRITON, **DRAFTING)
    know_answers(engine, expected)
    assert_same_answers(engine, expected)
    counts = engine.core.scheduler.counts
    assert 0 < counts["spec_accepted_tokens"] < counts["spec_draft_tokens"]
    assert sum(rows for _, rows, seqs in replays if rows > seqs) > counts["spec_draft_tokens"]


def save_with_drafter(folder, kind):
    """A target's folder, and the flags that give it a drafter. No hybrid can be a drafter, so it gets a Llama."""
    algorithm, case = kind.split(" ", 1)
    if algorithm != "STANDALONE":
        return save_drafted(folder, kind, agreeing=True)[:2]
    target = saved(folder / "target", case)
    if case == "qwen3_next":
        return target, drafted_by(saved(folder / "drafter", "a small llama"))
    return target, drafted_by(save_similar(folder / "drafter", target))


@pytest.mark.matrix
@pytest.mark.parametrize("kind", DRAFTERS)
def test_a_drafter_replays_graphs_and_its_drafts_are_verified_unseen(tmp_path, kind, replays):
    target, flags = save_with_drafter(tmp_path, kind)
    flags |= FLAGS
    engine = load(target, **flags, **TRITON)
    proposals, steps = record_proposals(engine), record_steps(engine)
    expected = plain_answers(target)
    replays.clear()
    assert_same_answers(engine, expected)

    num_passes = sum(step.drafter.num_passes for step in steps if step.drafter_only)
    assert sum(graphs is engine.runner.drafter.cuda_graphs for graphs, _, _ in replays) == num_passes > 0
    assert any(rows > seqs and graphs is engine.runner.cuda_graphs for graphs, rows, seqs in replays)
    assert any(step.future_drafts for step in steps)

    # Wrong drafts would change no answer, so they are compared with those of an engine with no graphs or overlap.
    plain = load(target, **flags, **TRITON if ON_GPU else {}, disable_cuda_graph=True, disable_overlap_schedule=True)
    plain_proposals = record_proposals(plain)
    generate(plain, PROMPTS, NEW_TOKENS, **SAMPLING)
    assert_same_drafts(proposals, plain_proposals)


@pytest.mark.parametrize("max_seqs", [1, 3, 48, 256, 2000])
def test_each_step_with_drafts_has_one_of_few_graphs_with_room_for_its_padding(max_seqs):
    sizes = verification_sizes(max_seqs, 3 * max_seqs)
    assert len(sizes) <= 24 and sizes[-1].rows == min(4 * max_seqs, VERIFICATION_ROWS[-1])
    for rows in range(2, sizes[-1].rows + 1):
        size = next(size for size in sizes if size.rows >= rows)
        most_seqs = min(max_seqs, rows - 1)
        assert most_seqs + (size.rows > rows) <= size.seqs < size.rows < 2 * rows
    assert not verification_sizes(max_seqs, 0)
