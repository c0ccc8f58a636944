"""STANDALONE: a smaller model's drafts are those of transformers, and change no bit of an answer."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from pdserve.api.input.draft_vocabulary import check_draft_vocabulary
from pdserve.errors import StartupError
from pdserve.ipc.request import EngineRequest
from pdserve.sampling.params import SamplingParams
from pdserve.scheduler import Sequence
from tests.support.drafting import (
    acceptance,
    assert_drawn_from,
    draft_only_when,
    drafted_by,
    record_proposals,
    save_similar,
)
from tests.support.engine import generate, load
from tests.support.families import CASES
from tests.support.models import VOCAB, Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.transformers_models import save_shrunk

PROMPTS = [prompt(length) for length in (1, 7, 8, 17, 48, 100)]
SMALL = {"max_total_tokens": 200, "num_reserved_decode_tokens": 4, "page_size": 4, "chunked_prefill_size": 24}
PARAMS = {
    "greedy": {},
    "filters": {"temperature": 1.0, "top_p": 0.9, "top_k": 40, "min_p": 0.01, "num_choices": 3},
    "additive penalties": {"frequency_penalty": 0.7, "presence_penalty": 0.3},
    "repetition penalty": {"repetition_penalty": 1.3, "temperature": 0.7, "logit_bias": ((5, 4.0),)},
    "stop tokens": {"temperature": 1.5, "stop_token_ids": tuple(range(40)), "min_new_tokens": 9},
}


@pytest.fixture(scope="module")
def similar(tiny, tmp_path_factory):
    return save_similar(tmp_path_factory.mktemp("similar"), tiny)


def assert_drafts_of(folder, proposals):
    oracle = Oracle(folder)
    assert proposals
    for proposal in proposals:
        assert_drawn_from(oracle.logprobs(proposal.token_ids, proposal.drafts), proposal)


@pytest.mark.parametrize("name", cases("filters", rest=["greedy", "repetition penalty"]))
def test_a_draft_model_changes_no_bit_through_chunks_forks_and_preemption(tiny, similar, name):
    engine = load(tiny, **SMALL, **drafted_by(similar))
    assert generate(engine, PROMPTS, 50, **PARAMS[name]) == generate(load(tiny), PROMPTS, 50, **PARAMS[name])
    assert engine.core.scheduler.counts["preemptions"]
    assert 0.1 < acceptance(engine) < 0.9


@pytest.mark.parametrize(
    "name", cases("filters", "additive penalties", "repetition penalty", rest=["greedy", "stop tokens"])
)
def test_a_drafter_that_equals_the_target_is_always_right(tiny, name):
    engine = load(tiny, **SMALL, **drafted_by(tiny, num_drafts=5))
    proposals = record_proposals(engine)
    answers = generate(engine, PROMPTS[1:4], 40, **PARAMS[name])
    num_choices = len(answers) // 3
    texts = [PROMPTS[1 + index // num_choices] + [token.id for token in each] for index, each in enumerate(answers)]
    assert max(len(proposal.drafts) for proposal in proposals) == 5
    for proposal in proposals:
        drafted = proposal.token_ids + proposal.drafts
        assert any(text[: len(drafted)] == drafted[: len(text)] for text in texts[proposal.choice :: num_choices])


def test_drafts_equal_those_of_transformers_after_a_fork_a_pause_and_a_prefix_hit(tiny, similar):
    engine = load(tiny, dtype="float32", page_size=4, **drafted_by(similar))
    proposals = record_proposals(engine)
    draft_only_when(engine, lambda sequence: not 6 < sequence.num_output_tokens < 30)
    generate(engine, [prompt(21)], 36, temperature=0.8, num_choices=2)
    assert any(proposal.num_caught_up > 16 and len(proposal.token_ids) > 50 for proposal in proposals)
    num_before = len(proposals)
    generate(engine, [prompt(21) + prompt(3)], 6)
    assert proposals[num_before].num_caught_up == 5
    assert_drafts_of(similar, proposals)


@pytest.mark.parametrize(
    "case", cases("gemma3_text", rest=["gpt2", "gpt_oss", "deepseek_v3", "deepseek_v32", "llama4_text", "deepseek_v4"])
)
def test_a_draft_model_of_another_family_drafts_as_transformers_does(tiny, tmp_path, case):
    family, changes = CASES[case]
    folder = save_tiny(tmp_path, family, **changes)
    engine = load(tiny, dtype="float32", page_size=4, **drafted_by(folder))
    proposals = record_proposals(engine)
    generate(engine, [prompt(70)], 5)
    assert_drafts_of(folder, proposals)


@pytest.mark.matrix
def test_a_draft_model_may_run_on_transformers_layers(tiny, tmp_path):
    save_shrunk(tmp_path, "olmo2")
    engine = load(tiny, dtype="float32", **drafted_by(tmp_path))
    proposals = record_proposals(engine)
    generate(engine, PROMPTS[2:4], 5)
    assert not engine.drafter.model.decoder.uses_only_kernels
    assert_drafts_of(tmp_path, proposals)


def test_a_chain_ends_with_the_draft_that_makes_it_too_unlikely(tiny, similar):
    engine = load(tiny, dtype="float32", **drafted_by(similar, num_drafts=6))
    engine.core.scheduler.proposer._min_confidence = lambda *_: 0.01
    proposals = record_proposals(engine)
    generate(engine, PROMPTS[:3], 16, temperature=0.7)
    oracle = Oracle(similar)
    early = [each for each in proposals if each.token_ids[:1] == PROMPTS[0] and len(each.token_ids) < 10]
    for proposal in early:
        logprobs = (oracle.logprobs(proposal.token_ids, proposal.drafts) / 0.7).log_softmax(-1)
        totals = logprobs[range(len(logprobs)), proposal.drafts].cumsum(0)
        assert (totals[:-1] >= math.log(0.01)).all()
        assert len(totals) == 6 or totals[-1] < math.log(0.01)
    assert len({len(proposal.drafts) for proposal in early}) > 1


@pytest.mark.parametrize("padding", cases(29, rest=[-3]))
def test_vocabularies_may_differ_by_their_padding(tiny, tmp_path, padding):
    folder = save_tiny(tmp_path, "llama", vocab_size=VOCAB + padding, bos_token_id=0, eos_token_id=0)
    params = {"temperature": 3.0, "logit_bias": ((VOCAB - 1, 6.0),), "repetition_penalty": 1.1}
    engine = load(tiny, **drafted_by(folder))
    proposals = record_proposals(engine)
    assert generate(engine, PROMPTS[:3], 30, **params) == generate(load(tiny), PROMPTS[:3], 30, **params)
    assert max(draft for proposal in proposals for draft in proposal.drafts) < min(VOCAB, VOCAB + padding)


def test_a_draft_model_stops_drafting_at_the_end_of_its_context(tiny, tmp_path):
    engine = load(tiny, **drafted_by(save_tiny(tmp_path, "gpt2", max_position_embeddings=24)))
    proposals = record_proposals(engine)
    assert generate(engine, PROMPTS[3:5], 20) == generate(load(tiny), PROMPTS[3:5], 20)
    assert max(len(proposal.token_ids) + len(proposal.drafts) - 1 for proposal in proposals) == 24


def test_a_sender_does_not_run_its_drafter_on_a_prompt_beyond_that_context(tiny, tmp_path):
    scheduler = load(tiny, **drafted_by(save_tiny(tmp_path, "gpt2", max_position_embeddings=24))).core.scheduler
    for length in (24, 25):
        request = EngineRequest(length, prompt(length), SamplingParams(1), 0)
        scheduler.add(Sequence(request, 0, 0.0, list(request.prompt), hands_over=True))
    output = scheduler.schedule(0.0)
    assert [entry.stop for entry in output.scheduled] == [24, 25]
    assert [entry.stop for entry in output.drafting] == [24]


def test_a_drafter_that_gives_nan_proposes_nothing(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.norm.weight"][0] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    engine = load(tiny, **drafted_by(tmp_path))
    proposals = record_proposals(engine)
    assert generate(engine, PROMPTS[:2], 8) == generate(load(tiny), PROMPTS[:2], 8)
    assert {len(proposal.drafts) for proposal in proposals} == {0}


def test_a_quantized_drafter_works_beside_an_fp8_cache_on_the_targets_threads(tiny):
    plain = load(tiny, kv_cache_dtype="fp8")
    engine = load(tiny, kv_cache_dtype="fp8", speculative_draft_model_quantization="int8", **drafted_by(tiny))
    assert generate(engine, PROMPTS[:3], 20) == generate(plain, PROMPTS[:3], 20)
    assert acceptance(engine) > 0.3
    assert engine.drafter.model.decoder.kernels is engine.model.decoder.kernels
    assert 1 < engine.sizing.hardware_info.weight_bytes / plain.sizing.hardware_info.weight_bytes < 1.9


@pytest.mark.matrix
def test_the_drafters_digest_covers_its_weights_and_their_quantization(tiny, similar):
    settings = [
        drafted_by(tiny),
        drafted_by(similar),
        drafted_by(tiny) | {"speculative_draft_model_quantization": "fp8"},
    ]
    sizings = [load(tiny, **each).sizing for each in settings]
    assert len({sizing.layout.drafter.digest for sizing in sizings}) == 3
    assert sizings[0].fingerprint == sizings[1].fingerprint == sizings[2].fingerprint


@pytest.mark.matrix
def test_dummy_weights_need_only_the_drafters_config(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    engine = load(tiny, load_format="dummy", **drafted_by(tmp_path))
    generate(engine, PROMPTS[:2], 10)
    assert acceptance(engine) == 1


def test_a_recurrent_or_missing_draft_model_is_refused(tiny, tmp_path):
    family, changes = CASES["falcon_h1"]
    with pytest.raises(StartupError, match="falcon_h1 keeps recurrent state"):
        load(tiny, **drafted_by(save_tiny(tmp_path, family, **changes)))
    with pytest.raises(StartupError, match="--speculative-draft-model-path"):
        load(tiny, **drafted_by(None))
    with pytest.raises(StartupError, match=r"--speculative-draft-model-path .* is not a folder"):
        load(tiny, **drafted_by(tmp_path / "absent"))


def test_a_draft_model_may_rename_special_tokens_but_not_give_others_new_ids(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "tokenizer.json"
    path.write_text(path.read_text().replace("<role>", "<spare>"))
    check_draft_vocabulary(tiny, tmp_path)

    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(StartupError, match="tokenizer gives other ids: 64 is 'b' in it, and 'a' in the target's"):
        check_draft_vocabulary(tiny, tmp_path)
