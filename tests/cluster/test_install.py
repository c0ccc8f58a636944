"""pdserve installed outside its checkout. Dependencies are borrowed from this environment, to save their download."""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.cluster import answer, body
from tests.support.needs import need

ROOT = Path(__file__).parents[2]


@pytest.mark.matrix
@pytest.mark.parametrize("origin", ["no compiler", "wheel", "git"])
def test_an_installed_pdserve_serves(tmp_path, servers, tiny, colocated, origin, monkeypatch):
    source, home = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "__pycache__"))
    if origin == "wheel":  # by way of a source distribution, which must therefore be complete
        subprocess.run([sys.executable, "-m", "build", source], check=True)
        (target,) = source.glob("dist/*.whl")
    elif origin == "git":
        need(shutil.which("git"), "git")
        for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm test"):
            subprocess.run(["git", "-C", source, *words.split()], check=True)
        target = f"git+file://{source}"
    else:
        target = source
        monkeypatch.setenv("CC", "/absent/cc")
        monkeypatch.setenv("CXX", "/absent/c++")
    venv.create(home, with_pip=True)
    subprocess.run([home / "bin/pip", "install", "--no-deps", target], check=True)
    shutil.rmtree(source)
    # A path in a .pth file is not searched for more .pth files, so the checkout stays out of sight.
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    up, request = servers.start("up", model=tiny, launcher=[home / "bin/pdserve"], cwd=tmp_path).wait(), body("hello")
    if origin == "no compiler":
        assert up.generate(request)["output_ids"] == colocated.generate(request)["output_ids"]
        assert "Using the plain torch kernels" in up.log
    else:
        assert answer(up.generate(request)) == answer(colocated.generate(request))
        assert "on cpu (" in up.log


def test_the_demo_answers_and_shows_where_the_time_went():
    done = subprocess.run([sys.executable, ROOT / "examples/demo.py"], capture_output=True, text=True, check=True)
    assert "scatter" in done.stdout
    assert [line.split()[0] for line in done.stdout.strip().splitlines()[-4:]] == [
        "queue",
        "prefill",
        "transfer",
        "decode",
    ]
    assert "944,640 bytes over shm" in done.stdout
