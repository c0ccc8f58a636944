"""Prints what the check runs on, and fails if something that the other parts need is missing."""

import argparse
import importlib
import importlib.util
import platform
import shutil
import sys
from importlib.metadata import version

import torch
from packaging.version import Version

import transfer_backends
from pdserve.kernels.cpu import library
from transfer_backends import copying

SERVER_MODULES = ("pdserve.cli", "pdserve.api.app", "pdserve.engine.offline", "router.app", "llguidance", "uvicorn")


def main(rehearse: bool) -> None:
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers", "numpy"))
    print(f"- Python {platform.python_version()}, {packages}")
    print("- Programs:", ", ".join(f"{name} {'found' if shutil.which(name) else 'MISSING'}" for name in ("cc", "nvcc")))
    for module in SERVER_MODULES:
        importlib.import_module(module)
    if "cuda_ipc" not in transfer_backends.names():
        sys.exit("error: the transfer backends are not registered. Install pdserve, or run this from the offline kit.")
    print("- Transfer backends:", ", ".join(transfer_backends.names()))
    if copying.MISSING:
        sys.exit(f"error: {copying.MISSING}")
    print("- CPU kernels:", ", ".join(library.runnable_variants()))
    if importlib.util.find_spec("flashinfer"):
        importlib.import_module("pdserve.kernels.cuda.flashinfer")
        print(f"- FlashInfer {version('flashinfer-python')} imports")

    if rehearse:
        if Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"):
            sys.exit("error: Triton 3.6's interpreter needs numpy below 2.4. Install that to rehearse; a GPU does not.")
        return
    if not torch.cuda.is_available():
        sys.exit("error: this needs an NVIDIA GPU, and a CUDA build of torch. Without one, pass --rehearse.")
    free, total = torch.cuda.mem_get_info()
    print(f"- {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, {free >> 30} of {total >> 30} GiB free")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    main(parser.parse_args().rehearse)
