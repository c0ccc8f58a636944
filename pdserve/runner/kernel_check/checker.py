"""What all the checks share: random inputs, the comparison with its tolerances, and naming the kernel that fails."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import is_dataclass
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from pdserve.errors import StartupError, one_line
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import Kernels
from pdserve.kernels.reference.kernels import ReferenceKernels
from pdserve.kernels.reference.quantized import round_inputs
from pdserve.kernels.weights import Norm, PackedWeight
from pdserve.runner.kernel_check.batches import PADDING, CheckSizes, CheckStep, Sequences, make_step
from pdserve.state.layout import pages_for

TOLERANCES = {
    torch.float32: 1e-3,
    torch.float16: 1e-2,
    torch.bfloat16: 3e-2,
    torch.int8: 3e-2,
    torch.float8_e4m3fn: 1e-1,
}
"""The error that a row may have, relative to its length, by the coarsest type that it was computed or stored in.

The reference computes in float32. One rounding to bfloat16 costs about 0.002, and a kernel may round several times.
"""

ELEMENT_SLACK = 4
"""One number may be this many tolerances off, relative to its neighbours. It catches a wrong edge of a wide row."""


class KernelChecker:
    """Holds the kernel set under test and its reference, makes inputs for them, and compares their results."""

    def __init__(
        self, kernels: Kernels, dtype: torch.dtype, pool_dtype: torch.dtype, page_size: int, sizes: CheckSizes
    ) -> None:
        self.kernels = kernels
        self.reference = ReferenceKernels(device=kernels.device)
        self.device = kernels.device
        self.page_size = page_size
        self.sizes = sizes
        self.errors: dict[str, float] = {}  # for each kernel, its largest as a fraction of the tolerance
        # Queries meet an FP8 pool in 16 bits, and the reference reads the same FP8 numbers.
        self._tolerance = max(TOLERANCES[dtype], TOLERANCES[torch.float16 if pool_dtype.itemsize == 1 else pool_dtype])
        self.result_device = torch.device("meta")  # of the rows that the model gets back from the checks
        self._results: dict[Hashable, Any] = {}
        self._generator = torch.Generator(self.device)
        self._kernel_name = ""

    def run_once(self, kernel_name: str, arguments: tuple[Any, ...], check: Callable[[], Tensor | None]) -> Any:
        """Runs the check, unless it has run for such arguments. The result is a row of the kernel's shape and type."""
        key = kernel_name, _signature(arguments)
        if key not in self._results:
            self._kernel_name = kernel_name_for(kernel_name, arguments)
            self._generator.manual_seed(0)
            try:
                result = check()
            except (StartupError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # Triton, FlashInfer and the driver have no common kind of error
                raise self.failure(f"failed ({type(error).__name__}: {one_line(error)})") from error
            self._results[key] = None if result is None else torch.zeros_like(result[:1], device=self.result_device)
        return self._results[key]

    def failure(self, problem: str) -> StartupError:
        """The error for the kernel that is being checked, with a way around it."""
        if self._kernel_name.startswith("transfer."):
            owner = "triton"
            way_out = "`pdserve serve` does not use it"
        else:
            owner = self.kernels.name
            way_out = f"start with --attention-backend {'triton' if owner == 'flashinfer' else 'reference'}"
        return StartupError(
            f"the {owner} kernel `{self._kernel_name}` {problem} in the start-up check on {self.device}. "
            f"Please report this with the GPU's name and the versions of torch and Triton. Meanwhile, {way_out}."
        )

    def compare(self, actual: Tensor, expected: Tensor, case: object, stored_as: torch.dtype = torch.float32) -> None:
        """Both have rows along their last dimension. `stored_as` is a narrower type that `actual` went through."""
        self._compare_shapes(actual, expected, case)
        tolerance = max(self._tolerance, TOLERANCES[stored_as])
        error = relative_error(actual.flatten(0, -2), expected.flatten(0, -2))
        if not error <= tolerance:
            raise self.failure(f"differs from its reference by {error:.2g}, where {tolerance:g} is allowed, on {case}")
        self._record(error / tolerance)

    def compare_exactly(self, actual: Tensor, expected: Tensor, case: object) -> None:
        self._compare_shapes(actual, expected, case)
        if wrong := int((actual != expected).sum()):
            raise self.failure(f"differs from its reference in {wrong} of {expected.numel()} results on {case}")
        self._record(0.0)

    def compare_by_rows(
        self,
        kernel: Callable[[int], Tensor],
        expected: Tensor,
        counts: list[int],
        stored_as: torch.dtype = torch.float32,
    ) -> Tensor:
        """For a kernel that treats each row alone. `kernel` computes that many of the first rows of `expected`."""
        for count in counts:
            actual = kernel(count)
            case = f"{count} rows of width {expected.shape[1]}"
            self._compare_shapes(actual, expected[:count], case)
            too_large = expected.abs() > torch.finfo(actual.dtype).max  # for which the weights are to blame
            completed = torch.cat([actual.float(), expected[count:]])  # the other rows say what size is typical
            self.compare(completed, expected.masked_fill(too_large, torch.nan), case, stored_as)
        return actual

    def random(self, *shape: int, dtype: torch.dtype = torch.float32, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device).mul_(scale).to(dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, device=self.device).to(dtype)

    def like(self, tensor: Tensor, rows: int | None = None, scale: float = 1.0) -> Tensor:
        """Random numbers of its type and shape, or with this many rows."""
        first = len(tensor) if rows is None else rows
        return self.random(first, *tensor.shape[1:], dtype=tensor.dtype, scale=scale)

    def inputs_like(self, x: Tensor, rows: int, packed: PackedWeight) -> Tensor:
        """Random rows for a matmul with this weight. They are rounded already, so that no tie is left to break."""
        numbers = self.like(x, rows)
        rounded = (
            numbers.to(packed.weight.dtype) if packed.scheme is None else round_inputs(numbers, packed.input_rounding)
        )
        return rounded.to(x.dtype)

    def like_or_none(self, tensor: Tensor | None, rows: int | None = None) -> Tensor | None:
        return None if tensor is None else self.like(tensor, rows)

    def norm_like(self, norm: Norm) -> Norm:
        return Norm(self.like(norm.weight), norm.eps, self.like_or_none(norm.bias), norm.center)

    def rotation_like(self, cos_sin: Tensor, rows: int) -> Tensor:
        angles = self.random(rows, cos_sin.shape[1] // 2, scale=3.0)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def quarter_turns_like(self, cos_sin: Tensor, rows: int) -> Tensor:
        """A rotation that keeps whole numbers whole."""
        angles = self.integers(0, 4, rows, cos_sin.shape[1] // 2) * (torch.pi / 2)
        return torch.cat([angles.cos(), angles.sin()], dim=1).round()

    def selection(self, step: CheckStep, top_k: int, tokens_per_key: int = 1) -> Tensor:
        """For each row, random keys of those that it sees in rising order, and then -1s. Padding selects nothing."""
        counts = (step.unpadded.positions[:, None] + 1) // tokens_per_key
        width = max(top_k, step.max_seq_len)
        is_later = torch.arange(width, device=self.device) >= counts
        scores = self.random(len(counts), width).masked_fill(is_later, -torch.inf)
        chosen = scores.topk(top_k).indices.sort().values
        topk_indices = torch.full((step.rows, top_k), -1.0, device=self.device)
        topk_indices[: len(counts)] = chosen.masked_fill(chosen >= counts, -1)
        return topk_indices

    @property
    def pool_pages(self) -> int:
        """Enough for the longest sequence of any step of attention, and for the new tokens of any."""
        steps = self.sizes.attention
        max_seq_len = max(length for sequences in steps for _, length in sequences)
        most_new = max(sum(new for new, _ in sequences) for sequences in steps)
        return pages_for(max(max_seq_len, most_new), self.page_size) + 1

    def steps(self, batches: tuple[Sequences, ...], drafts: bool = False) -> Iterator[CheckStep]:
        """The kernel set has planned each step by the time that it is yielded."""
        for sequences in batches:
            step = make_step(sequences, self.page_size, self.pool_pages, self.device, drafts=drafts)
            self.kernels.plan(step.host_batch, step.max_seq_len, graph=step.is_graph)
            yield step

    def writing_step(self, kv_cache: Tensor) -> tuple[CheckStep, Tensor]:
        """A step with padding, and a random KV cache like this one that has room for its tokens and no more."""
        rows = self.sizes.rows[-1]
        pages = pages_for(rows, self.page_size) + 1
        return make_step([(rows, rows), PADDING], self.page_size, pages, self.device), self.like(kv_cache, pages)

    def _compare_shapes(self, actual: Tensor, expected: Tensor, case: object) -> None:
        if actual.shape != expected.shape:
            raise self.failure(f"gives the shape {tuple(actual.shape)}, not {tuple(expected.shape)}, on {case}")

    def _record(self, fraction: float) -> None:
        self.errors[self._kernel_name] = max(fraction, self.errors.get(self._kernel_name, 0.0))


class CheckGroup:
    """A group of checks. Their tensor arguments, other than weights, are examples: only shapes and types count."""

    def __init__(self, checker: KernelChecker) -> None:
        self.checker = checker


Check = TypeVar("Check", bound=Callable[..., Any])


def checks(kernel_name: str) -> Callable[[Check], Check]:
    """Marks a method of `CheckGroup` as this kernel's check, to be run once for each set of shapes."""

    def decorate(method: Check) -> Check:
        @wraps(method)
        def run(self: CheckGroup, *arguments: Any, **keywords: Any) -> Any:
            given = (*arguments, *keywords.values())
            return self.checker.run_once(kernel_name, given, lambda: method(self, *arguments, **keywords))

        return cast(Check, run)

    return decorate


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest error of a row relative to its length, or of a number relative to its neighbours.

    Rounding errors follow the size of a sum's terms, which may cancel. So a short row is measured against the median
    row, and a number against its row and column. Where the reference is not finite, a weight is at fault, not a kernel.
    """
    valid = expected.isfinite()
    expected = torch.where(valid, expected, 0.0)
    errors = torch.where(valid, actual.float() - expected, 0.0).abs_()
    row_sizes = expected.square().mean(1, keepdim=True).sqrt()
    row_sizes = row_sizes.clamp(min=row_sizes.median()).clamp(min=1e-20)
    of_rows = errors.square().mean(1, keepdim=True).sqrt() / row_sizes
    of_numbers = errors / torch.maximum(row_sizes, expected.abs().amax(0, keepdim=True))
    return float(torch.maximum(of_rows.max(), of_numbers.max() / ELEMENT_SLACK))


def kernel_name_for(kernel_name: str, arguments: tuple[Any, ...]) -> str:
    """A kernel's name, with the format of the first quantized weight that it is given, since that is other code."""
    for argument in arguments:
        if isinstance(argument, PackedWeight) and argument.scheme is not None:
            return f"{kernel_name}.{argument.scheme.value_type.name.lower()}"
    return kernel_name


def first_rows(tensor: Tensor | None, count: int) -> Tensor | None:
    """A copy, since a kernel may overwrite a residual."""
    return None if tensor is None else tensor[:count].clone()


def typical_size(values: Tensor) -> Tensor:
    """A residual of this size neither hides the result that it is added to, nor is hidden by it."""
    return values.nan_to_num(0.0, 0.0, 0.0).abs().mean()


def for_reference(kv_cache: Tensor) -> Tensor:
    """The same numbers, in a type that torch can index on any device."""
    return kv_cache.half() if kv_cache.itemsize == 1 else kv_cache


def upcast(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


def _signature(value: Any) -> Hashable:
    """What chooses a kernel's code: shapes, types, counts and switches, but no float's value."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, ForwardBatch | float):
        return type(value).__name__
    if isinstance(value, tuple):
        return tuple(map(_signature, value))
    if is_dataclass(value):
        return tuple(map(_signature, vars(value).values()))
    return cast(Hashable, value)
