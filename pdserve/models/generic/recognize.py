"""Finds out whether a module of transformers computes what one of our kernels does.

Names prove nothing: one class may be a layer norm or an RMS norm, and one MLP may clamp. So each module is run on
numbers of many sizes, with small stand-ins for its weights, and its result is compared with the kernel's definition.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from pdserve.kernels.reference.kernels import ReferenceKernels
from pdserve.kernels.weights import Activation, Norm

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SWIGLU: functional.silu,
    Activation.GEGLU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.RELU2: lambda x: x.relu().square(),
}
"""The activations that a packed linear layer can apply. A gated one applies its function to the gate."""

ROW_SIZES = torch.logspace(-4, 4, 9)  # the small ones show an epsilon, and the large ones a clamp
TOLERANCE = 1e-5  # of a row's error, relative to its length
STAND_IN_WIDTH = 16

MISMATCH_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, AttributeError)
"""What a module raises if it is not what it is tried as. It then keeps its own code."""


class MLPShape(NamedTuple):
    """An MLP's linear layers, by their names in it, and the activation between them."""

    up: tuple[str, ...]  # whose outputs, side by side, are any gate and then the rest
    down: str
    activation: Activation


class ExpertsShape(NamedTuple):
    """The name of a stack of experts' first projections, and the activation after it."""

    up: str
    transposed: bool  # both stacks are (expert, in_features, out_features)
    activation: Activation


def is_linear(module: nn.Module) -> bool:
    """Whether it is a plain linear layer. A subclass may compute anything."""
    return type(module) in (nn.Linear, Conv1D)


def features(linear: Any) -> tuple[int, int]:
    """A linear layer's out_features and in_features."""
    return (linear.nf, linear.nx) if isinstance(linear, Conv1D) else (linear.out_features, linear.in_features)


def recognize_norm(module: nn.Module) -> Norm | None:
    """The RMS or layer norm that a module with loaded weights is."""
    tensors = module.state_dict()
    weight = tensors.get("weight")
    if weight is None or weight.ndim != 1 or tensors.keys() - {"weight", "bias"} or not _takes(module, 1):
        return None
    x = (random_rows(len(weight)) + ROW_SIZES[:, None]).to(weight.device)
    result = _result_of(module, x[:, None])
    epsilons = [value for name, value in vars(module).items() if "eps" in name and isinstance(value, float)]
    bias = tensors.get("bias")
    for eps, center, offset in product(epsilons, (False, True), (0, 1)):
        norm = Norm(weight + offset, eps, bias, center)
        if agrees(result, ReferenceKernels(device=weight.device).norm(x, norm)[:, None]):
            return norm
    return None


def recognize_embedding(module: nn.Module) -> float | None:
    """The scale of an embedding that only looks up rows and scales them."""
    if not isinstance(module, nn.Embedding) or list(module.state_dict()) != ["weight"] or not _takes(module, 1):
        return None
    rows = random_rows(module.embedding_dim)
    ids = torch.arange(len(rows))[:, None]
    with patched(module, weight=nn.Parameter(rows, requires_grad=False), padding_idx=None):
        result = _result_of(module, ids)
    if result is None or result.shape != rows[ids].shape:
        return None
    scale = float((result[:, 0].double() / rows).mean())
    return scale if agrees(result, rows[ids] * scale) else None


def recognize_mlp(module: nn.Module) -> MLPShape | None:
    """The shape of a module that is down(activation(up(x))), with or without a gate."""
    linears = {name: child for name, child in module.named_children() if is_linear(child)}
    has_other_weights = any(key.partition(".")[0] not in linears for key in module.state_dict())
    if len(linears) not in (2, 3) or has_other_weights or not _takes(module, 1):
        return None

    # Each linear layer notes its input, and gives random numbers.
    inputs: list[tuple[str, Tensor]] = []
    outputs = {
        name: random_rows(features(child)[0], seed)[:, None] for seed, (name, child) in enumerate(linears.items(), 1)
    }

    def stand_in(name: str, x: Tensor) -> Tensor:
        inputs.append((name, x))
        return outputs[name].clone()

    x = random_rows(features(next(iter(linears.values())))[1])[:, None]
    for name, child in linears.items():
        child.forward = partial(stand_in, name)
    result = _result_of(module, x)
    for child in linears.values():
        del child.forward
    if sorted(name for name, _ in inputs) != sorted(linears):
        return None

    *ups, (down, activated) = inputs
    if not agrees(result, outputs[down]) or not all(agrees(seen, x) for _, seen in ups):
        return None
    if len({linears[name].bias is None for name, _ in ups}) > 1:
        return None
    for order, activation in product((ups, ups[::-1]), ACTIVATIONS):
        names = tuple(name for name, _ in order)
        sums = torch.cat([outputs[name] for name in names], dim=-1)
        width = features(linears[down])[1] * (2 if activation.gated else 1)
        sizes_fit = sums.shape[-1] == width and len({outputs[name].shape for name in names}) == 1
        if sizes_fit and len(names) <= 1 + activation.gated and agrees(activated, _activate(sums, activation)):
            return MLPShape(names, down, activation)
    return None


