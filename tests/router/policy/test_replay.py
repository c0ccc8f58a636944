"""bench/routing/replay.py, on a made-up trace of chats that share a system prompt."""

import itertools
import json
from random import Random

import pytest

from bench.routing.replay import (
    BLOCK,
    FORMS,
    LEAST_HITS,
    MOST_LOAD,
    UTILISATION,
    MooncakeTraceLine,
    compare,
    read_trace,
    routing_inputs_of,
)

LINE = json.dumps({"timestamp": 0, "input_length": 513, "output_length": 1, "hash_ids": [0, 1]})


def chats():
    chance, blocks, lines = Random(0), itertools.count(1), []
    for _ in range(400):
        now, ids = chance.uniform(0, 2e6), [0]
        for _ in range(chance.randint(1, 5)):
            ids = ids + [next(blocks) for _ in range(chance.randint(1, 5))]
            lines.append(MooncakeTraceLine(now := now + chance.uniform(1e4, 6e4), len(ids) * BLOCK, ids))
    return sorted(lines, key=lambda line: line.timestamp)


@pytest.mark.parametrize("form", [FORMS[0], *(pytest.param(form, marks=pytest.mark.matrix) for form in FORMS[1:])])
def test_cache_aware_nears_one_large_cache_with_even_load_and_the_others_do_not(form):
    lines = chats()
    rows = {policy: rest for policy, *rest in compare(lines, routing_inputs_of(lines, form), 0.3, UTILISATION)}
    hits, outcome = rows.pop("cache_aware")
    assert (hits >= LEAST_HITS, max(outcome.loads) <= MOST_LOAD) == (True, True), (hits, outcome.loads)
    assert all(hits < 0.7 and sum(other.waits) > sum(outcome.waits) for hits, other in rows.values())


def test_a_trace_may_have_a_mark_crlf_blank_lines_and_any_order(tmp_path):
    (path := tmp_path / "trace").write_bytes(f"{LINE.replace(': 0', ': 5')}\r\n\r\n {LINE}".encode("utf-8-sig"))
    assert read_trace(path) == [MooncakeTraceLine(0, 513, [0, 1]), MooncakeTraceLine(5, 513, [0, 1])]


@pytest.mark.parametrize("bad", ["{", "[]", LINE.replace("513", "-1"), LINE.replace("513", "5000"), "é"])
def test_a_bad_line_is_named(tmp_path, bad):
    (path := tmp_path / "trace").write_bytes(f"{LINE}\n\n{bad}\n".encode())
    with pytest.raises(ValueError, match="trace, line 3: "):
        read_trace(path)
