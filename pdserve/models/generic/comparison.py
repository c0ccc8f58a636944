"""The numeric start-up check: compares the model on paged attention with transformers' plain forward pass.

Both passes use the same packed weights, so no second copy is loaded.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.overflow import NARROW_KV_DTYPES
from pdserve.models.generic.attention import IMPLEMENTATION, PagedAttention
from pdserve.models.generic.forward_pass import AttentionCall, Pass
from pdserve.models.generic.model import TransformersModel
from pdserve.models.generic.refusal import UnsupportedModelError, refusing_failures
from pdserve.models.generic.samples import (
    EXACT_TOLERANCE,
    attend_in_order,
    row_errors,
    sample_ids,
    solitary_pass,
    tolerance_for,
)
from pdserve.models.generic.stages import LayerArguments, hidden_states_of, layer_output, with_hidden_states

NUM_TOKENS = 24
NUM_SPARED = 2  # tokens that may differ in a layer, since a near tie between two experts can fall either way
SCORE_SIZES = (1.0, 30.0)  # the small scores show a sink, and the large ones a soft cap
MAX_CACHE_ERROR = 0.1  # of keys or values that are rounded to the KV cache's type. FP8's usual one is 0.027.


def compare_attention(layer: int, attention: PagedAttention, call: AttentionCall) -> None:
    """Compares a layer's paged attention with its family's own attention function, on random heads."""
    own_function = vars(inspect.getmodule(type(call.module))).get("eager_attention_forward")
    if own_function is None:
        raise UnsupportedModelError(f"layer {layer} has no plain attention to compare with")
    device = call.query.device
    generator = torch.Generator().manual_seed(0)
    distances = torch.arange(NUM_TOKENS)[:, None] - torch.arange(NUM_TOKENS)
    unseen = (distances < 0) | (distances >= (attention.state_spec.window or NUM_TOKENS))
    mask = torch.zeros(1, 1, NUM_TOKENS, NUM_TOKENS).masked_fill(unseen, torch.finfo(torch.float32).min).to(device)
    for size in SCORE_SIZES:
        shapes = [(NUM_TOKENS, *each.shape[1:]) for each in (call.query, call.key, call.value)]
        query, key, value = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
        query *= size / (attention.scale * query.shape[-1] ** 0.5)
        as_sequence = [each.transpose(0, 2) for each in (query, key, value)]
        with refusing_failures("in its plain attention"):
            expected, _ = own_function(call.module, *as_sequence, mask, **call.options)
        result = attend_in_order(attention, call._replace(query=query, key=key, value=value))
        if not (row_errors(result, expected.transpose(0, 1)) <= EXACT_TOLERANCE).all():
            raise UnsupportedModelError(f"the attention of layer {layer} is not softmax attention as we have it")


def plain_pass(model: TransformersModel) -> dict[str, Tensor]:
    """Runs one sequence as transformers does, and gives the hidden states at each place between its layers."""
    ids = _sequence(model)
    recorded: dict[str, Tensor] = {}

    def record(place: str, states: Tensor) -> Tensor:
        recorded[place] = states.reshape(len(ids), -1).clone()
        return states

    model.skeleton.module.set_attn_implementation("eager")
    with refusing_failures("in its plain forward pass"):
        _watch(model, record, partial(model.run, _reference_pass(model), input_ids=ids[None]))
    model.skeleton.module.set_attn_implementation(IMPLEMENTATION)
    return recorded


def compare_layers(model: TransformersModel, expected: dict[str, Tensor]) -> None:
    """Runs the sequence of `plain_pass` on paged attention.

    Each layer starts from the plain pass's input, so that rounding does not add up, and an error names its layer.
    """
    ids = _sequence(model)
    tolerance = tolerance_for(model)

    def compare(place: str, states: Tensor) -> Tensor:
        errors = row_errors(states.reshape(len(ids), -1), expected[place])
        if (~(errors <= tolerance)).sum() > NUM_SPARED:
            error = float(errors.median())
            raise UnsupportedModelError(f"{place} differs from that of plain transformers, by {error:.2g} of its size")
        return expected[place].view(states.shape).clone()

    positions = torch.arange(len(ids), device=ids.device)
    with refusing_failures("on paged attention"):
        _watch(model, compare, partial(model.run_tokens, _reference_pass(model), ids, positions))


def check_cache_range(calls: dict[int, AttentionCall], pool_dtype: torch.dtype) -> None:
    """Refuses a float16 or FP8 KV cache if the probe's keys or values are too large or too small for it."""
    if pool_dtype not in NARROW_KV_DTYPES:
        return
    for layer, call in calls.items():
        for side, states in (("keys", call.key), ("values", call.value)):
            error = (states.to(pool_dtype).float() - states).norm()
            if states.abs().max() > torch.finfo(pool_dtype).max or error > MAX_CACHE_ERROR * states.norm():
                raise StartupError(
                    f"a KV cache in {str(pool_dtype).removeprefix('torch.')} lacks the range for this model: in layer "
                    f"{layer}, the {side} are up to {states.abs().max():.3g}. Use --kv-cache-dtype bfloat16."
                )


def _sequence(model: TransformersModel) -> Tensor:
    return sample_ids(model, min(NUM_TOKENS, model.max_positions), seed=2)


def _reference_pass(model: TransformersModel) -> Pass:
    return solitary_pass(model, lambda layer, call: attend_in_order(model.attention[layer], call))


def _watch(model: TransformersModel, visit: Callable[[str, Tensor], Tensor], run: Callable[[], Tensor]) -> None:
    """Runs a pass, and lets `visit` see and replace each layer's input and output, and see the logits."""

    def before(layer: int, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LayerArguments:
        hidden_states = visit(f"the input of layer {layer}", hidden_states_of(args, kwargs))
        return with_hidden_states(args, kwargs, hidden_states)

    def after(layer: int, _: object, _arguments: object, result: Any) -> Any:
        hidden_states = visit(f"the output of layer {layer}", layer_output(result))
        return hidden_states if isinstance(result, Tensor) else (hidden_states, *result[1:])

    with ExitStack() as hooks:
        for layer in model.local_layers:
            module = model.skeleton.layers[layer]
            hooks.enter_context(module.register_forward_pre_hook(partial(before, layer), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(after, layer)))
        logits = run()
    if model.computes_logits and model.parallel.tp_group.rank == 0:
        visit("the output of the LM head", logits.nan_to_num(nan=torch.nan, neginf=0))
