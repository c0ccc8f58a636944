"""Packs the source, its compiled libraries, and the wheels that a machine with torch and transformers lacks."""

import argparse
import configparser
import hashlib
import io
import json
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path
from typing import Any

import pdserve

ROOT = Path(__file__).parents[3]
VERSION = 1
MOST_BYTES = 60 << 20

SOURCE_FOLDERS = ("bench", "pdserve", "router", "tests", "transfer_backends")
LIBRARIES = ("pdserve/kernels/cpu/_portable.abi3.so", "transfer_backends/_copy.abi3.so")
PLATFORMS = ("manylinux2014_x86_64", "manylinux_2_28_x86_64", "manylinux_2_31_x86_64")

# The machine has torch and transformers, and so what they depend on.
ON_THE_MACHINE = {
    "torch",
    "transformers",
    "huggingface-hub",
    "jinja2",
    "numpy",
    "pyyaml",
    "regex",
    "safetensors",
    "tokenizers",
}
FOR_THE_TESTS = ("httpx", "hypothesis", "pytest", "pytest-timeout", "pytest-xdist")

# The newer releases of FlashInfer do not fit, and neither do all its dependencies. These are the ones that we reach.
FLASHINFER = "flashinfer-python==0.6.18"
FOR_FLASHINFER = ("apache-tvm-ffi", "click", "einops", "ninja", "nvidia-ml-py", "requests", "tabulate")


def main() -> None:
    parser = argparse.ArgumentParser(prog="offline-kit", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python-version", default="3.12", help="that of the GPU machine (default: %(default)s)")
    options = parser.parse_args()
    folder, manifest_path = options.folder, options.folder / "kit.json"
    if missing := [name for name in LIBRARIES if not (ROOT / name).exists()]:
        parser.error(f"{missing[0]} was not built. Run `make install` with a C++17 compiler.")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

    requirements = wanted_packages(project)
    wanted = [options.python_version, FLASHINFER, *requirements, (ROOT / "constraints.txt").read_text()]
    wheels_digest = hashlib.sha256(json.dumps(wanted).encode()).hexdigest()[:16]
    manifest = {"version": VERSION, "python": options.python_version, "wheels_digest": wheels_digest}
    if not manifest_path.exists() or json.loads(manifest_path.read_text()) != manifest:
        manifest_path.unlink(missing_ok=True)
        download_wheels(requirements, options.python_version, folder / "wheels")
    pack_source(project, folder / "source.zip")
    shutil.copyfile(Path(__file__).with_name("run.py"), folder / "run.py")
    manifest_path.write_text(json.dumps(manifest, indent=1) + "\n")

    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if size >= MOST_BYTES:
        sys.exit(f"error: {folder} takes {size / 2**20:.1f} MiB, and must stay under {MOST_BYTES >> 20}")
    print(f"{folder} takes {size / 2**20:.1f} MiB. On the GPU machine, run: python3 {folder.name}/run.py")


def wanted_packages(project: dict[str, Any]) -> list[str]:
    own = [line for line in project["dependencies"] if re.split(r"[^\w-]", line)[0] not in ON_THE_MACHINE]
    return [*own, *FOR_THE_TESTS, *FOR_FLASHINFER]


def download_wheels(requirements: list[str], python_version: str, folder: Path) -> None:
    for wheel in folder.glob("*.whl"):
        wheel.unlink()
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}"]
    download += [f"--python-version={python_version}", *(f"--platform={platform}" for platform in PLATFORMS)]
    for arguments in ([f"--constraint={ROOT / 'constraints.txt'}", *requirements], ["--no-deps", FLASHINFER]):
        if subprocess.run([*download, *arguments]).returncode:
            sys.exit(f"error: pip could not download the wheels for Python {python_version} on x86-64")


def pack_source(project: dict[str, Any], path: Path) -> None:
    """With the metadata of an installed pdserve, in which the transfer backends are looked up."""
    files = [ROOT / "pyproject.toml", ROOT / "setup.py"]
    files += [file for folder in SOURCE_FOLDERS for file in sorted((ROOT / folder).rglob("*")) if file.is_file()]
    entry_points, text = configparser.ConfigParser(), io.StringIO()
    entry_points.read_dict(project["entry-points"])
    entry_points.write(text)
    name, version = project["name"], pdserve.__version__
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in files:
            if "__pycache__" not in file.parts:
                archive.write(file, file.relative_to(ROOT))
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        archive.writestr(f"{name}-{version}.dist-info/METADATA", metadata)
        archive.writestr(f"{name}-{version}.dist-info/entry_points.txt", text.getvalue())


if __name__ == "__main__":
    main()
