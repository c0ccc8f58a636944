"""Masks that are late, slow or impossible. The grammar here is a stand-in, so that a test decides when it answers."""

import gc
import os
import queue
import threading
import weakref

import pytest

from pdserve.engine import grammar_manager
from pdserve.engine.core import EngineCore
from pdserve.errors import Failure
from pdserve.grammars.errors import GrammarError
from pdserve.grammars.interface import CompiledGrammar, GrammarMatcher
from pdserve.ipc.request import EngineRequest, RequestFailed
from pdserve.sampling.params import SampledToken, SamplingParams
from tests.support.layouts import plain

STUCK, BROKEN = 5, 6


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
        return (1 | 2 << self.last).to_bytes(4, "little")


@pytest.fixture
def rig(monkeypatch):
    go_on = threading.Event()
    monkeypatch.setattr(grammar_manager, "open_backend", lambda *_: CountingMatcher(go_on))
    (manager := grammar_manager.GrammarManager("counting")).set_vocabulary(None)
    yield manager, go_on, queue.SimpleQueue()
    go_on.set()


def core_with(*grammars, overlap=False, **params):
    core = EngineCore(
        plain(page_size=8, pages=50), vocab_size=32, chunk_size=32, max_running=8, timeout=9, overlap=overlap
    )
    for number, constrained in enumerate(grammars):
        grammar = CompiledGrammar(b"key", b"") if constrained else None
        core.handle_command(EngineRequest(number, [number], SamplingParams(9, **params), 0, grammar=grammar), 0.0)
    return core


def requests_in(step):
    return [entry.sequence.request.id for entry in step.scheduled]


def give_masks(core, mask=b"any"):
    while core.scheduler.awaiting_mask:
        core.set_grammar_mask(core.scheduler.awaiting_mask.pop(), mask, 0.0)


def test_a_stuck_mask_holds_up_no_other(rig):
    (manager, go_on, delivered), core = rig, core_with(True, True, True)
    sequences = core.scheduler.awaiting_mask
    manager.load(sequences[0].request.grammar).result()
    for sequence, token in zip(sequences, (1, STUCK, 2), strict=True):
        sequence.token_ids.append(token)
    ready = dict(manager.compute_masks(sequences, 1.0, lambda *pair: delivered.put(pair)))
    ready.update(delivered.get(timeout=20) for _ in range(2 - len(ready)))
    assert ready == {sequences[0]: bytes([5, 0, 0, 0]), sequences[2]: bytes([9, 0, 0, 0])}
    go_on.set()
    assert delivered.get(timeout=20) == (sequences[1], bytes([65, 0, 0, 0]))


def test_quick_masks_keep_their_priority_after_a_grammar_that_is_slow_to_load(rig, monkeypatch):
    (manager, go_on, delivered), together = rig, threading.Barrier(grammar_manager.THREADS)
    monkeypatch.setattr(CountingMatcher, "load", lambda self, source: go_on.wait() and self)
    manager.load(CompiledGrammar(b"key", b"", slow_to_load=True))

    def deliver(*_):
        together.wait(20)
        delivered.put(os.nice(0))

    for sequence in core_with(*[True] * grammar_manager.THREADS).scheduler.awaiting_mask:
        manager.compute_mask_async(sequence, deliver)
    go_on.set()
    assert {delivered.get(timeout=20) for _ in range(grammar_manager.THREADS)} == {os.nice(0)}


def test_a_kept_grammar_does_not_keep_those_who_waited_for_it(rig, monkeypatch):
    (manager, go_on, _), freed = rig, threading.Event()
    monkeypatch.setattr(CountingMatcher, "load", lambda self, source: go_on.wait() and self)
    sequence = core_with(True).scheduler.awaiting_mask.pop()
    gc.collect()
    weakref.finalize(sequence, freed.set)
    manager.compute_mask_async(sequence, lambda *_: None)
    del sequence
    go_on.set()
    assert freed.wait(20)


@pytest.mark.parametrize(("stops", "mask"), [((0,), 2), ((0, 1), 3)])
def test_a_minimum_length_bars_stop_tokens_unless_the_grammar_allows_nothing_else(rig, stops, mask):
    (manager, _, delivered), core = rig, core_with(True, min_new_tokens=2, stop_token_ids=stops)
    manager.compute_mask_async(core.scheduler.awaiting_mask[0], lambda *pair: delivered.put(pair))
    assert delivered.get(timeout=20)[1] == bytes([mask, 0, 0, 0])


def test_a_grammar_that_fails_ends_its_own_request_and_frees_its_pages(rig):
    (manager, _, delivered), core = rig, core_with(True)
    give_masks(core)
    core.update_from_output(core.schedule(0.0), [SampledToken(BROKEN)], 0.0)
    manager.compute_mask_async(core.scheduler.awaiting_mask.pop(), lambda *pair: delivered.put(pair))
    core.set_grammar_mask(*delivered.get(timeout=20), 0.0)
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
