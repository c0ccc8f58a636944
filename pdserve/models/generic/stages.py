"""Cuts transformers' model down to one pipeline stage.

Every stage runs the model's whole `forward`, in which the layers of other stages do nothing. What crosses between two
stages is the input of the later one's first layer.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from pdserve.models.generic.forward_pass import PassHolder
from pdserve.models.generic.refusal import UnsupportedModelError

LayerArguments = tuple[tuple[Any, ...], dict[str, Any]]


def hidden_states_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The hidden states among a layer's arguments."""
    hidden_states: Tensor = args[0] if args else kwargs["hidden_states"]
    return hidden_states


def with_hidden_states(args: tuple[Any, ...], kwargs: dict[str, Any], hidden_states: Tensor) -> LayerArguments:
    """A layer's arguments with other hidden states."""
    if args:
        return (hidden_states, *args[1:]), kwargs
    return args, kwargs | {"hidden_states": hidden_states}


def layer_output(result: Tensor | tuple[Any, ...]) -> Tensor:
    """The hidden states in what a layer returns."""
    return result if isinstance(result, Tensor) else result[0]


def keep_stage(layers: nn.ModuleList, local_layers: range, holder: PassHolder) -> None:
    """Makes the other stages' layers pass their input on, and connects this stage's to its neighbours."""
    if len(local_layers) == len(layers):
        return

    def skip(*args: Any, **kwargs: Any) -> Tensor:
        return hidden_states_of(args, kwargs)

    def send(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        holder.current.send(hidden_states_of(args, kwargs))

    def receive(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LayerArguments:
        return with_hidden_states(args, kwargs, holder.current.receive(hidden_states_of(args, kwargs)))

    for index, layer in enumerate(layers):
        layer.forward = _passing_only_hidden_states(layer.forward) if index in local_layers else skip
    if local_layers.start > 0:
        layers[local_layers.start].register_forward_pre_hook(receive, with_kwargs=True)
    if local_layers.stop < len(layers):
        layers[local_layers.stop].register_forward_pre_hook(send, with_kwargs=True)


def _passing_only_hidden_states(forward: Callable[..., Any]) -> Callable[..., Tensor]:
    """A layer's `forward` that refuses to leave anything else for later layers, since only those cross."""

    def checked(*args: Any, **kwargs: Any) -> Tensor:
        containers = [each for each in (*args, *kwargs.values()) if isinstance(each, dict | list)]
        sizes = list(map(len, containers))
        result = forward(*args, **kwargs)
        is_alike = isinstance(result, Tensor) and result.shape == hidden_states_of(args, kwargs).shape
        if not is_alike or sizes != list(map(len, containers)):
            raise UnsupportedModelError("its layers pass on more than hidden states, so it takes no --pp-size")
        return layer_output(result)

    return checked
