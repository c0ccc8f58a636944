"""EAGLE3 and NEXTN in an engine: a head's drafts are those of a reference, and change no bit of an answer."""

import pytest
import torch

from pdserve.errors import StartupError
from pdserve.ipc.request import EngineRequest
from pdserve.runner.drafting.draft_sampler import DraftSampler
from pdserve.sampling.params import SamplingParams
from pdserve.state.layout import NUM_HIDDEN_STATES
from tests.support.drafting import acceptance, assert_drawn_from, draft_only_when, drafted_by, record_proposals
from tests.support.engine import generate, load
from tests.support.heads import MTP_CASES, Eagle3Reference, MTPReference, save_eagle3, save_target, save_with_mtp
from tests.support.models import prompt
from tests.support.needs import cases

PROMPTS = [prompt(length) for length in (1, 8, 17, 48, 100)]
CHUNKS = {"page_size": 4, "chunked_prefill_size": 20}
SMALL = CHUNKS | {"max_total_tokens": 160, "num_reserved_decode_tokens": 4}
QUICK = ("EAGLE3 llama", "NEXTN qwen3_next")
REST = [
    *(f"EAGLE3 {case}" for case in ("gpt_oss", "nemotron_h")),
    *(f"NEXTN {case}" for case in MTP_CASES if case != "qwen3_next"),
]


def save_drafted(folder, kind, agreeing):
    """A target's folder, the settings that give it a head, and a reference of that head."""
    algorithm, case = kind.split(" ", 1)
    if algorithm == "NEXTN":
        target = save_with_mtp(folder, case, agreeing=agreeing)
        return target, drafted_by(None, algorithm), MTPReference(target)
    target = save_target(folder / "target", case, predictable=agreeing)
    head = save_eagle3(folder / "head", target, agreeing=agreeing, feature_layers=[0, 1, 2])
    return target, drafted_by(head, algorithm), Eagle3Reference(target, head)


def record_logits(monkeypatch):
    """The logits that each draft is drawn from, by its request's seed, its choice, its position and its depth."""
    recorded = {}
    draw = DraftSampler.draw

    def record(self, logits, chains, depth, lookahead, may_stop):
        for row, chain in zip(logits, chains, strict=True):
            kept = self._sampler.sequences[chain.seq_id]
            recorded[kept.seed, kept.choice, chain.seq_len + lookahead, depth] = row.clone()
        return draw(self, logits, chains, depth, lookahead, may_stop)

    monkeypatch.setattr(DraftSampler, "draw", record)
    return recorded


@pytest.mark.parametrize("kind", cases(*QUICK, rest=REST))
def test_a_heads_logits_are_the_references_after_chunks_a_fork_a_pause_and_a_prefix_hit(tmp_path, monkeypatch, kind):
    target, settings, reference = save_drafted(tmp_path, kind, agreeing=True)
    engine = load(target, dtype="float32", **CHUNKS, **settings)
    proposals, logits = record_proposals(engine), record_logits(monkeypatch)
    draft_only_when(engine, lambda sequence: not 5 < sequence.num_output_tokens < 8 + NUM_HIDDEN_STATES)
    generate(engine, [prompt(47)], 29, seed=1, temperature=0.2, num_choices=2)
    generate(engine, [prompt(47) + prompt(3)], 5, seed=2)
    assert engine.core.scheduler.counts["cached_tokens"] >= 40
    assert engine.core.scheduler.counts["spec_accepted_tokens"]
    assert {(each.seed, each.choice, len(each.token_ids) > 70) for each in proposals} == {
        *((1, choice, after_pause) for choice in (0, 1) for after_pause in (False, True)),
        (2, 0, False),
    }

    for proposal in proposals:
        expected = reference.logits(proposal.token_ids, proposal.drafts)
        keys = (proposal.seed, proposal.choice, len(proposal.token_ids))
        actual = torch.stack([logits[*keys, depth] for depth in range(len(proposal.drafts))])
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
        assert_drawn_from(actual, proposal)


@pytest.mark.parametrize("kind", cases(QUICK[0], rest=[QUICK[1], *REST]))
def test_a_head_changes_no_bit_through_chunks_forks_and_preemption(tmp_path, kind):
    target, settings, _ = save_drafted(tmp_path, kind, agreeing=True)
    is_recurrent = "qwen3_" in kind or "nemotron_h" in kind  # whose bits change with preemption, drafts or not
    flags = {"page_size": 4} if is_recurrent else SMALL
    plain, engine = load(target, **flags), load(target, **flags, **settings)
    for params in ({"prompt_logprobs_from": 1}, {"temperature": 0.3, "num_choices": 2, "presence_penalty": 0.2}):
        assert generate(engine, PROMPTS, 40, **params) == generate(plain, PROMPTS, 40, **params)
    assert engine.core.scheduler.counts["preemptions"] or is_recurrent
    assert acceptance(engine) > 0.1


@pytest.mark.parametrize("kind", ["NEXTN deepseek_v3", "EAGLE3 llama"])
@pytest.mark.parametrize("flags", [{"kv_cache_dtype": "fp8"}, {"load_format": "dummy"}], ids=["fp8", "dummy"])
@pytest.mark.matrix
def test_a_head_works_beside_an_fp8_cache_and_with_dummy_weights(tmp_path, kind, flags):
    target, settings, _ = save_drafted(tmp_path, kind, agreeing=True)
    plain, engine = load(target, **flags), load(target, **flags, **settings)
    assert generate(engine, PROMPTS[:3], 12) == generate(plain, PROMPTS[:3], 12)
    assert acceptance(engine) > 0.1 or "load_format" in flags
    assert engine.sizing.fingerprint == plain.sizing.fingerprint
    assert engine.sizing.hardware_info.weight_bytes > plain.sizing.hardware_info.weight_bytes


def test_every_layer_of_a_head_is_reported_done_once_it_is_written_even_if_the_head_is_idle(tmp_path, tiny):
    engine = load(tiny, chunked_prefill_size=20, **drafted_by(save_eagle3(tmp_path, tiny), "EAGLE3"))
    draft_pages, hidden_pages = engine.pool.component(1), engine.pool.component(2)
    for request_id, (length, head_runs) in enumerate([(5, False), (40, True)]):
        engine.core.handle_command(EngineRequest(request_id, prompt(length), SamplingParams(1), 0), 0.0)
        step = engine.step_builder.build(engine.core.schedule(0.0))
        written = {}

        def layer_done(layer, written=written):
            written[layer] = [bool(pages.isfinite().any()) for pages in (draft_pages, hidden_pages)]

        engine.runner.execute(step, layer_done)
        assert list(written) == [0, 1, 2, 3, 4]
        assert (written[3][0], written[4][1]) == (head_runs, True)


def test_a_target_that_cannot_give_its_hidden_states_is_refused(tmp_path, tiny):
    settings = drafted_by(save_eagle3(tmp_path / "head", tiny), "EAGLE3")
    with pytest.raises(
        StartupError, match="EAGLE3 cannot read the hidden states of llama, which runs on transformers'"
    ):
        load(tiny, model_impl="transformers", **settings)
    with pytest.raises(StartupError, match="EAGLE3 needs a --speculative-draft-model-path"):
        load(tiny, **drafted_by(None, "EAGLE3"))
