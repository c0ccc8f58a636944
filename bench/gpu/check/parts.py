"""The parts of the check. Those that say most about whether pdserve works on this GPU come first."""

from dataclasses import dataclass

KERNEL_TESTS = "tests/pdserve/kernels/cuda"
QUANTIZED_TESTS = f"{KERNEL_TESTS}/test_quantized.py"
BLOCK_FP8_TESTS = f"{KERNEL_TESTS}/test_quantized_blocks.py"
FLASHINFER_TESTS = f"{KERNEL_TESTS}/test_flashinfer.py"
START_UP_TESTS = "tests/pdserve/runner/test_kernel_check.py"
SPECULATION_TESTS = "tests/pdserve/runner/test_verification_graphs.py"
REAL_SHAPE_TESTS = "tests/pdserve/runner/test_real_shapes.py"


@dataclass(frozen=True)
class PytestRun:
    """A run of pytest. Each test's result is saved, and a run that was stopped goes on with the rest."""

    paths: tuple[str, ...]
    selection: str = ""  # pytest's -k
    processes: int = 12  # at most. Most of the time goes to compiling, on the host's cores.
    seconds_per_test: int = 240


@dataclass(frozen=True)
class ModuleRun:
    """A module to run with its arguments. What it prints goes into the report."""

    command: tuple[str, ...]


@dataclass(frozen=True)
class CheckPart:
    name: str
    description: str
    on_gpu: PytestRun | ModuleRun | None
    rehearsed: PytestRun | ModuleRun | None  # on the CPU, in its place
    seconds: int = 900  # after which the part counts as hung


def _figures(*names: str, rehearse: bool = False) -> ModuleRun:
    return ModuleRun(("bench.gpu", "--only", *names, *["--rehearse"] * rehearse))


_KERNEL_FILES = tuple(f"{KERNEL_TESTS}/test_{kind}.py" for kind in ("dense", "moe", "mla", "compressed", "ssm"))
_TRANSFER_FILES = (
    f"{KERNEL_TESTS}/test_transfer.py",
    "tests/transfer_backends/test_cuda.py",
    "tests/pdserve/runner/test_devices.py",
)

PARTS = [
    CheckPart(
        "environment",
        "Versions, imports, the transfer backends and the compiled libraries",
        ModuleRun(("bench.gpu.check.environment",)),
        ModuleRun(("bench.gpu.check.environment", "--rehearse")),
        seconds=180,
    ),
    CheckPart(
        "start-up",
        "The start-up check of the Triton kernels, on the shapes of published models",
        PytestRun((REAL_SHAPE_TESTS,), "triton", processes=6),
        PytestRun((REAL_SHAPE_TESTS,), "triton"),
    ),
    CheckPart(
        "models",
        "Small models of each family against transformers, with CUDA graphs and overlapped steps",
        PytestRun(("tests/pdserve/runner/test_cuda_graphs.py",)),
        PytestRun(("tests/pdserve/runner/test_cuda_graphs.py",), "equals_transformers"),
    ),
    CheckPart(
        "cluster",
        "Prefill and decode workers that hand GPU memory over, and ranks that compute together",
        PytestRun(("tests/cluster/test_gpu.py",), processes=6, seconds_per_test=400),
        PytestRun(("tests/cluster/test_gpu.py",)),
    ),
    CheckPart(
        "speed",
        "Prefill and decode of an 8B Llama on the Triton kernels, against the GPU's peaks",
        _figures("triton"),
        _figures("triton", rehearse=True),
        seconds=400,
    ),
    CheckPart(
        "speculation",
        "Drafts from each proposer against plain decoding, with CUDA graphs and overlapped steps",
        PytestRun((SPECULATION_TESTS,)),
        PytestRun((SPECULATION_TESTS,)),
    ),
    CheckPart(
        "speculation-speed",
        "A step of an 8B Llama that verifies drafts, against one that decodes",
        _figures("verification"),
        _figures("verification", rehearse=True),
        seconds=400,
    ),
    CheckPart(
        "kernels",
        "Each Triton kernel against its reference, at the edges of its tiles",
        PytestRun(_KERNEL_FILES),
        PytestRun(_KERNEL_FILES),
    ),
    CheckPart(
        "quantized",
        "The kernels for each quantized format against their references, and the start-up check of such models",
        PytestRun((QUANTIZED_TESTS, BLOCK_FP8_TESTS, REAL_SHAPE_TESTS), "quantized and not flashinfer", processes=6),
        PytestRun((QUANTIZED_TESTS, BLOCK_FP8_TESTS, REAL_SHAPE_TESTS), "quantized and not flashinfer"),
    ),
    CheckPart(
        "quantized-speed",
        "The matmuls of each quantized format, against the 16-bit ones, the libraries' and memory bandwidth",
        _figures("quantized"),
        _figures("quantized", rehearse=True),
        seconds=600,
    ),
    CheckPart(
        "transfer",
        "The transfer kernels, and the conformance of the backends on GPU memory",
        PytestRun(_TRANSFER_FILES, processes=6),
        PytestRun(_TRANSFER_FILES),
    ),
    CheckPart(
        "hand-over",
        "The time from prefill's last layer to decode's first step",
        _figures("handover"),
        _figures("handover", rehearse=True),
        seconds=450,
    ),
    CheckPart(
        "flashinfer",
        "The FlashInfer kernel set, which first builds its kernels with nvcc",
        PytestRun(
            (FLASHINFER_TESTS, BLOCK_FP8_TESTS, REAL_SHAPE_TESTS, START_UP_TESTS),
            "flashinfer",
            processes=4,
            seconds_per_test=900,
        ),
        None,
        seconds=2400,
    ),
    CheckPart(
        "flashinfer-speed",
        "The same speeds on FlashInfer's kernels, and our attention and block FP8 against theirs",
        _figures("flashinfer", "flashinfer-verification", "attention", "flashinfer-fp8"),
        None,
    ),
    CheckPart(
        "wrong-kernels",
        "The start-up check passes each family and type, and names kernels that were broken on purpose",
        PytestRun((START_UP_TESTS,), "not flashinfer"),
        PytestRun((START_UP_TESTS,), "not flashinfer"),
    ),
    CheckPart(
        "compile",
        "Every kernel compiles with this Triton. Only a rehearsal needs it.",
        None,
        PytestRun((f"{KERNEL_TESTS}/test_compiling.py",)),
    ),
]
