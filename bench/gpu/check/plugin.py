"""A pytest plugin that saves each test's result as soon as it has one, and leaves out the tests that have one."""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import pytest

MESSAGE_CHARACTERS = 6000


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--check-part", help="the part's name")
    parser.addoption("--check-results", type=Path, help="the file to which results are appended")
    parser.addoption("--check-finished", type=Path, help="a JSON list of the tests to leave out")
    parser.addoption("--check-few-cases", action="store_true", help="run only a few cases of each test")


def pytest_configure(config: pytest.Config) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ:
        config.pluginmanager.register(
            ResultRecorder(config.getoption("--check-part"), config.getoption("--check-results"))
        )


@pytest.hookimpl(trylast=True)  # after -k has selected
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("--check-few-cases"):
        items[:] = _few_cases(items)
    finished = set(json.loads(config.getoption("--check-finished").read_text()))
    items[:] = [item for item in items if item.nodeid not in finished]


def _few_cases(items: list[pytest.Item]) -> list[pytest.Item]:
    """Of each test function, the cases that `make test` runs. If it runs none, the first."""
    cases_by_function: dict[str, list[pytest.Item]] = defaultdict(list)
    for item in items:
        cases_by_function[item.nodeid.partition("[")[0]].append(item)
    chosen: set[pytest.Item] = set()
    for cases in cases_by_function.values():
        unmarked = [case for case in cases if not case.get_closest_marker("matrix")]
        chosen.update(unmarked or cases[:1])
    return [item for item in items if item in chosen]


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown() -> None:
    """After an illegal access, every CUDA call of the process fails. End it, and xdist starts another."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
        torch.cuda.empty_cache()  # other tests share the GPU


class ResultRecorder:
    def __init__(self, part: str, path: Path) -> None:
        self._part, self._path = part, path

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._append(report, seconds=round(report.duration, 1), **dict(report.user_properties))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._append(report)

    def _append(self, report: pytest.TestReport | pytest.CollectReport, **more: Any) -> None:
        message = report.longreprtext[-MESSAGE_CHARACTERS:]
        for stream, text in (("stdout", report.capstdout), ("stderr", report.capstderr)):
            if report.failed and text:
                message += f"\n--- its {stream} ends:\n{text[-MESSAGE_CHARACTERS:]}"
        record = {"part": self._part, "test": report.nodeid, "outcome": report.outcome, "message": message, **more}
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")
