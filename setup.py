"""Builds the CPU kernels, once for each vector width. The rest is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("pdserve/kernels/cpu/csrc")
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-wrapv", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
FORMS = {"portable": ["-DLANES=4"]}
if platform.machine() == "x86_64":
    FORMS["avx2"] = ["-DLANES=8", "-mavx2", "-mfma", "-mf16c"]
    FORMS["avx512"] = ["-DLANES=16", "-mavx512f", "-mfma", "-mf16c"]

if __name__ == "__main__":
    setup(
        ext_modules=[
            Extension(
                f"pdserve.kernels.cpu._{name}",
                sources=[str(SOURCES / "kernels.cpp")],
                depends=sorted(map(str, SOURCES.glob("*.h"))),
                extra_compile_args=[*FLAGS, *flags, "-pthread"],
                extra_link_args=["-pthread"],
                py_limited_api=True,
                optional=True,  # without a compiler, workers run the torch twins and say so
            )
            for name, flags in FORMS.items()
        ],
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
