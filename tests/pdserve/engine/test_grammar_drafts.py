"""Drafts under real grammars change no bit of an answer, and forced tokens save steps."""

import dataclasses
import importlib.util
import queue
from typing import NamedTuple

import msgspec
import pytest

from pdserve.engine import grammar_manager
from pdserve.engine.mask_job import MaskJob
from pdserve.grammars.frontend.structural_tags import SpecParser
from pdserve.grammars.interface import CompiledGrammar
from pdserve.ipc.request import EngineRequest
from pdserve.sampling.params import SamplingParams
from tests.support.engine import load
from tests.support.grammars import CALL, END, SPELLINGS, VOCABULARY, Library
from tests.support.models import prompt, save_tiny
from tests.support.needs import cases, need
from tests.support.schemas import BOOLEAN, array, record, text, whole
from tests.support.speculation import KnowingProposer, know_answers

A, AB = SPELLINGS.index(b"a"), SPELLINGS.index(b"ab")
NGRAM = {"speculative_algorithm": "NGRAM"}
SMALL_POOL = {"max_total_tokens": 128, "page_size": 4, "num_reserved_decode_tokens": 1}
FIXED_LENGTHS = {"disable_adaptive_speculation": True}


def regex(pattern):
    return {"type": "regex", "pattern": pattern}


def schema(json_schema):
    return {"type": "json_schema", "json_schema": json_schema}


TOOL_CALL = {"type": "tag", "begin": "[TOOL_CALLS]get", "content": schema(record(city=text(6))), "end": "</call>"}
RECURSIVE = {"type": "grammar", "grammar": 'root ::= "(" root ")" root | "ab" | "00"'}
FORMATS = [
    schema(array(record(label=text(6), abacus=whole(), done=BOOLEAN), 2, 1)),
    regex("(ab|ba|c){4,9}-[0-9]{2,5}(é[a-c]{0,3})?"),
    regex("[a-c]*"),
    RECURSIVE,
    TOOL_CALL,
]


class Run(NamedTuple):
    answers: list
    num_steps: int


class Grammars:
    """Serves an `OfflineEngine`'s masks as the engine's loop does."""

    def __init__(self, name):
        self._backend = Library(name).backend
        self._is_regular = name == "outlines"
        self._manager = grammar_manager.GrammarManager(name)
        self._manager.set_vocabulary(VOCABULARY)

    def generate(self, engine, formats, new_tokens=60, **params):
        core = engine.core
        settings = SamplingParams(new_tokens, **{"top_logprobs": 1, "stop_token_ids": (END, CALL)} | params)
        answers = {(index, choice): [] for index in range(len(formats)) for choice in range(settings.num_choices)}
        for index, format in enumerate(formats):
            grammar = format and self._load(format)
            core.handle_command(EngineRequest(index, prompt(5 + index), settings, 1, grammar=grammar), 0.0)

        num_steps = 0
        self._give_masks(core)
        for outputs in iter(engine.step, None):
            self._give_masks(core)
            num_steps += 1
            for output in outputs:
                answers[output.request_id, output.choice].append(output.token)
        assert not any(allocator.num_held for allocator in core.ledger.all_allocators.values())
        return Run(list(answers.values()), num_steps)

    def _load(self, format):
        if self._is_regular and format is RECURSIVE:
            format = regex(r"(\((ab|00)\))*(ab|00)")
        spec = msgspec.json.encode(format)
        source = self._backend.translate(SpecParser(VOCABULARY).parse(spec), any_whitespace=False)
        grammar = CompiledGrammar(spec, source)
        self._manager.load(grammar).result()
        return grammar

    def _give_masks(self, core):
        requests, late = core.take_mask_requests(), queue.SimpleQueue()
        results = self._manager.compute_masks(requests, 0.0, lambda *result: late.put(result))
        results += [late.get(timeout=20) for _ in range(len(requests) - len(results))]
        for sequence, masks in results:
            core.set_grammar_masks(sequence, masks, 0.0)


@pytest.fixture(autouse=True)
def no_mask_is_late(monkeypatch):
    monkeypatch.setattr(grammar_manager, "MIN_WAIT_SECONDS", 20)
    monkeypatch.setattr(grammar_manager, "MAX_WAIT_SECONDS", 20)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("words"), "llama", vocab_size=len(SPELLINGS), num_hidden_layers=1)


@pytest.fixture(scope="module", params=cases("llguidance", "xgrammar", rest=["outlines"]))
def grammars(request):
    need(importlib.util.find_spec(request.param.replace("outlines", "outlines_core")), request.param)
    return Grammars(request.param)


def counts_of(engine):
    counts = engine.core.scheduler.counts
    return counts["spec_accepted_tokens"], counts["spec_draft_tokens"]


