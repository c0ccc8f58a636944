"""With overlap, the step that verifies a model's drafts is launched before any host has seen them."""

from dataclasses import replace
from itertools import pairwise

import pytest

from pdserve.ipc.request import EngineRequest
from pdserve.sampling.params import SampledToken, SamplingParams
from tests.pdserve.runner.test_draft_heads import save_drafted
from tests.support.drafting import acceptance, drafted_by, record_proposals, save_similar
from tests.support.engine import generate, load
from tests.support.models import prompt
from tests.support.needs import cases
from tests.support.speculation import assert_same_drafts, record_steps

PROMPTS = [prompt(length) for length in (1, 7, 17, 60)]
SMALL = {"max_total_tokens": 160, "page_size": 4, "chunked_prefill_size": 24}


@pytest.fixture(scope="module")
def drafter(tiny, tmp_path_factory):
    return save_similar(tmp_path_factory.mktemp("drafter"), tiny)


def load_overlapping(folder, **settings):
    """On the CPU's kernels, whose results do not depend on the batch."""
    engine = load(folder, **settings)
    engine.core = replace(engine.sizing, overlap=True).make_core()
    return engine


@pytest.mark.parametrize(
    "params",
    cases(
        {"temperature": 0.8, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "num_choices": 2},
        rest=[{}, {"temperature": 1.0, "stop_token_ids": tuple(range(20)), "min_new_tokens": 9}],
    ),
    ids=["penalties", "greedy", "stop tokens"],
)
def test_overlap_changes_no_token_and_no_draft(tiny, drafter, params):
    plain, overlapping = (make(tiny, **SMALL, **drafted_by(drafter)) for make in (load, load_overlapping))
    proposals, steps = [record_proposals(engine) for engine in (overlapping, plain)], record_steps(overlapping)
    assert generate(overlapping, PROMPTS, 50, **params) == generate(plain, PROMPTS, 50, **params)
    assert_same_drafts(*proposals)
    assert acceptance(overlapping) == pytest.approx(acceptance(plain), abs=0.1)
    assert sum(len(step.future_drafts) for step in steps) > overlapping.core.scheduler.counts["spec_draft_tokens"] / 2
    assert all(before.drafter_only for before, step in pairwise(steps) if step.future_drafts)


@pytest.mark.matrix
@pytest.mark.parametrize("kind", ["EAGLE3 llama", "NEXTN qwen3_next"])
def test_overlap_changes_no_token_and_no_draft_of_a_head(tmp_path, kind):
    target, settings, _ = save_drafted(tmp_path, kind, agreeing=True)
    plain, overlapping = (make(target, page_size=4, **settings) for make in (load, load_overlapping))
    proposals, steps = [record_proposals(engine) for engine in (overlapping, plain)], record_steps(overlapping)
    assert generate(overlapping, PROMPTS, 40, temperature=0.3) == generate(plain, PROMPTS, 40, temperature=0.3)
    assert_same_drafts(*proposals)
    assert acceptance(overlapping) and any(step.future_drafts for step in steps)


def test_drafts_that_the_drafter_gave_up_on_are_rejected(tiny, drafter):
    engine = load_overlapping(tiny, **drafted_by(drafter, num_drafts=5))
    engine.core.scheduler.proposer._min_confidence = lambda *_: 0.5
    proposals = record_proposals(engine)
    assert generate(engine, PROMPTS, 20, temperature=1.0) == generate(load(tiny), PROMPTS, 20, temperature=1.0)
    assert sum(len(each.drafts) for each in proposals) < engine.core.scheduler.counts["spec_draft_tokens"]


@pytest.mark.parametrize("has_grammar", [False, True])
def test_a_cycle_waits_for_the_host_once_and_under_a_grammar_twice(tiny, drafter, has_grammar):
    core = load_overlapping(tiny, **drafted_by(drafter)).core
    grammar = object() if has_grammar else None  # the core does not look into it
    core.handle_command(EngineRequest(0, prompt(5), SamplingParams(20), 0, grammar=grammar), 0)
    [sequence] = core.scheduler.sequences_of(0)
    sequence.awaits_grammar_mask = False
    prefill = core.schedule(0)
    assert core.schedule(0) is None
    core.update_from_output(prefill, [SampledToken(7)], 0)
    sequence.awaits_grammar_mask = False

    drafting, verifying = core.schedule(0), core.schedule(0)
    assert drafting.drafting and (verifying is None) == has_grammar
    core.update_from_output(drafting, [], 0, drafts=[[8, 9, 10]])
    if not has_grammar:
        assert core.schedule(0) is None
        core.update_from_output(verifying, [SampledToken(token_id) for token_id in (8, 9, 11, 12)], 0)
        assert sequence.token_ids[5:] == [7, 8, 9, 11]
