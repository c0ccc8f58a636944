"""The short form of `python -m bench.chaos`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench.chaos.answers import BadAnswerError, differences, merge_stream

ROOT = Path(__file__).parents[2]


def chaos(logs, *words):
    command = [sys.executable, "-m", "bench.chaos", "--short", "--logs", logs, *words]
    run = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=550)
    for log in sorted(logs.glob("*.log")):
        print(log.name, log.read_text(), sep="\n")
    return run


@pytest.mark.matrix  # `make test` has each of its faults alone, in test_failover.py and test_link_faults.py
@pytest.mark.parametrize("algorithm", ["none", "NGRAM", "STANDALONE"])
def test_no_answer_changes_while_workers_are_cut_off_frozen_drained_and_killed(tmp_path, algorithm):
    run = chaos(tmp_path / "logs", f"--speculative-algorithm={algorithm}")
    assert run.returncode == 0, run.stdout


@pytest.mark.matrix
def test_the_run_fails_if_the_balancer_does_not_try_again(tmp_path):
    run = chaos(tmp_path / "logs", "--lb-flags=--attempts 1")
    assert (run.returncode, "it failed: " in run.stdout) == (1, True), run.stdout


def stream(*texts, ids="aaaa"):
    events = [{"id": name, "choices": [{"index": 0, "text": text}]} for name, text in zip(ids, texts, strict=False)]
    return "".join(f"data: {line}\n\n" for line in [*map(json.dumps, events), "[DONE]"]).encode()


def test_streams_may_differ_in_how_they_group_tokens_and_in_nothing_else():
    def unlike(raw):
        return list(differences(merge_stream(raw, native=False), merge_stream(stream("x", "y", "z"), native=False)))

    assert not unlike(stream("xy", "z", ids="bb"))
    assert unlike(stream("x", "z")) and unlike(stream("x", "y", "y", "z"))
    for broken in (stream("x", "yz", ids="ab"), stream("xyz")[:-14], b":0 7\n" + stream("xyz")):
        with pytest.raises(BadAnswerError):
            unlike(broken)
