"""NGRAM's drafts: what it finds, whose answers it reads, and what it keeps."""

import random
import tracemalloc
from dataclasses import replace

import pytest

from pdserve.ipc.request import EngineRequest
from pdserve.sampling.params import SamplingParams
from pdserve.scheduler import Sequence
from pdserve.scheduler.speculation import ngram
from pdserve.scheduler.speculation.ngram import MAX_MATCH, MIN_MATCH, NgramProposer
from pdserve.scheduler.speculation.settings import AUTOMATIC_NGRAM, SpeculationSettings

NUM_DRAFTS = 5
ANSWER = list(range(100, 130))


@pytest.fixture
def proposer():
    return NgramProposer(SpeculationSettings("NGRAM", NUM_DRAFTS, adaptive=False))


def sequence_of(prompt, salt=b"", new_tokens=1 << 20):
    return Sequence.from_request(EngineRequest(0, prompt, SamplingParams(new_tokens), 0, cache_salt=salt), 0.0)


def drafts_after(proposer, sequence, *token_ids):
    sequence.token_ids += token_ids
    sequence.draft_token_ids = []
    proposer.on_new_tokens(sequence, 1)
    return sequence.draft_token_ids


def give_answer(proposer, prompt, answer, salt=b""):
    sequence = sequence_of(prompt, salt)
    drafts_after(proposer, sequence, *answer)
    proposer.on_finished(sequence)


@pytest.mark.parametrize("salt", [b"", b"team"])
def test_by_default_only_requests_with_a_salt_share_their_answers(salt):
    proposer = NgramProposer(replace(AUTOMATIC_NGRAM, adaptive=False))
    give_answer(proposer, [1, 2, 3], ANSWER, salt)
    assert bool(drafts_after(proposer, sequence_of([7], salt), *ANSWER[:4])) == bool(salt)


def best_continuations(tokens):
    """By brute force: what follows each of the longest earlier occurrences of the last tokens, the latest first."""
    for length in range(MAX_MATCH, MIN_MATCH - 1, -1):
        ends = [end for end in range(len(tokens) - 1, length - 1, -1) if tokens[end - length : end] == tokens[-length:]]
        if ends:
            return [(tokens[end:] * NUM_DRAFTS)[:NUM_DRAFTS] for end in ends]
    return [[]]


@pytest.mark.parametrize("vocabulary", [[0, 1], [0, 1, 2, 3, 4], [0, 255, 0xD800, 0xDC00, 200_000]], ids=str)
def test_drafts_follow_a_longest_earlier_occurrence(proposer, vocabulary, monkeypatch):
    monkeypatch.setattr(ngram, "MAX_EDITED_TOKENS", 0)
    rng = random.Random(0)
    for _ in range(20):
        sequence = sequence_of(rng.choices(vocabulary, k=rng.randint(1, 30)))
        assert drafts_after(proposer, sequence, rng.choice(vocabulary)) == best_continuations(sequence.token_ids)[0]
        for _ in range(20):
            accepted = sequence.draft_token_ids[: rng.randint(0, NUM_DRAFTS)]
            drafts = drafts_after(proposer, sequence, *accepted, rng.choice(vocabulary))
            assert drafts in best_continuations(sequence.token_ids)


@pytest.mark.parametrize("edit", [[7, 110], [7, 111], [113]], ids=["inserted", "replaced", "deleted"])
def test_a_copy_goes_on_one_token_after_an_edit(proposer, edit):
    sequence = sequence_of(ANSWER)
    for token in [*ANSWER[:10], *edit]:
        drafts = drafts_after(proposer, sequence, token)
    assert drafts == list(range(edit[-1] + 1, edit[-1] + 1 + NUM_DRAFTS))


def test_drafts_stop_short_of_the_length_limit(proposer):
    assert drafts_after(proposer, sequence_of([1, 2, 3, 4, 5, 6, 1], new_tokens=4), 2) == [3, 4]


def test_an_answer_is_drafted_from_its_start_and_only_under_its_own_salt(proposer):
    give_answer(proposer, [1, 2, 3, 4], ANSWER, b"ours")
    salts = b"ours", b"theirs", b""
    drafts = [drafts_after(proposer, sequence_of([9, 2, 3, 4], salt), ANSWER[0]) for salt in salts]
    assert drafts == [ANSWER[1:6], [], []]


def test_another_requests_prompt_is_never_drafted(proposer):
    give_answer(proposer, list(range(20)), ANSWER)
    assert [drafts_after(proposer, sequence_of(list(range(stop))), stop) for stop in range(1, 19)] == [[]] * 18


def test_a_flush_forgets_the_answers(proposer):
    give_answer(proposer, [1], ANSWER)
    assert drafts_after(proposer, sequence_of(ANSWER[:4]), ANSWER[4])
    proposer.flush_cache()
    assert not drafts_after(proposer, sequence_of(ANSWER[:4]), ANSWER[4])


def test_finished_sequences_and_old_answers_take_no_memory(proposer, monkeypatch):
    monkeypatch.setattr(ngram, "MAX_ANSWER_TOKENS", 400)
    answers = [list(range(start, start + 40)) for start in range(1000, 17_000, 40)]
    tracemalloc.start()
    try:
        for answer in answers:
            give_answer(proposer, [1] * 200, answer)
        num_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert num_bytes < 500_000
    is_kept = [bool(drafts_after(proposer, sequence_of(answer[:4]), answer[4])) for answer in answers]
    assert all(is_kept[-9:])
    assert not any(is_kept[:-20])


def test_only_the_latest_tokens_are_searched(proposer, monkeypatch):
    monkeypatch.setattr(ngram, "MAX_SEARCHED_TOKENS", 20)
    assert [drafts_after(proposer, sequence_of([*ANSWER, ANSWER[at]]), ANSWER[at + 1]) for at in (11, 12)] == [
        [],
        ANSWER[14:19],
    ]


def test_the_choices_of_a_request_read_its_prompt_once(proposer, monkeypatch):
    as_text, num_read = ngram._as_text, []
    monkeypatch.setattr(ngram, "_as_text", lambda token_ids: num_read.append(len(token_ids)) or as_text(token_ids))
    first = sequence_of(ANSWER * 10)
    choices = [first, *map(first.fork, range(1, 8))]
    for index, choice in enumerate(choices):
        assert drafts_after(proposer, choice, *ANSWER[index : index + 3]) == ANSWER[index + 3 : index + 8]
    assert sum(num_read) < 2 * len(first.request.prompt)
    assert drafts_after(proposer, sequence_of([7, 8, 9, 7]), 8) == [9, 7, 8, 9, 7]


def test_a_sequence_learns_whether_its_matches_go_on():
    def num_drafts_at_the_end(tokens):
        proposer, sequence = NgramProposer(SpeculationSettings("NGRAM", 15)), sequence_of([0])
        return [len(drafts_after(proposer, sequence, token)) for token in tokens][-1]

    never_go_on = [token for other in range(10, 90) for token in (1, 2, other)]
    assert [num_drafts_at_the_end([*start, 1, 2]) > 0 for start in (never_go_on[:3], never_go_on)] == [True, False]
    assert num_drafts_at_the_end(ANSWER * 3) == 15
