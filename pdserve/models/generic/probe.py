"""The structural start-up check: learns what each layer asks of attention, and refuses whatever else it needs.

A step is transformers' own decoding of a batch of tokens, but without its cache and its masks. So the probe decodes a
batch with stand-ins for those two, and with an attention that mixes no tokens. The model can be served if:

- it only stores keys and values in the cache, and its results do not depend on the cache's length;
- each layer calls attention once, with an untouched causal or sliding-window mask and with no bias;
- a token's results do not depend on the other tokens of the batch, even those at the context's last position.
"""

import inspect
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from pdserve.models.generic.attention import PagedAttention, attention_function
from pdserve.models.generic.forward_pass import AttentionCall, Pass
from pdserve.models.generic.masks import MaskRule, mask_function_for
from pdserve.models.generic.model import TransformersModel
from pdserve.models.generic.recognize import ROW_SIZES
from pdserve.models.generic.refusal import UnsupportedModelError, refusing_failures
from pdserve.models.generic.samples import row_errors, sample_ids, solitary_pass, tolerance_for
from pdserve.models.generic.stages import LayerArguments
from pdserve.state.layout import StateSpec

IMPLEMENTATION = "pdserve_probe"
NUM_WATCHED = 4  # tokens whose results are compared
NUM_OTHERS = len(ROW_SIZES) - NUM_WATCHED  # so that `fused_attention.py` can give each token one of those sizes
SINK_OPTIONS = ("s_aux", "sinks")
HARMLESS_TENSORS = ("position_ids", "cache_position")  # among attention's options


@dataclass
class CacheStandIn:
    """A cache of transformers that claims to hold `length` tokens, and has no room for any other kind of state."""

    length: int
    num_updates: int = 0
    is_compileable = False

    def update(self, key: Tensor, value: Tensor, *_: Any, **_options: Any) -> tuple[Tensor, Tensor]:
        self.num_updates += 1
        return key, value

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return self.length + query_length, 0


@dataclass(frozen=True)
class Trace:
    """What one decoding of the probe's batch did."""

    calls: dict[int, AttentionCall]  # by layer
    arguments: dict[nn.Module, LayerArguments]  # of each layer, and of its own modules
    logits: Tensor


def probe(model: TransformersModel) -> Trace:
    """Refuses the model, or gives the trace of a batch whose positions reach the end of the context."""
    AttentionInterface.register(IMPLEMENTATION, attention_function)
    AttentionMaskInterface.register(IMPLEMENTATION, mask_function_for(model.max_positions))
    model.skeleton.module.set_attn_implementation(IMPLEMENTATION)
    last = model.max_positions - 1
    ids = sample_ids(model, NUM_WATCHED + NUM_OTHERS, seed=0)
    positions = (torch.arange(len(ids), device=ids.device) * 7).clamp(max=last)
    first = _decode(model, ids, positions, 0)

    if not _are_alike(model, first, _decode(model, ids, positions, last)):
        raise UnsupportedModelError("it takes positions from the length of its cache")

    ids[NUM_WATCHED:] = sample_ids(model, NUM_OTHERS, seed=1)
    positions[NUM_WATCHED:] = last
    mixed = _decode(model, ids, positions, 0)
    if not _are_alike(model, first, mixed):
        raise UnsupportedModelError("a token's result depends on the other tokens in its batch, or on their positions")
    return mixed


def describe_attention(model: TransformersModel, layer: int, call: AttentionCall) -> PagedAttention:
    """The paged attention that does what a layer has asked for."""
    options = call.options
    for name, value in options.items():
        if isinstance(value, Tensor) and name not in (*SINK_OPTIONS, *HARMLESS_TENSORS):
            raise UnsupportedModelError(f"the attention of layer {layer} takes {name}, which paged attention lacks")
    if not isinstance(call.mask, MaskRule):
        raise UnsupportedModelError(f"layer {layer} has a mask or a bias of its own in attention")
    with refusing_failures("to say which keys a query sees"):
        window = call.mask.window
    stated_window = options.get("sliding_window")
    if stated_window and min(stated_window, model.max_positions) != (window or model.max_positions):
        raise UnsupportedModelError(f"layer {layer} has a sliding_window of {stated_window}, but its mask has not")

    _, num_heads, _, key_dim = call.query.shape
    _, num_kv_heads, _, value_dim = call.value.shape
    if num_heads % num_kv_heads or call.key.shape[1] != num_kv_heads:
        raise UnsupportedModelError(f"the heads of layer {layer} do not share its keys and values evenly")
    heads = model.parallel.local_heads(num_heads, "attention heads")
    sinks = _sinks(call)
    if sinks is not None and sinks.shape != (num_heads,):
        raise UnsupportedModelError(f"layer {layer} has other attention sinks than one for each head")
    scale = options.get("scaling")
    return PagedAttention(
        state_spec=StateSpec("window" if window else "attention", num_kv_heads, 2, max(key_dim, value_dim), window),
        scale=key_dim**-0.5 if scale is None else float(scale),
        softcap=options.get("softcap"),
        sinks=None if sinks is None else sinks[heads.start : heads.stop].float().clone(),
        heads=heads,
        kv_heads=model.parallel.local_heads(num_kv_heads, "KV heads", replicate=True),
        tp_group=model.parallel.tp_group,
    )


