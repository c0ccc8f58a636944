"""`pdserve plan profile` on real workers."""

import pytest

from pdserve.planner.profile import load
from tests.support.cluster import run_pdserve


def plan(*words):
    return run_pdserve("plan", *words)


@pytest.mark.matrix
def test_a_profile_of_a_worker_that_it_starts_can_be_planned_with(tiny, tmp_path):
    flags = (
        "--max-running-requests=4",
        "--max-total-tokens=2048",
        "--chunked-prefill-size=64",
        "--mem-fraction-static=0.5",
    )
    done = plan("profile", "--model", tiny, "--sizes=1", "--seconds=3", "--output-file", path := tmp_path / "p", *flags)
    assert done.returncode == 0 and "no effect here: --mem-fraction-static" in done.stderr, done.stderr
    (size,) = (profile := load(path)).sizes
    assert (size.threads, size.chunk, size.max_running, size.layout.pages[0] * 16) == (1, 64, 4, 2048)
    assert not profile.estimate and [link.backend for link in profile.links] == ["shm", "tcp"]
    small = "--num-prompts=20", "--random-input-len=100", "--random-output-len=10"
    done = plan("--profile", path, "--devices=2", "--slo-ttft-ms=5000", *small)
    assert done.returncode == 0 and "serving wins" in done.stdout, done.stderr


def test_a_worker_that_cannot_be_timed_is_named(colocated, tmp_path):
    done = plan("profile", "--workers", colocated.url, "--output-file", tmp_path / "p")
    assert done.returncode == 1 and "must be a decode worker" in done.stderr and not (tmp_path / "p").exists()


def test_a_running_worker_of_two_ranks_is_timed_with_its_key(servers, tiny, tmp_path):
    worker = servers.start("decode", model=tiny, threads=1, tp_size=2, api_key="key", max_running_requests=2).wait()
    done = plan("profile", "--workers", worker.url, "--api-key=key", "--seconds=3", "--output-file", tmp_path / "p")
    assert done.returncode == 0, done.stderr
    assert load(tmp_path / "p").sizes[0].flags == {"tp_size": 2, "threads": 1}


@pytest.mark.matrix
@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE"])
def test_a_worker_that_speculates_is_timed_without_drafts_and_its_drafter_apart(servers, tiny, tmp_path, algorithm):
    flags = {"speculative_algorithm": algorithm, "speculative_num_steps": 3}
    flags |= {"speculative_draft_model_path": str(tiny)} if algorithm == "STANDALONE" else {}
    worker = servers.start(
        "decode", model=tiny, threads=1, max_running_requests=2, disable_adaptive_speculation=True, **flags
    ).wait()
    done = plan("profile", "--workers", worker.url, "--seconds=3", "--output-file", tmp_path / "p")
    assert done.returncode == 0, done.stderr
    profile = load(tmp_path / "p")
    (size,) = profile.sizes
    assert flags.items() <= profile.flags.items()
    if algorithm == "NGRAM":
        assert (size.drafter, worker.metric("spec_draft_tokens_total")) == (None, 0)
    else:
        assert size.drafter.pass_cost > 0 and size.drafter.bytes_per_token == size.layout.bytes_per_token


@pytest.mark.matrix
def test_a_profile_starts_workers_with_a_drafter_and_its_plan_keeps_their_flags(tiny, tmp_path):
    words = ["--speculative-algorithm=STANDALONE", f"--speculative-draft-model-path={tiny}", "--max-running-requests=2"]
    done = plan("profile", "--model", tiny, "--sizes=1", "--seconds=2", "--output-file", path := tmp_path / "p", *words)
    assert done.returncode == 0, done.stderr
    small = "--num-prompts=20", "--random-input-len=100", "--random-output-len=10", "--slo-ttft-ms=60000"
    done = plan("--profile", path, "--devices=2", "--draft-acceptance=0.9", "--helm-values", tmp_path / "v", *small)
    assert done.returncode == 0 and "Accept length" in done.stdout, done.stderr
    assert set(words) <= set((tmp_path / "v").read_text().split())
