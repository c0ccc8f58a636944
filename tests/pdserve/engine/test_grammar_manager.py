"""Masks that are late, slow or impossible. The grammar here is a stand-in, so that a test decides when it answers."""

import gc
import os
import queue
import threading
import time
import weakref

import pytest

from pdserve.engine import grammar_manager, mask_job
from pdserve.engine.core import EngineCore
from pdserve.engine.mask_job import GrammarState, MaskJob
from pdserve.errors import Failure
from pdserve.grammars.errors import GrammarError
from pdserve.grammars.forced_tokens import ForcedTokenFinder
from pdserve.grammars.interface import CompiledGrammar, GrammarMatcher
from pdserve.grammars.vocabulary import Vocabulary
from pdserve.ipc.request import EngineRequest, RequestFailed
from pdserve.sampling.params import SampledToken, SamplingParams
from pdserve.scheduler.speculation.grammar_drafts import GrammarMasks
from pdserve.scheduler.speculation.settings import SpeculationSettings
from tests.support.layouts import plain

STUCK, BROKEN, COSTLY = 5, 8, 12
VOCABULARY = Vocabulary([bytes([token]) for token in range(32)], {}, [31])


class CountingMatcher(GrammarMatcher):
    """It allows token 0, and the one after the last."""

    def __init__(self, go_on, last=0):
        self.go_on, self.last = go_on, last

    def load(self, source):
        return self

    def copy(self):
        return CountingMatcher(self.go_on, self.last)

    def accept_token(self, token):
        self.last = token

    def next_token_mask(self):
        if self.last == BROKEN:
            raise GrammarError("too complex")
        if self.last == STUCK:
            self.go_on.wait()
        if self.last == COSTLY:
            until = time.thread_time() + 2 * grammar_manager.MAX_WAIT_SECONDS
            while time.thread_time() < until:
                pass
        return (1 | 2 << self.last).to_bytes(4, "little")


@pytest.fixture
def rig(monkeypatch):
    go_on = threading.Event()
    monkeypatch.setattr(grammar_manager, "open_backend", lambda *_: CountingMatcher(go_on))
    (manager := grammar_manager.GrammarManager("counting")).set_vocabulary(VOCABULARY)
    yield manager, go_on, queue.SimpleQueue()
    go_on.set()


def core_with(*grammars, overlap=False, speculation=None, new_tokens=9, **params):
    limits = {"vocab_size": 32, "chunk_size": 32, "max_running": 8, "timeout": 9}
    core = EngineCore(plain(page_size=8, pages=50), overlap=overlap, speculation=speculation, **limits)
    for number, constrained in enumerate(grammars):
        grammar = CompiledGrammar(b"key", b"") if constrained else None
        request = EngineRequest(number, [number], SamplingParams(new_tokens, **params), 0, grammar=grammar)
        core.handle_command(request, 0.0)
    return core


def requests_in(step):
    return [entry.sequence.request.id for entry in step.scheduled]


def give_masks(core, mask=b"any"):
    for request in core.take_mask_requests():
        core.set_grammar_masks(request.sequence, GrammarMasks(mask), 0.0)


def mask_after(token):
    return (1 | 2 << token).to_bytes(4, "little")


def test_a_stuck_mask_holds_up_no_other(rig):
    (manager, go_on, delivered), core = rig, core_with(True, True, True)
    requests = core.take_mask_requests()
    sequences = [request.sequence for request in requests]
    manager.load(sequences[0].request.grammar).result()
    for sequence, token in zip(sequences, (1, STUCK, 2), strict=True):
        sequence.token_ids.append(token)
    ready = dict(manager.compute_masks(requests, 1.0, lambda *pair: delivered.put(pair)))
    ready.update(delivered.get(timeout=20) for _ in range(2 - len(ready)))
    assert ready == {sequences[0]: GrammarMasks(mask_after(1)), sequences[2]: GrammarMasks(mask_after(2))}
    go_on.set()
    assert delivered.get(timeout=20) == (sequences[1], GrammarMasks(mask_after(STUCK)))