def _decode(model: TransformersModel, ids: Tensor, positions: Tensor, cache_length: int) -> Trace:
    cache = CacheStandIn(cache_length)
    calls: dict[int, AttentionCall] = {}
    arguments: dict[nn.Module, LayerArguments] = {}

    def attend(layer: int, call: AttentionCall) -> Tensor:
        if layer in calls:
            raise UnsupportedModelError(f"layer {layer} attends more than once")
        tensors = (call.query, call.key, call.value)
        if any(each.ndim != 4 or (len(each), each.shape[2]) != (len(ids), 1) for each in tensors):
            raise UnsupportedModelError(f"layer {layer} attends to more than the tokens of its sequence")
        if not all(each.isfinite().all() for each in tensors):
            raise UnsupportedModelError(_not_finite(model, f"the inputs of attention in layer {layer}"))
        calls[layer] = call
        heads = torch.arange(call.query.shape[1], device=ids.device) % call.value.shape[1]
        return call.value[:, heads].transpose(1, 2).contiguous()

    def note_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments[module] = (args, kwargs)

    with ExitStack() as hooks:
        for index in model.local_layers:
            layer = model.skeleton.layers[index]
            for module in (layer, *layer.children()):
                hooks.enter_context(module.register_forward_pre_hook(note_arguments, with_kwargs=True))
        logits = _run_with_cache(model, solitary_pass(model, attend), ids, positions, cache)
    if list(calls) != list(model.local_layers):
        raise UnsupportedModelError("some of its layers have no attention that can be replaced, or run out of order")
    if not cache.num_updates and model.local_layers.start == 0:
        raise UnsupportedModelError("it does not keep its keys and values in transformers' cache")
    if cache.num_updates > len(calls):
        raise UnsupportedModelError("it caches more than one set of keys and values in a layer")
    has_logits = model.computes_logits and model.parallel.tp_group.rank == 0
    if has_logits and logits.shape != (len(ids), model.vocab_size):
        raise UnsupportedModelError("its logits are not one row of its LM head for each token")
    if has_logits and logits.isnan().any():
        raise UnsupportedModelError(_not_finite(model, "its logits"))
    return Trace(calls, arguments, logits if has_logits else ids.new_zeros(len(ids), 1).float())


def _run_with_cache(
    model: TransformersModel, forward_pass: Pass, ids: Tensor, positions: Tensor, cache: CacheStandIn
) -> Tensor:
    """Gives the logits. If the model wants more of its cache or its mask than the stand-ins have, that is named."""
    parameters = inspect.signature(model.skeleton.module.forward).parameters
    cache_argument = {"cache" if "cache" in parameters else "past_key_values": cache}
    with refusing_failures("to decode a batch with paged attention"):
        try:
            return model.run_tokens(forward_pass, ids, positions, use_cache=True, **cache_argument)
        except (AttributeError, TypeError) as error:
            if isinstance(error, AttributeError) and error.obj is cache:
                raise UnsupportedModelError(f"it keeps more than keys and values (cache.{error.name})") from error
            if MaskRule.__name__ in str(error):
                raise UnsupportedModelError("it has a mask or a bias of its own in attention") from error
            raise


def _not_finite(model: TransformersModel, what: str) -> str:
    if model.local_layers.start > 0:
        return f"{what} are not finite. It may use its embeddings past the first layer, and so take no --pp-size"
    return f"{what} are not finite"


def _sinks(call: AttentionCall) -> Tensor | None:
    return next((call.options[name] for name in SINK_OPTIONS if call.options.get(name) is not None), None)


def _are_alike(model: TransformersModel, one: Trace, other: Trace) -> bool:
    """Whether the watched tokens have the same results, and attention the same settings."""
    pairs = [(one.logits.nan_to_num(neginf=0), other.logits.nan_to_num(neginf=0))]
    for first, second in zip(one.calls.values(), other.calls.values(), strict=True):
        if _settings(first) != _settings(second):
            return False
        pairs += [(first.query, second.query), (first.key, second.key), (first.value, second.value)]
    # The two passes have the same shapes, so only a sum whose order varies can set them apart.
    errors = torch.stack([row_errors(first[:NUM_WATCHED], second[:NUM_WATCHED]) for first, second in pairs])
    return bool(errors.max() <= tolerance_for(model))


def _settings(call: AttentionCall) -> tuple[object, ...]:
    sinks = _sinks(call)
    numbers = {name: value for name, value in call.options.items() if isinstance(value, int | float)}
    return numbers, None if sinks is None else sinks.tolist()
