"""Builds the CPU kernels, once for each instruction set, and the backends' copy loop. The rest is in pyproject.toml."""

import copy
import os
import platform
import subprocess
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("pdserve/kernels/cpu/csrc")
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-wrapv", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
ISA_VARIANTS = {"portable": ["-DLANES=4"]}
if platform.machine() == "x86_64":
    ISA_VARIANTS["avx2"] = ["-DLANES=8", "-mavx2", "-mfma", "-mf16c"]
    ISA_VARIANTS["avx512"] = ["-DLANES=16", "-mavx512f", "-mavx512bw", "-mfma", "-mf16c"]
    ISA_VARIANTS["avx512bf16"] = [*ISA_VARIANTS["avx512"], "-mavx512bf16", "-mavx512dq", "-DPAIRS"]
    ISA_VARIANTS["amx"] = [*ISA_VARIANTS["avx512bf16"], "-mprfchw", "-DMATRIX"]

CPU_FEATURES = {"-mavx2": "avx2", "-mavx512bw": "avx512bw", "-mavx512bf16": "avx512_bf16", "-DMATRIX": "amx_bf16"}
"""For the flag that sets each variant apart, the name of its instruction set in /proc/cpuinfo."""


def runs_here(flags: list[str]) -> bool:
    """Whether this processor has every instruction set that these compiler flags turn on."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    return all(CPU_FEATURES[flag] in features for flag in flags if flag in CPU_FEATURES)


def variants_to_build() -> dict[str, list[str]]:
    """All of them, or with PDSERVE_BUILD_KERNELS=host only those that this processor can run."""
    if os.environ.get("PDSERVE_BUILD_KERNELS") != "host":
        return ISA_VARIANTS
    return {name: flags for name, flags in ISA_VARIANTS.items() if runs_here(flags)}


def assembles_avx_vnni(compiler: list[str]) -> bool:
    """Whether this compiler's assembler knows the 256-bit dot product of csrc/int8_dot.h. binutils does from 2.36."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*compiler, "-c", "-x", "assembler", "-", "-o", str(Path(folder, "probe.o"))]
        try:
            done = subprocess.run(command, input=b"{vex} vpdpbusd %ymm0, %ymm1, %ymm2\n", capture_output=True)
        except OSError:  # there is no compiler, which the build itself reports
            return False
    return done.returncode == 0


class SideBySide(build_ext):
    """The variants share a source file, so each needs its own folder for objects."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True  # on every core. An editable install ignores `options`.

    def build_extension(self, ext: Extension) -> None:
        if "-mavx2" in ext.extra_compile_args and not assembles_avx_vnni(self.compiler.compiler_so):
            ext.define_macros.append(("NO_AVX_VNNI", None))
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(own, ext)


def library(name: str, source: Path, flags: list[str]) -> Extension:
    """A shared library that is loaded with ctypes, and so depends on no version of Python or torch."""
    return Extension(
        name,
        sources=[str(source)],
        depends=sorted(map(str, source.parent.glob("*.h"))),
        extra_compile_args=[*FLAGS, *flags, "-pthread"],
        extra_link_args=["-pthread"],
        py_limited_api=True,
        optional=True,  # without a compiler, workers run the reference kernels and say so
    )


if __name__ == "__main__":
    kernels = [
        library(f"pdserve.kernels.cpu._{name}", SOURCES / "kernels.cpp", flags)
        for name, flags in variants_to_build().items()
    ]
    setup(
        ext_modules=[*kernels, library("transfer_backends._copy", Path("transfer_backends/copy.cpp"), [])],
        cmdclass={"build_ext": SideBySide},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