def test_quick_masks_keep_their_priority_after_a_grammar_that_is_slow_to_load(rig, monkeypatch):
    (manager, go_on, delivered), together = rig, threading.Barrier(grammar_manager.THREADS)
    monkeypatch.setattr(CountingMatcher, "load", lambda self, source: go_on.wait() and self)
    manager.load(CompiledGrammar(b"key", b"", slow_to_load=True))

    def deliver(*_):
        together.wait(20)
        delivered.put(os.nice(0))

    for request in core_with(*[True] * grammar_manager.THREADS).take_mask_requests():
        manager.compute_mask_async(request, deliver)
    go_on.set()
    assert {delivered.get(timeout=20) for _ in range(grammar_manager.THREADS)} == {os.nice(0)}


def test_a_kept_grammar_does_not_keep_those_who_waited_for_it(rig, monkeypatch):
    (manager, go_on, _), freed = rig, threading.Event()
    monkeypatch.setattr(CountingMatcher, "load", lambda self, source: go_on.wait() and self)
    [request] = core_with(True).take_mask_requests()
    gc.collect()
    weakref.finalize(request.sequence, freed.set)
    manager.compute_mask_async(request, lambda *_: None)
    del request
    go_on.set()
    assert freed.wait(20)


@pytest.mark.parametrize(("stops", "mask"), [((0,), 2), ((0, 1), 3)])
def test_a_minimum_length_bars_stop_tokens_unless_the_grammar_allows_nothing_else(rig, stops, mask):
    (manager, _, delivered), core = rig, core_with(True, min_new_tokens=2, stop_token_ids=stops)
    manager.compute_mask_async(*core.take_mask_requests(), lambda *pair: delivered.put(pair))
    assert delivered.get(timeout=20)[1].mask == bytes([mask, 0, 0, 0])


def test_a_grammar_that_fails_ends_its_own_request_and_frees_its_pages(rig):
    (manager, _, delivered), core = rig, core_with(True)
    give_masks(core)
    core.update_from_output(core.schedule(0.0), [SampledToken(BROKEN)], 0.0)
    manager.compute_mask_async(*core.take_mask_requests(), lambda *pair: delivered.put(pair))
    core.set_grammar_masks(*delivered.get(timeout=20), 0.0)
    assert core.take_actions(0.0)[-1] == RequestFailed(0, Failure(400, "the grammar failed at token 1: too complex"))
    assert not any(allocator.num_held for allocator in core.ledger.values())


def test_steps_go_on_without_a_sequence_that_waits_for_its_mask():
    core, taken = core_with(True, False), []
    for masked in (False, True, False, True):
        give_masks(core) if masked else None
        taken.append(requests_in(step := core.schedule(0.0)))
        core.update_from_output(step, [SampledToken(1)] * len(step.scheduled), 0.0)
    assert taken == [[1], [1, 0], [1], [1, 0]]


def test_no_step_is_scheduled_ahead_of_a_sample_that_a_mask_depends_on():
    core = core_with(True, False, overlap=True)
    give_masks(core)
    first = core.schedule(0.0)
    assert (requests_in(first), core.schedule(0.0)) == ([0, 1], None)
    core.update_from_output(first, [SampledToken(1)] * 2, 0.0)
    assert [requests_in(core.schedule(0.0)) for _ in range(2)] == [[1], [1]]  # the other overlaps while it sits out


# The masks of drafts.


def decoding(manager, *tokens):
    """A speculating core, and its sequences once they have got these first tokens."""
    core = core_with(*[True] * len(tokens), speculation=SpeculationSettings("NGRAM", 4))
    give_masks(core)
    step = core.schedule(0.0)
    core.update_from_output(step, list(map(SampledToken, tokens)), 0.0)
    manager.load(step.scheduled[0].sequence.request.grammar).result()
    return core, [entry.sequence for entry in step.scheduled]


def masks_in_time(manager, core, drafts):
    """Gives a core the masks that the next step would get, and returns that step's drafts for each sequence."""
    for sequence, token_ids in drafts.items():
        sequence.draft_token_ids = token_ids
    for sequence, masks in manager.compute_masks(core.take_mask_requests(), 0.0, lambda *_: None):
        core.set_grammar_masks(sequence, masks, 0.0)
    step = core.schedule(0.0)
    return step, [entry.draft_token_ids for entry in step.scheduled]


