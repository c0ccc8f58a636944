"""`pdserve bench` as a user runs it, against a cluster."""

import gzip
import json

import pytest

from tests.support.cluster import free_port, run_pdserve

SMALL = ["--num-prompts=6", "--random-input-len=40", "--random-output-len=5", "--random-range-ratio=1"]


@pytest.fixture(scope="module")
def cluster(module_servers, tiny):
    return module_servers.cluster(tiny, api_key="not-for-files")


def command(*words):
    return run_pdserve("bench", *words)


@pytest.fixture
def bench(cluster, tiny, tmp_path):
    def run(*words):
        path, key = tmp_path / "run.json", cluster.lb.flags["api_key"]
        done = command(
            "--base-url", cluster.lb.url, "--api-key", key, "--tokenizer", tiny, "--output-file", path, *words
        )
        assert done.returncode == 0, done.stderr
        assert key not in path.read_text()
        return json.loads(path.read_text()), done.stdout + done.stderr

    return run


@pytest.mark.parametrize(
    "words",
    [
        ["--backend=openai", "--request-rate=50"],
        ["--backend=sglang", "--tokenize-prompt", "--max-concurrency=2"],
        ["--backend=sglang-oai-chat", "--disable-stream"],
        pytest.param(["--backend=openai-chat"], marks=pytest.mark.matrix),
        pytest.param(["--backend=sglang", "--disable-stream"], marks=pytest.mark.matrix),
    ],
    ids=" ".join,
)
def test_its_counts_are_the_servers(cluster, bench, words):
    def counted():
        worker = cluster.prefill
        prompts = worker.metric("prefill_tokens_total") + worker.metric("cached_tokens_total")
        return prompts, cluster.decode.metric("generated_tokens_total")

    before = counted()
    report, shown = bench(*SMALL, "--warmup-requests=0", *words)
    (run,), (inputs, outputs) = report["runs"], (now - then for now, then in zip(counted(), before, strict=True))
    assert "6 requests were answered and 0 failed" in shown
    assert (run["summary"]["total_input_tokens"], run["summary"]["total_output_tokens"]) == (inputs, outputs)
    assert outputs == 30 and (inputs == 240 or "chat" in words[0])
    assert ("median_ttft_ms" in run["summary"]) == ("--disable-stream" not in words)


@pytest.mark.parametrize("words", [[], pytest.param(["--flush-cache"], marks=pytest.mark.matrix)])
def test_a_run_gains_from_its_own_shared_prefixes_but_not_from_the_last_run(bench, words):
    sizes = ["--gsp-num-groups=2", "--gsp-prompts-per-group=3", "--gsp-system-prompt-len=64", "--gsp-question-len=8"]
    for _ in range(2):
        report, _ = bench(
            "--dataset-name=generated-shared-prefix", *sizes, "--gsp-output-len=2", "--max-concurrency=1", *words
        )
        assert report["runs"][0]["summary"]["total_cached_tokens"] == 2 * 2 * 64


def test_a_refused_request_of_a_trace_counts_against_goodput(bench, tmp_path):
    lengths = [100, 40_000, 100, 100]
    rows = (
        {"timestamp": 10 * at, "input_length": length, "output_length": 4, "hash_ids": [at] * 80}
        for at, length in enumerate(lengths)
    )
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    report, shown = bench("--dataset-name=mooncake", "--dataset-path", trace, "--slo-ttft-ms=1e6")
    assert [sample["start"] for sample in report["runs"][0]["requests"]] == pytest.approx([0, 0.01, 0.02, 0.03])
    assert report["runs"][0]["summary"]["slo_attainment"] == 0.75 and "1 failed with 400" in shown


def test_a_sweep_saves_each_rate(bench):
    report, shown = bench(*SMALL, "--sweep", "--request-rate=100", "--slo-tpot-ms=1e6")
    rates = [run["request_rate"] for run in report["runs"]]
    assert rates == pytest.approx([100 * 2**step for step in range(len(rates))])
    assert report["highest_rate"] == rates[-1] and "all arrive at once" in shown


def test_a_server_that_cannot_be_used_is_one_line(cluster):
    for words, cause in (
        (["--port", free_port()], "cannot reach"),
        (["--base-url", cluster.lb.url], "401"),
        (["--base-url", cluster.lb.url, "--model=x", *SMALL], "the warm-up"),
        (["--base-url", cluster.lb.url, "--output-file=/absent/run.json"], "cannot write"),
        (["--sweep"], "--slo-ttft-ms"),
    ):
        done = command(*words)
        assert done.returncode and cause in done.stderr and done.stderr.count("\n") == 1, done.stderr


def test_one_batch_times_each_shape_and_names_the_kernels_in_its_traces(tiny, tmp_path):
    shapes = ["--batch-size", 1, 3, "--input-len", 20, 600, "--output-len=4", "--rounds=2", "--temperature=1"]
    done = command(
        "one-batch", "--model", tiny, *shapes, "--profile-dir", tmp_path, "--output-file", tmp_path / "times"
    )
    assert done.returncode == 0, done.stderr
    batches = json.loads((tmp_path / "times").read_text())["batches"]
    assert [(each["batch_size"], each["input_len"], len(each["steps"])) for each in batches[::2]] == [
        (batch, length, 4) for batch in (1, 3) for length in (20, 600)
    ]
    assert all(0 < each["outside_kernels"] < 1 for each in batches)
    events = json.loads(gzip.decompress((tmp_path / "decode-3x600.trace.json.gz").read_bytes()))["traceEvents"]
    assert sum(event.get("name") == "sample" for event in events) == 4
