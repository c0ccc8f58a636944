"""The manual lists the public surface and names the code, so it must keep up with both."""

import ast
import functools
import re
import sys
import types
from pathlib import Path

import pytest

import transfer_backends
from pdserve.api.admin.metrics import COUNTERS
from pdserve.cli import bench, flags, one_batch, parse, plan, profile
from pdserve.handover.protocol.messages import PROTOCOL_VERSION
from pdserve.models.registry import FAMILIES, WRAPPERS
from router.routes import route_table
from router.settings import RouterSettings
from router.state import RouterState
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.ranks import Ranks, assert_matches

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]
PAGES_ON_THE_CODE = [ROOT / "CONTRIBUTING.md", DOCS / "reference/glossary.md", *sorted(DOCS.glob("internals/*.md"))]
SOURCE_FOLDERS = ("pdserve", "router", "transfer_backends")
TEST_HELPERS = [*ROOT.glob("tests/**/conftest.py"), ROOT / "tests/support/families/dense.py"]

PATH = re.compile(r"(bench|deploy|docs|examples|pdserve|router|tests|transfer_backends|\.ci)/[\w./-]*")
CODE_NAME = re.compile(r"[A-Za-z_]\w*(\.\w+)?")
NOT_OUR_CODE = {"__init__.py", "chromium", "guidellm", "iproute2", "micromamba", "promtool", "transformers"}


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
    routes = route_table(RouterState(None, RouterSettings(1, 1)), types.SimpleNamespace(handle=None))
    paths = {route.path.removesuffix("/*") for route in routes}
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
    assert {*FAMILIES, *WRAPPERS} <= set(re.findall(r"`(\w+)`", (DOCS / "reference/models.md").read_text()))


def test_the_family_in_the_docs_equals_transformers(tmp_path, monkeypatch):
    module = types.ModuleType("pdserve.models.smollm3")
    page = (DOCS / "internals/adding-a-model.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(FAMILIES, "smollm3", "smollm3")
    oracle = Oracle(save_tiny(tmp_path, "smollm3", no_rope_layer_interval=2, use_sliding_window=True, sliding_window=8))
    assert_matches(Ranks(tmp_path, tp=2), oracle, [prompt(40)])


def test_every_link_leads_to_a_page_and_a_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text() if anchor else "")
            anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            assert anchor in {"", *anchors}, f"{page.name}: {path}#{anchor}"


def test_the_index_lists_every_page():
    listed = set(re.findall(r"\]\(([\w/-]+\.md)", (DOCS / "README.md").read_text()))
    assert {str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md")} - listed == {"README.md"}


def test_the_protocol_version_is_the_documented_one():
    assert f"is at version {PROTOCOL_VERSION}," in (DOCS / "reference/commands.md").read_text()


def test_every_module_that_a_page_says_to_run_exists():
    for page in PAGES:
        for module in re.findall(r"python -m ((?:bench|tests|transfer_backends)\.[\w.]+)", page.read_text()):
            path = ROOT / module.replace(".", "/")
            assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), f"{page.name}: {module}"


def test_every_page_that_the_code_names_exists():
    for file in source_files():
        for page in re.findall(r"docs/[\w/-]+\.md", file.read_text()):
            assert (ROOT / page).exists(), f"{file.name}: {page}"


@pytest.mark.parametrize("page", PAGES_ON_THE_CODE, ids=lambda page: page.stem)
def test_every_path_and_code_name_on_a_page_exists(page):
    missing = []
    for line in lines_on_our_code(page):
        for span in code_spans(line):
            if PATH.fullmatch(span):
                exists = (ROOT / span).exists()
            else:
                exists = not CODE_NAME.fullmatch(span) or span in known_names()
            if not exists:
                missing.append(span)
    assert not missing


@pytest.mark.parametrize("page", ["request-path", "scheduler"])
def test_a_table_of_files_names_only_what_each_file_defines(page):
    text = (DOCS / f"internals/{page}.md").read_text()
    rows = re.findall(r"\| `([\w/]+\.py)` \| (`[^|]*`) \|", text)
    assert rows
    for file, names in rows:
        assert set(code_spans(names)) <= names_defined_in(ROOT / file), file


def lines_on_our_code(page):
    """A page's lines, without its code blocks, and without the glossary's two columns for SGLang and vLLM."""
    lines = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL).splitlines()
    if page.name == "glossary.md":
        return ["|".join(line.split("|")[:3]) for line in lines]
    return lines


def code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def source_files():
    return [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*.py")]


@functools.cache
def known_names():
    """What a page may put in backticks: a definition, or a word that the code has as a string."""
    names = {*SOURCE_FOLDERS, *NOT_OUR_CODE}
    for file in [*source_files(), *TEST_HELPERS]:
        names |= names_defined_in(file)
        names.update(re.findall(r'"([\w.]+)"', file.read_text()))
    return names


def names_defined_in(file):
    """A module's classes, functions and constants. A class's members are there both bare and as `Class.member`."""
    tree = ast.parse(file.read_text())
    names = set(names_in(tree.body))
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            for member in names_in(node.body):
                names |= {member, f"{node.name}.{member}"}
    return names


def names_in(statements):
    for statement in statements:
        match statement:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                yield name