def wait_up_to(monkeypatch, seconds):
    monkeypatch.setattr(grammar_manager, "MIN_WAIT_SECONDS", seconds)
    monkeypatch.setattr(grammar_manager, "MAX_WAIT_SECONDS", seconds)


def test_drafts_end_before_one_that_is_forbidden_unknown_or_breaks_the_grammar(rig, monkeypatch):
    wait_up_to(monkeypatch, 20)
    core, sequences = decoding(rig[0], 1, 1, BROKEN - 2)
    drafts = dict(zip(sequences, ([2, 3, 9, 10], [2, 1000], [BROKEN - 1, BROKEN, 0]), strict=True))
    step, verified = masks_in_time(rig[0], core, drafts)
    assert verified == [(2, 3), (2,), (BROKEN - 1,)]
    assert sequences[0].draft_masks == [mask_after(2), mask_after(3)]

    core.update_from_output(step, list(map(SampledToken, [2, 0, 9, 0, 9, 0, 9])), 0.0)
    assert masks_in_time(rig[0], core, {})[1] == [(), (), ()]
    assert [sequence.grammar_mask for sequence in sequences] == [mask_after(0)] * 3


def test_a_draft_whose_mask_is_stuck_makes_no_sequence_late_and_takes_one_thread(rig, monkeypatch):
    wait_up_to(monkeypatch, 0.5)
    core, (stuck, other) = decoding(rig[0], STUCK - 2, 1)
    step, verified = masks_in_time(rig[0], core, {stuck: [STUCK - 1, STUCK], other: [2, 3]})
    assert verified == [(STUCK - 1,), (2,)]

    wait_up_to(monkeypatch, 20)
    core.update_from_output(step, list(map(SampledToken, [0, 9, 0, 9])), 0.0)
    assert masks_in_time(rig[0], core, {stuck: [1], other: [1]})[1] == [(), (1,)]
    assert [core.scheduler.proposer.max_drafts(sequence) for sequence in (stuck, other)] == [0, 4]


def test_a_sequence_gets_no_drafts_for_a_while_after_one_whose_mask_was_costly(rig, monkeypatch):
    core, [sequence] = decoding(rig[0], COSTLY - 1)
    sequence.draft_token_ids = [COSTLY, COSTLY + 1]
    [request] = core.take_mask_requests()
    state = GrammarState(rig[0].load(sequence.request.grammar), ForcedTokenFinder(VOCABULARY))
    monkeypatch.setattr(mask_job, "SLOW_DRAFT_PAUSE", 10_000)

    def drafts_of_a_job():
        job = MaskJob(request, state, grammar_manager.MAX_WAIT_SECONDS)
        job.compute()
        while job.add_draft():
            pass
        return job.result.draft_token_ids, job.result.is_too_slow_for_drafts

    assert [drafts_of_a_job(), drafts_of_a_job()] == [((COSTLY,), False), ((), True)]
    an_hour_later = time.monotonic() + 3600
    monkeypatch.setattr(time, "monotonic", lambda: an_hour_later)
    assert drafts_of_a_job() == ((COSTLY,), False)


@pytest.mark.parametrize(("drawn", "least", "most"), [(1, 149, 150), (2, 4, 12)], ids=["accepted", "rejected"])
def test_forced_drafts_stop_while_they_are_rejected_and_are_tried_again_now_and_then(drawn, least, most):
    core = core_with(True, speculation=SpeculationSettings("NGRAM", 1), new_tokens=300)
    while requests := core.take_mask_requests():
        [request] = requests
        count = request.max_forced_drafts
        core.set_grammar_masks(request.sequence, GrammarMasks(b"any", (1,) * count, (b"any",) * count, count), 0.0)
        core.update_from_output(core.schedule(0.0), [SampledToken(drawn)] * (1 + count), 0.0)
    assert least <= core.scheduler.counts["spec_verify_steps"] <= most
