"""The runner of `make gpu-check` on parts that fail, crash and hang, and the offline kit's packing."""

import importlib.util
import json
import math
import subprocess
import sys
import time
import tomllib
import zipfile

import psutil
import pytest

from bench.gpu.check import environment, parts
from bench.gpu.check.results import VERSION, CheckResults, CheckResultsError
from bench.gpu.check.running import ROOT, PartRunner
from bench.gpu.kit.__main__ import pack_source, wanted_packages
from tests.support.cluster import wait_for

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TROUBLE = """
import os, pathlib, time, pytest

def note(name):
    with pathlib.Path("ran").open("a") as file:
        file.write(name + " ")

def test_fails():
    note("fails")
    assert 1 + 1 == 3

def test_crashes():
    os.abort()

@pytest.mark.timeout(1)
def test_hangs():
    time.sleep(60)

def test_passes():
    note("passes")
"""
STUCK = """
import subprocess, sys, time
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], start_new_session=True).pid)
time.sleep(120)
"""
MARKED = """
import pytest

@pytest.mark.parametrize("case", [pytest.param("marked", marks=pytest.mark.matrix), "plain"])
def test_partly(case): pass

@pytest.mark.matrix
@pytest.mark.parametrize("case", ["other", "first", "second"])
def test_wholly(case): pass
"""
PYTEST_RUNS = {
    work for part in parts.PARTS for work in (part.on_gpu, part.rehearsed) if isinstance(work, parts.PytestRun)
}


@pytest.fixture(autouse=True)
def outside_xdist(monkeypatch):
    """The check runs a pytest of its own, which must not take itself for one of our xdist workers."""
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)


def run(folder, work, seconds=100, time_limit=math.inf, rehearsal=False):
    """As a new run would, which reads what the folder holds."""
    results = CheckResults(folder / "results", "digest", rehearsal=False)
    runner = PartRunner(results, rehearsal=rehearsal, deadline=time.monotonic() + time_limit, root=folder)
    runner.run(parts.CheckPart("models", "", work, work, seconds))
    return CheckResults(folder / "results", "digest", rehearsal=False)


def test_it_goes_on_after_a_failure_a_crash_and_a_hang_and_repeats_no_finished_test(tmp_path):
    (tmp_path / "test_trouble.py").write_text(TROUBLE)
    results = CheckResults(tmp_path / "results", "digest", rehearsal=False)
    results.save()
    with results.tests_path.open("a") as file:  # an earlier run finished one test, and was killed as it saved the next
        file.write(
            '{"part": "models", "test": "test_trouble.py::test_fails", "outcome": "failed", "message": "1 + 1"}\n'
        )
        file.write('{"part": "mod')

    results = run(tmp_path, parts.PytestRun(("test_trouble.py",), processes=1))
    outcomes = {test.partition("::test_")[2]: record["outcome"] for test, record in results.tests("models").items()}
    assert outcomes == {"fails": "failed", "crashes": "failed", "hangs": "failed", "passes": "passed"}
    assert (tmp_path / "ran").read_text() == "passes "
    assert results.parts["models"].status == "failed"
    assert "### test_trouble.py::test_crashes" in results.report_path.read_text()
    assert {path.name for path in results.report_path.parent.iterdir()} == {
        *("results.json", "tests.jsonl", "report.md", "log.txt")
    }
    assert json.loads((tmp_path / "results/results.json").read_text())["version"] == VERSION


@pytest.mark.parametrize(("limits", "status"), [({"seconds": 3}, "hung"), ({"time_limit": 3}, "unfinished")], ids=str)
def test_a_part_that_is_out_of_time_ends_with_all_that_it_started(tmp_path, limits, status):
    (tmp_path / "stuck.py").write_text(STUCK)
    result = run(tmp_path, parts.ModuleRun(("stuck",)), **limits).parts["models"]
    assert (result.status, result.is_final) == (status, status == "hung")

    def has_ended():
        try:
            return psutil.Process(int(result.output)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended, 10)


@pytest.mark.parametrize("work", [parts.ModuleRun(("absent",)), parts.PytestRun(("absent.py",), processes=1)], ids=repr)
def test_a_part_that_cannot_start_has_failed(tmp_path, work):
    result = run(tmp_path, work).parts["models"]
    assert result.status == "failed" and "absent" in result.output


@pytest.mark.parametrize(("digest", "rehearsal"), [("another", True), ("digest", False)])
def test_results_of_other_code_or_of_a_rehearsal_are_not_continued(tmp_path, digest, rehearsal):
    results = CheckResults(tmp_path, "digest", rehearsal=True)
    results.save()
    assert "Nothing ran on a GPU" in results.report_path.read_text()
    with pytest.raises(CheckResultsError, match="--restart"):
        CheckResults(tmp_path, digest, rehearsal)


def test_the_parts_name_only_files_that_exist_and_leave_out_no_test_of_a_gpu_kernel():
    named = {ROOT / path for work in PYTEST_RUNS for path in work.paths}
    assert all(path.exists() for path in named)
    assert set((ROOT / parts.KERNEL_TESTS).glob("test_*.py")) <= named


def test_each_file_of_a_part_has_the_word_by_which_the_part_selects():
    for work in PYTEST_RUNS:
        word = work.selection.partition(" and not ")[0].removeprefix("not ")
        for path in work.paths:
            assert word in (ROOT / path).read_text(), (path, work.selection)


@pytest.mark.matrix
@pytest.mark.parametrize("work", sorted((work for work in PYTEST_RUNS if work.selection), key=repr), ids=repr)
def test_a_part_selects_tests_from_each_of_its_files(work):
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", *work.paths, "-k", work.selection]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert {line.partition("::")[0] for line in listed.splitlines() if "::" in line} == set(work.paths)


def test_a_rehearsal_runs_a_case_of_each_selected_test_even_if_all_its_cases_are_marked(tmp_path):
    (tmp_path / "test_marked.py").write_text(MARKED)
    results = run(tmp_path, parts.PytestRun(("test_marked.py",), "not other"), rehearsal=True)
    assert {test.partition("::")[2] for test in results.tests("models")} == {"test_partly[plain]", "test_wholly[first]"}


def test_the_modules_that_the_check_imports_exist():
    assert all(map(importlib.util.find_spec, environment.SERVER_MODULES))


def test_the_kits_source_has_its_backends_and_libraries_without_being_installed(tmp_path):
    pack_source(PROJECT, tmp_path / "source.zip")
    with zipfile.ZipFile(tmp_path / "source.zip") as archive:
        archive.extractall(tmp_path)
    script = "import importlib.metadata as m; print(*m.entry_points(group='pdserve.transfer_backends').names)"
    found = subprocess.run([sys.executable, "-SE", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert set(found.stdout.split()) == set(PROJECT["entry-points"]["pdserve.transfer_backends"])
    assert (tmp_path / "transfer_backends/_copy.abi3.so").exists()
    assert all((tmp_path / file.relative_to(ROOT)).exists() for file in (ROOT / "pdserve").rglob("__init__.py"))


def test_the_kit_carries_the_dependencies_that_do_not_come_with_torch_and_transformers():
    wanted = " ".join(wanted_packages(PROJECT | {"dependencies": [*PROJECT["dependencies"], "newcomer>=1"]}))
    assert all(name in wanted for name in ("fastapi", "uvicorn", "msgspec", "pytest", "newcomer"))
    assert not any(name in wanted for name in ("torch", "transformers", "numpy"))
