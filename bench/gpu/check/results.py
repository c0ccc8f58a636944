"""The output folder: results.json for the parts, tests.jsonl for each test, report.md to read, and log.txt."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bench.gpu.check.parts import PARTS

VERSION = 1
REHEARSAL_NOTICE = "REHEARSAL on the CPU, with Triton's interpreter. Nothing ran on a GPU, and no figure was measured."
FAILURES_SHOWN = 30

NOT_RUN, UNFINISHED, PASSED, FAILED, HUNG, SKIPPED = "not run", "unfinished", "passed", "failed", "hung", "skipped"


class CheckResultsError(Exception):
    pass


@dataclass
class PartResult:
    status: str = NOT_RUN
    seconds: float = 0.0
    output: str = ""  # what a program printed, or why the part failed

    @property
    def is_final(self) -> bool:
        return self.status not in (NOT_RUN, UNFINISHED)


class CheckResults:
    """It goes on from what the folder holds, provided that came from the same source and the same kind of run."""

    def __init__(self, folder: Path, source_digest: str, rehearsal: bool) -> None:
        self.tests_path, self.log_path = folder / "tests.jsonl", folder / "log.txt"
        self.report_path, self._summary_path = folder / "report.md", folder / "results.json"
        self._identity = {"version": VERSION, "source_digest": source_digest, "rehearsal": rehearsal}
        self.parts = {part.name: PartResult() for part in PARTS}
        folder.mkdir(parents=True, exist_ok=True)
        if self._summary_path.exists():
            self._load()
        else:
            self.tests_path.write_text(json.dumps(self._identity) + "\n")

    def tests(self, part: str) -> dict[str, dict[str, Any]]:
        """Each test's record. A test may fail in its teardown too, and then its first failure counts."""
        records: dict[str, dict[str, Any]] = {}
        for line in self.tests_path.read_text().splitlines()[1:]:
            record = json.loads(line)
            if record["part"] == part and records.get(record["test"], {}).get("outcome") != FAILED:
                records[record["test"]] = record
        return records

    def counts(self, part: str) -> Counter[str]:
        return Counter(record["outcome"] for record in self.tests(part).values())

    def save(self) -> None:
        parts = {name: asdict(result) | {"tests": self.counts(name)} for name, result in self.parts.items()}
        _replace(self._summary_path, json.dumps(self._identity | {"parts": parts}, indent=1) + "\n")
        _replace(self.report_path, "\n\n".join([self.summary(), *self._details()]) + "\n")

    def summary(self) -> str:
        lines = [f"# {REHEARSAL_NOTICE if self._identity['rehearsal'] else 'GPU check'}", ""]
        lines += ["| Part | Result | Tests | Seconds |", "|---|---|---|---|"]
        for name, result in self.parts.items():
            tests = ", ".join(f"{count} {outcome}" for outcome, count in sorted(self.counts(name).items()))
            lines.append(f"| {name} | {result.status} | {tests} | {result.seconds:.0f} |")
        return "\n".join(lines)

    def _details(self) -> list[str]:
        sections = []
        for name, result in self.parts.items():
            failures = [record for record in self.tests(name).values() if record["outcome"] == FAILED]
            if result.output or failures:
                sections.append(f"## {name}\n\n{result.output}".strip())
            sections += [f"### {each['test']}\n\n```\n{each['message']}\n```" for each in failures[:FAILURES_SHOWN]]
            if len(failures) > FAILURES_SHOWN:
                sections.append(f"{self.tests_path.name} has {len(failures) - FAILURES_SHOWN} more failures.")
        return sections

    def _load(self) -> None:
        try:
            saved = json.loads(self._summary_path.read_text())
            for field, value in self._identity.items():
                if saved[field] != value:
                    raise ValueError(f"its {field} is {saved[field]}, and this run's is {value}")
            for name, result in saved["parts"].items():
                self.parts[name] = PartResult(result["status"], result["seconds"], result["output"])
            whole_lines, _, _ = self.tests_path.read_text().rpartition("\n")  # the last may have been cut short
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CheckResultsError(
                f"cannot go on from {self._summary_path}: {error}. Choose another --output, or pass --restart."
            ) from error
        _replace(self.tests_path, whole_lines + "\n")


def forget(folder: Path) -> None:
    for name in ("results.json", "tests.jsonl", "report.md", "log.txt"):
        (folder / name).unlink(missing_ok=True)


def _replace(path: Path, text: str) -> None:
    """Whenever the check is killed, the file is whole."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(text)
    draft.replace(path)