SETTINGS = {
    "choices and preemption": ({"temperature": 1.5, "num_choices": 3, "frequency_penalty": 0.2}, SMALL_POOL),
    "minimum length": ({"temperature": 1.0, "min_new_tokens": 11, "logit_bias": ((END, 30.0),)}, FIXED_LENGTHS),
    "greedy": ({}, {}),
    "past the end of text": ({"temperature": 1.0, "stop_token_ids": ()}, {}),
}


@pytest.mark.parametrize("case", cases(*list(SETTINGS)[:2], rest=list(SETTINGS)[2:]))
def test_right_wrong_and_forbidden_drafts_change_no_bit(model, grammars, case):
    params, flags = SETTINGS[case]
    expected = grammars.generate(load(model, **flags), FORMATS, **params)
    engine = load(model, **NGRAM, **flags)
    know_answers(engine, expected.answers, params.get("num_choices", 1))
    assert grammars.generate(engine, FORMATS, **params).answers == expected.answers
    num_accepted, num_drafts = counts_of(engine)
    assert sum(map(len, expected.answers)) / 3 < num_accepted < num_drafts
    assert engine.core.scheduler.counts["preemptions"] or flags is not SMALL_POOL


@pytest.mark.parametrize("flags", cases({}, rest=[FIXED_LENGTHS]), ids=["adaptive", "fixed"])
def test_a_drafter_changes_no_bit_and_no_mask_is_computed_again_for_its_drafts(model, grammars, flags, monkeypatch):
    params = {"temperature": 1.0, "num_choices": 2, "min_new_tokens": 5, "new_tokens": 30}
    expected = grammars.generate(load(model), FORMATS, **params)

    positions, next_token_mask = [], MaskJob._next_token_mask

    def note_position(job):
        positions.append((job.sequence, job.sequence.num_output_tokens))
        return next_token_mask(job)

    monkeypatch.setattr(MaskJob, "_next_token_mask", note_position)
    engine = load(model, speculative_algorithm="STANDALONE", speculative_draft_model_path=str(model), **flags)
    on_verified, accepted = engine.core.scheduler.proposer.on_verified, []
    engine.core.scheduler.proposer.on_verified = lambda *args: accepted.append(args[-1]) or on_verified(*args)
    assert grammars.generate(engine, FORMATS, **params).answers == expected.answers
    assert len(set(positions)) == len(positions)
    assert 10 < sum(accepted) < counts_of(engine)[0]  # the others were forced


@pytest.mark.parametrize("algorithm", cases("NGRAM", rest=["STANDALONE"]))
def test_overlapped_steps_change_no_bit_beside_a_request_without_a_grammar(model, grammars, algorithm):
    formats, params = [FORMATS[1], None, TOOL_CALL], {"temperature": 1.0, "frequency_penalty": 0.1}
    drafter = {"speculative_draft_model_path": str(model)} if algorithm == "STANDALONE" else {}
    engine = load(model, speculative_algorithm=algorithm, **drafter)
    engine.core = dataclasses.replace(engine.sizing, overlap=True).make_core()
    expected = grammars.generate(load(model), formats, **params)
    assert grammars.generate(engine, formats, **params).answers == expected.answers
    assert counts_of(engine)[0] > 10


@pytest.mark.parametrize("min_new_tokens", [3, 4, 5])
def test_a_minimum_length_ends_at_the_same_token_among_drafts(model, grammars, min_new_tokens):
    engine = load(model, **NGRAM)
    engine.core.scheduler.proposer.on_new_tokens = lambda sequence, _: sequence.draft_token_ids.extend([A] * 9)
    run = grammars.generate(engine, [regex("a*")], min_new_tokens=min_new_tokens, logit_bias=((END, 99.0),))
    assert ([token.id for token in run.answers[0]], run.num_steps) == ([A] * min_new_tokens + [END], 2)


def test_forced_tokens_save_steps(model, grammars):
    formats, params = [regex("[0-9]: which (x|y) was it, cab\\?"), TOOL_CALL], {"logit_bias": ((AB, 50.0),)}
    for format in formats:
        expected = grammars.generate(load(model), [format], **params)
        run = grammars.generate(load(model, **NGRAM), [format], **params)
        assert run.answers == expected.answers
        assert run.num_steps < expected.num_steps * 0.6


def test_forced_tokens_follow_where_a_proposers_drafts_are_cut_and_do_not_count_as_its_own(model, grammars):
    class Scripted(KnowingProposer):
        def on_new_tokens(self, sequence, batch_size):
            sequence.draft_token_ids = list(b"23x45") if sequence.num_output_tokens == 1 else []

        def on_verified(self, sequence, num_drafts, num_accepted):
            verified.append((num_drafts, num_accepted))

    engine, verified = load(model, **NGRAM, speculative_num_steps=5), []
    engine.core.scheduler.proposer = Scripted(engine.core.scheduler.proposer.settings, {}, [])
    run = grammars.generate(engine, [regex("123456789")])
    assert [token.id for token in run.answers[0][:-1]] == list(b"123456789")
    assert (run.num_steps, counts_of(engine), verified) == (3, (7, 7), [(3, 2)])
