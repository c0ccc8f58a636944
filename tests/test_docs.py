"""The docs list the public surface, so they must keep up with it."""

import re
import sys
import types
from pathlib import Path

import transfer_backends
from pdserve.api.admin.metrics import COUNTERS
from pdserve.cli import bench, flags, one_batch, parse, plan, profile
from pdserve.models.loading import files
from router.app import routes
from router.settings import RouterSettings
from router.telemetry.metrics import RouterMetrics
from router.workers.registry import WorkerRegistry
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.ranks import Ranks, assert_matches

DOCS = Path(__file__).parents[1] / "docs"


def test_every_flag_is_documented():
    names = {*flags.FIELDS, *vars(parse(["lb"], {}))} - {"run", "command", "unused", "members"}
    assert set(map(flags.flag_name, names)) <= set(
        re.findall(r"`(--[a-z0-9-]+)`", (DOCS / "reference/commands.md").read_text())
    )


def test_every_flag_of_bench_is_documented():
    named = set(re.findall(r"--[a-z0-9-]+", (DOCS / "guides/benchmarking.md").read_text()))
    assert set(map(flags.flag_name, [*bench.SETTINGS, *bench.DATASET, *one_batch.OPTIONS])) <= named


def test_every_flag_of_plan_is_documented():
    named = set(re.findall(r"--[a-z0-9-]+", (DOCS / "guides/planning.md").read_text()))
    assert set(map(flags.flag_name, [*plan.OPTIONS, *profile.OPTIONS, "sizes", "workers", "gpu"])) <= named


def test_every_route_of_the_balancer_is_documented():
    fleet = WorkerRegistry(None, RouterSettings(1, 1))
    relays = types.SimpleNamespace(serve=None, metrics=RouterMetrics(fleet), journal=None)
    paths = {path.removesuffix("/*") for _, paths, _ in routes(fleet, relays) for path in paths.split()}
    assert paths <= set(
        re.findall(
            r"`(/[\w/.]*)`", (DOCS / "reference/balancer.md").read_text() + (DOCS / "reference/api.md").read_text()
        )
    )


def test_every_counter_is_documented():
    assert {f"pdserve_{name}_total" for name in COUNTERS} <= set(
        re.findall(r"\w+", (DOCS / "guides/observability.md").read_text())
    )


def test_every_name_of_the_backend_interface_is_documented():
    assert set(transfer_backends.__all__) <= set(re.findall(r"\w+", (DOCS / "guides/writing-a-backend.md").read_text()))


def test_every_family_and_wrapper_is_documented():
    assert {*files.FAMILIES, *files.WRAPPERS} <= set(re.findall(r"`(\w+)`", (DOCS / "reference/models.md").read_text()))


def test_the_family_in_the_docs_equals_transformers(tmp_path, monkeypatch):
    module = types.ModuleType("pdserve.models.granite")
    exec(re.search(r"```python\n(.*?)```", (DOCS / "reference/models.md").read_text(), re.DOTALL)[1], vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(files.FAMILIES, "granite", "granite")
    multipliers = {"attention_multiplier": 0.2, "residual_multiplier": 0.5, "embedding_multiplier": 3.0}
    oracle = Oracle(save_tiny(tmp_path, "granite", logits_scaling=2.0, **multipliers))
    assert_matches(Ranks(tmp_path, tp=2), oracle, [prompt(40)])


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [*DOCS.parent.glob("*.md"), *DOCS.rglob("*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text() if anchor else "")
            anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            assert anchor in {"", *anchors}, f"{page.name}: {path}#{anchor}"
