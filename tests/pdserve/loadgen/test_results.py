from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve.cli import parse
from pdserve.errors import StartupError
from pdserve.loadgen import results, sweep
from pdserve.loadgen.results import BenchRun, RequestTiming, Slo

STORED = Path(__file__).with_name("format-1.json")


def test_goodput_counts_what_meets_both_limits_and_failures_count_against_it():
    requests = [
        RequestTiming(0, 1.0, 0.1, [0.3, 0.6], 10, 10),
        RequestTiming(1, 1.5, 0.6, [0.9], 20, 10),  # begins late
        RequestTiming(2, 2.0, 0.2, [1.8], 30, 10),  # goes slowly
        RequestTiming(3, 0.3, 0.3, [], 40, 1),
        RequestTiming(4, 0.2, error="503"),
    ]
    figures = BenchRun(1.0, 5.0, requests).summarize(Slo(ttft_ms=500, tpot_ms=150))
    expected = {"completed": 4, "failed": 1, "goodput": 0.4, "slo_attainment": 0.4, "request_throughput": 0.8}
    expected |= {"input_throughput": 20, "output_throughput": 6.2, "concurrency": 1}
    expected |= {"median_ttft_ms": 250, "median_tpot_ms": 100, "max_tpot_ms": 200, "mean_itl_ms": 900}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


def swept(meets, seconds=0.5):
    runs, rate = [], 1.0
    while rate is not None:
        run = BenchRun(
            rate, 99 / rate + seconds, [RequestTiming(0, seconds, error=None if meets(rate) else "late")] * 100
        )
        run.summary = run.summarize(Slo())
        rate = sweep.next_rate(runs := [*runs, run])
        assert len(runs) < 20
    return runs


@given(st.floats(0.3, 1000))
def test_a_sweep_finds_the_highest_rate_within_a_tenth(capacity):
    passed, failed = sweep.bounds(swept(lambda rate: rate <= capacity))
    assert passed <= capacity < failed <= 1.1 * passed


@pytest.mark.parametrize(("meets", "said"), [(True, "all arrive at once"), (False, "mostly idle")])
def test_a_sweep_ends_where_no_rate_would_change_its_answer(meets, said):
    assert said in sweep.verdict(swept(lambda _: meets))


def test_a_file_of_format_1_opens_whole(tmp_path):
    report = results.load(STORED)
    assert [run.summarize(report.limits) for run in report.runs] == [pytest.approx(run.summary) for run in report.runs]
    results.save(report, tmp_path / "again.json")
    assert results.load(tmp_path / "again.json") == report
    (tmp_path / "edited.json").write_bytes(b"\xef\xbb\xbf" + STORED.read_bytes().replace(b"\n", b"\r\n"))
    assert results.load(tmp_path / "edited.json") == report


@pytest.mark.parametrize(("text", "cause"), [('{"format": 2}', "Upgrade"), ("[]", "not an --output-file"), ("", "not")])
def test_another_file_is_refused(tmp_path, text, cause):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(StartupError, match=cause):
        results.load(tmp_path / "run.json")


def test_a_comparison_judges_by_new_limits_and_keeps_labels_as_text(tmp_path, capsys):
    report = results.load(STORED)
    report.label = "_[red]$\\frac$ <b>\x1b[2J"
    results.save(report, other := tmp_path / "other.json")
    words = [str(STORED), str(other), "--slo-ttft-ms=0.001", f"--plot={tmp_path / 'plot.svg'}"]
    (arguments := parse(["bench", "compare", *words], {})).run(arguments)
    shown = capsys.readouterr().out
    assert "_[red]$\\frac$ <b>?[2J" in shown and shown.count(" 0% ") == 2 * len(report.runs)
    assert "_[red]$\\frac$ &lt;b&gt;?[2J" in (tmp_path / "plot.svg").read_text()
