"""Builds the CPU kernels, once for each instruction set, and the backends' copy loop. The rest is in pyproject.toml."""

import copy
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("pdserve/kernels/cpu/csrc")
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-wrapv", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
FORMS = {"portable": ["-DLANES=4"]}
if platform.machine() == "x86_64":
    FORMS["avx2"] = ["-DLANES=8", "-mavx2", "-mfma", "-mf16c"]
    FORMS["avx512"] = ["-DLANES=16", "-mavx512f", "-mavx512bw", "-mfma", "-mf16c"]
    FORMS["avx512bf16"] = [*FORMS["avx512"], "-mavx512bf16", "-DPAIRS"]
    FORMS["amx"] = [*FORMS["avx512bf16"], "-mavx512dq", "-mprfchw", "-DMATRIX"]


class SideBySide(build_ext):
    """The forms share a source file, so each needs its own folder for objects."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True  # on every core. An editable install ignores `options`.

    def build_extension(self, ext: Extension) -> None:
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(own, ext)


def library(name: str, source: Path, flags: list[str]) -> Extension:
    return Extension(
        name,
        sources=[str(source)],
        depends=sorted(map(str, source.parent.glob("*.h"))),
        extra_compile_args=[*FLAGS, *flags, "-pthread"],
        extra_link_args=["-pthread"],
        py_limited_api=True,
        optional=True,  # without a compiler, workers run the Python twins and say so
    )


if __name__ == "__main__":
    kernels = [library(f"pdserve.kernels.cpu._{name}", SOURCES / "kernels.cpp", flags) for name, flags in FORMS.items()]
    setup(
        ext_modules=[*kernels, library("transfer_backends._copy", Path("transfer_backends/copy.cpp"), [])],
        cmdclass={"build_ext": SideBySide},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