def recognize_experts(module: nn.Module) -> ExpertsShape | None:
    """The shape of a module that takes tokens, their experts and those experts' weights, and sums the experts' MLPs."""
    stacks = module.state_dict()
    up_name = "gate_up_proj" if "gate_up_proj" in stacks else "up_proj"
    if stacks.keys() != {up_name, "down_proj"} or stacks["down_proj"].ndim != 3 or not _takes(module, 3):
        return None
    gated = up_name == "gate_up_proj"
    transposed = bool(vars(module).get("is_transposed"))
    num_experts = len(stacks["down_proj"])
    hidden_size = stacks["down_proj"].shape[2 if transposed else 1]

    # All the experts share two small matrices. Each of the first's rows picks one input, so that no sum cancels.
    generator = torch.Generator().manual_seed(0)
    picked = torch.arange(STAND_IN_WIDTH * (2 if gated else 1)) % hidden_size
    up = functional.one_hot(picked, hidden_size) * (0.5 + torch.rand(len(picked), 1, generator=generator))
    down = torch.randn(hidden_size, STAND_IN_WIDTH, generator=generator)
    x = random_rows(hidden_size)
    expert_ids = (torch.arange(len(x))[:, None] + torch.tensor([0, num_experts - 1])) % num_experts
    expert_weights = torch.rand(len(x), 2, generator=generator)

    def stack(matrix: Tensor) -> nn.Parameter:
        return nn.Parameter((matrix.T if transposed else matrix).expand(num_experts, -1, -1), requires_grad=False)

    with patched(module, **{up_name: stack(up), "down_proj": stack(down)}):
        result = _result_of(module, x, expert_ids, expert_weights)
    for activation in ACTIVATIONS:
        if activation.gated == gated:
            expected = _activate(x @ up.T, activation) @ down.T * expert_weights.sum(1, keepdim=True)
            if agrees(result, expected):
                return ExpertsShape(up_name, transposed, activation)
    return None


def _activate(sums: Tensor, activation: Activation) -> Tensor:
    if not activation.gated:
        return ACTIVATIONS[activation](sums)
    gate, up = sums.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


def _takes(module: nn.Module, num_arguments: int) -> bool:
    """Whether its `forward` has just so many parameters. A further one could change the result."""
    parameters = inspect.signature(module.forward).parameters.values()
    return [each.kind for each in parameters] == [inspect.Parameter.POSITIONAL_OR_KEYWORD] * num_arguments


def random_rows(width: int, seed: int = 0) -> Tensor:
    """A row for each of `ROW_SIZES`."""
    return torch.randn(len(ROW_SIZES), width, generator=torch.Generator().manual_seed(seed)) * ROW_SIZES[:, None]


def _result_of(module: nn.Module, *inputs: Tensor) -> Tensor | None:
    """None if the module does not take such inputs, or gives no tensor. It is then not what it was tried as."""
    try:
        result = module(*(each.clone() for each in inputs))
    except MISMATCH_ERRORS:
        return None
    return result if isinstance(result, Tensor) else None


def agrees(result: Tensor | None, expected: Tensor) -> bool:
    """Whether each row is the expected one, up to float32's rounding."""
    if result is None or result.shape != expected.shape or result.device != expected.device:
        return False
    errors = (result - expected).double().norm(dim=-1)
    return bool((errors <= TOLERANCE * expected.double().norm(dim=-1)).all())


@contextmanager
def patched(module: nn.Module, **attributes: object) -> Iterator[None]:
    """Within it, the module has these attributes in place of its own."""
    originals = {name: getattr(module, name) for name in attributes}
    for name, value in attributes.items():
        setattr(module, name, value)
    try:
        yield
    finally:
        for name, value in originals.items():
            setattr(module, name, value)
