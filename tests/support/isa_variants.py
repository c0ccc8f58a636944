"""Parameters for tests of the C++ kernels, one for each instruction set."""

from pdserve.kernels.cpu import library
from tests.support.needs import cases


def variants(*names):
    """One that this processor lacks must first be compiled for its vectors, so only `make test-all` runs that."""
    runnable = library.runnable_variants()
    return cases(*(name for name in names if name in runnable), rest=[name for name in names if name not in runnable])
