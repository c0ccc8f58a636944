"""The inline assembly of csrc/int8_dot.h, under assemblers and flags other than this machine's own."""

import platform
import shutil
import subprocess

import pytest
from setuptools import Distribution

from setup import FLAGS, ISA_VARIANTS, SOURCES, SideBySide, library
from tests.support.needs import need

USES_THE_DOT_PRODUCT = """
#include "host.h"
#include "int8_dot.h"

void add(bool native, Ints* sums, const Bytes* bytes) {
  with_int8_dot(native, [&](auto NATIVE) {
    auto sum = Int8Sum<NATIVE(), false, false>::start(*sums);
    sum.add(bytes[0], bytes[1]);
    *sums = sum.total(*sums);
  });
}
"""

OLD_ASSEMBLER = """#!/bin/sh
for last; do :; done
source=$(cat "$last")  # a file, or - for the standard input
case "$source" in *"{vex} vpdpbusd"*) exit 1;; esac
echo "$source" | %s "$@"
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 is built only on x86-64")
@pytest.mark.parametrize("is_old", [True, pytest.param(False, marks=pytest.mark.matrix)])
def test_an_assembler_without_avx_vnni_still_builds_the_avx2_kernels(monkeypatch, tmp_path, is_old):
    if is_old:
        (tmp_path / "as").write_text(OLD_ASSEMBLER % shutil.which("as"))
        (tmp_path / "as").chmod(0o755)
        monkeypatch.setenv("COMPILER_PATH", str(tmp_path))
    (tmp_path / "dot.cpp").write_text(USES_THE_DOT_PRODUCT)
    extension = library("dot", tmp_path / "dot.cpp", [*ISA_VARIANTS["avx2"], f"-I{SOURCES}"])
    build = SideBySide(Distribution({"ext_modules": [extension]}))
    build.build_lib = build.build_temp = str(tmp_path)
    build.ensure_finalized()
    build.run()
    assert (tmp_path / "dot.abi3.so").exists()
    assert is_old or b"vpdpbusd" in subprocess.check_output(["objdump", "-d", tmp_path / "dot.abi3.so"])


@pytest.mark.matrix
def test_the_arm_dot_product_leaves_the_assembler_the_instructions_that_the_flags_allow(tmp_path):
    need(shutil.which("aarch64-linux-gnu-g++"), "g++-aarch64-linux-gnu")
    source = tmp_path / "dot.cpp"
    source.write_text(USES_THE_DOT_PRODUCT + 'void later() { asm volatile("ptrue p0.b"); }')  # SVE
    flags = [*FLAGS, *ISA_VARIANTS["portable"], "-mcpu=neoverse-v1", "-fno-toplevel-reorder", f"-I{SOURCES}"]
    subprocess.run(["aarch64-linux-gnu-g++", *flags, "-c", source, "-o", tmp_path / "dot.o"], check=True)
