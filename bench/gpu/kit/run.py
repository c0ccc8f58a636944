"""Runs pdserve's GPU check from this offline kit: `python3 run.py --help`.

It unpacks the kit under ~/.cache/pdserve, and changes neither the kit nor the machine's Python.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

KIT = Path(__file__).resolve().parent
VERSION = 1


def main() -> None:
    manifest = json.loads((KIT / "kit.json").read_text())
    if manifest["version"] != VERSION:
        sys.exit(f"error: this is a kit of version {manifest['version']}, not {VERSION}. Make it again.")
    running = f"{sys.version_info.major}.{sys.version_info.minor}"
    if running != manifest["python"]:
        sys.exit(
            f"error: this kit is for Python {manifest['python']}, and this is {running}. "
            f"Make it again with: make offline-kit KIT_PYTHON={running}"
        )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pdserve", "offline-kit")
    source_digest = hashlib.sha256((KIT / "source.zip").read_bytes()).hexdigest()[:16]
    packages = filled_once(cache / f"packages-{manifest['wheels_digest']}", install_wheels)
    source = filled_once(cache / f"source-{source_digest}", zipfile.ZipFile(KIT / "source.zip").extractall)

    variables = dict(os.environ)
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # every worker would compile the packages again
    variables["PYTHONSAFEPATH"] = "1"  # a checkout in the current folder must not take the kit's place
    for name, folders in (("PYTHONPATH", [source, packages]), ("PATH", [packages / "bin"])):
        variables[name] = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))
    os.execve(sys.executable, [sys.executable, "-m", "bench.gpu.check", *sys.argv[1:]], variables)


def filled_once(folder: Path, fill: Callable[[Path], None]) -> Path:
    """The folder appears only when it is whole."""
    if not folder.exists():
        draft = folder.with_name(f"{folder.name}.new")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        fill(draft)
        draft.rename(folder)
    return folder


def install_wheels(folder: Path) -> None:
    install = [sys.executable, "-m", "pip", "--isolated", "install", "--quiet", "--disable-pip-version-check"]
    install += ["--no-index", "--no-deps", "--no-compile", f"--target={folder}"]
    done = subprocess.run([*install, *sorted((KIT / "wheels").glob("*.whl"))], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"error: pip could not unpack the kit's wheels:\n{done.stderr}")


if __name__ == "__main__":
    main()
