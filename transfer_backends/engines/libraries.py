"""Imports an engine's library, or says what to install."""

import importlib
import re
from types import ModuleType

from transfer_backends.interface import TransferError

DEBIAN = {"libibverbs": "libibverbs1", "libnuma": "libnuma1", "libcurl": "libcurl4", "libmlx5": "ibverbs-providers"}


def require(extra: str, *modules: str) -> ModuleType:
    """Import the first of these modules that is installed. `extra` is the pip extra that a TransferError names."""
    for module in modules:
        try:
            return importlib.import_module(module)
        except (ImportError, OSError) as error:
            if isinstance(error, ModuleNotFoundError) and error.name == module.partition(".")[0]:
                continue
            missing = re.search(r"(lib[\w+-]+)\.so[\d.]*: cannot open", str(error))
            if missing and missing[1] in DEBIAN:
                remedy = f"Install the system package {DEBIAN[missing[1]]}"
            elif missing and missing[1].startswith("libcuda"):
                remedy = f"This build needs CUDA. Uninstall it, and run: pip install 'pdserve[{extra}]'"
            else:
                remedy = f"Reinstall it with: pip install 'pdserve[{extra}]'"
            raise TransferError(f"{module} does not load ({error}). {remedy}") from error
    raise TransferError(f"its library is not installed. Run: pip install 'pdserve[{extra}]'")
