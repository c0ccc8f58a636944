"""Makes transformers' model without its weights, and refuses what its config or its modules already rule out."""

import dataclasses
import inspect
import json
import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from pdserve.models.generic.refusal import UnsupportedModelError, refusing_failures
from pdserve.models.generic.unread_fields import check_unread_fields
from pdserve.models.loading.model_impl import WRAPPED_ONLY

NOT_SETTINGS = re.compile(r"auto_map|.*_implementation.*|output_(attentions|hidden_states|router_logits)|return_dict")
"""Fields of a config that choose other code, or other outputs. Some could name code on the hub."""
STORAGE_FIELDS = ("quantization_config", "fusion_config")
BOOKKEEPING_FIELDS = ("transformers_version", "dtype")

OTHER_LAYER_TYPES = re.compile(r"linear|mamba|conv|hybrid|recurrent|sparse|compressed|index")
"""Those of `layer_types` that keep more than keys and values. The probe finds any other, but only after loading."""


@dataclass(frozen=True)
class Skeleton:
    """A causal LM of transformers, whose parameters are on the meta device until they are loaded."""

    module: Any  # a PreTrainedModel
    config: Any  # of its text model
    layers: nn.ModuleList
    max_positions: int


def make_skeleton(fields: dict[str, Any]) -> Skeleton:
    """`fields` come from `read_config`. The code is always that of the installed transformers."""
    settings = {name: value for name, value in fields.items() if _is_setting(name)}
    if fields["model_type"] == "mistral" and fields.get("layer_types"):
        settings["model_type"] = "ministral"  # as AutoConfig has it, since Mistral's layers all have the same window
    with refusing_failures("to read its config"):
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    _check_config(config)
    _check_unchanged(config, settings)
    check_unread_fields(config, fields)
    with refusing_failures("to be built"):
        module = _instantiate(config)
    _check_modules(module)
    config = module.config.get_text_config()
    with refusing_failures("to compute its buffers"):
        _compute_buffers(module)
    return Skeleton(module, config, _find_layers(module, config.num_hidden_layers), _max_positions(config))


def _is_setting(name: str) -> bool:
    return name not in STORAGE_FIELDS and not NOT_SETTINGS.fullmatch(name)


def _check_config(config: Any) -> None:
    if config.is_encoder_decoder:
        raise UnsupportedModelError("it has an encoder")
    if config.get_text_config() is not config:
        raise UnsupportedModelError("it is multimodal, and its text model is not known to stand alone")
    if "num_hidden_layers" not in (*dir(config), *config.attribute_map):
        raise UnsupportedModelError("it is not one stack of layers")
    for layer_type in config.to_dict().get("layer_types") or ():
        if OTHER_LAYER_TYPES.search(str(layer_type)):
            raise UnsupportedModelError(f"its {layer_type} layers keep more than keys and values")


def _check_unchanged(config: Any, settings: dict[str, Any]) -> None:
    """The settings have been through the config's class once already. A second time must not convert any again."""
    read_again = config.to_dict()
    for field in dataclasses.fields(config):
        name = field.name
        if name in settings and name in read_again and name not in BOOKKEEPING_FIELDS:
            before, after = (json.loads(json.dumps(each[name])) for each in (settings, read_again))
            if before != after:
                raise UnsupportedModelError(f"its {name} changes each time that transformers reads it")


def _instantiate(config: Any) -> Any:
    """The model on the meta device. A text model that has an LM head only inside its wrapper is given that wrapper."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    wrapper = WRAPPED_ONLY.get(config.model_type)
    auto_class: Any = transformers.AutoModelForCausalLM
    if wrapper is not None:
        auto_class = transformers.AutoModelForImageTextToText
        wrapper_class: Any = transformers.CONFIG_MAPPING[wrapper]
        config = wrapper_class(text_config=config, tie_word_embeddings=config.tie_word_embeddings)
    _check_attention_is_replaceable(config)
    with torch.device("meta"):
        module = auto_class.from_config(config, trust_remote_code=False, **options)
    if wrapper is not None:
        for name, child in list(module.base_model.named_children()):
            if child is not module.get_decoder():
                delattr(module.base_model, name)
    return module.eval().requires_grad_(False)


def _check_attention_is_replaceable(config: Any) -> None:
    """This comes before the model is built, since building some others, such as RWKV, runs a kernel from the hub."""
    for classes in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if type(config) not in classes:
            continue
        if "ALL_ATTENTION_FUNCTIONS" not in vars(inspect.getmodule(classes[type(config)])):
            raise UnsupportedModelError("transformers does not let its attention be replaced")


def _check_modules(module: Any) -> None:
    for name, child in module.named_modules():
        if isinstance(child, nn.Conv1d | nn.RNNBase):
            raise UnsupportedModelError(f"{name} keeps a convolution's or a recurrence's state")
    if type(module.get_output_embeddings()) is not nn.Linear:
        raise UnsupportedModelError("its LM head is not a linear layer")


def _compute_buffers(module: Any) -> None:
    """Fills the buffers that no checkpoint holds, such as RoPE's frequencies, as `from_pretrained` does."""
    for name, buffer in list(module.named_non_persistent_buffers()):
        owner, _, attribute = name.rpartition(".")
        unset = torch.full_like(buffer, torch.nan if buffer.is_floating_point() else 0, device="cpu")
        module.get_submodule(owner).register_buffer(attribute, unset, persistent=False)
    module.initialize_weights()


def _find_layers(module: nn.Module, num_layers: int) -> nn.ModuleList:
    """The list of decoder layers, which is the largest list of that length."""
    lists = [each for each in module.modules() if isinstance(each, nn.ModuleList) and len(each) == num_layers]
    if not lists:
        raise UnsupportedModelError(f"it has no list of {num_layers} layers")
    return max(lists, key=lambda layers: sum(parameter.numel() for parameter in layers.parameters()))


def _max_positions(config: Any) -> int:
    """The longest context. YaRN extends it, and LongRoPE would change the angles of cached keys past its first part."""
    fields = config.to_dict()
    declared = fields.get(config.attribute_map.get("max_position_embeddings", "max_position_embeddings"))
    if not isinstance(declared, int) or declared < 2:
        raise UnsupportedModelError("its config has no max_position_embeddings")
    rope = fields.get("rope_parameters") or {}
    limits = []
    for section in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
        trained = section.get("original_max_position_embeddings") or declared
        match section.get("rope_type"):
            case "longrope" if section.get("short_factor") != section.get("long_factor"):
                limits.append(min(trained, declared))
            case "yarn":
                limits.append(max(declared, int(trained * (section.get("factor") or 1))))
            case _:
                limits.append(declared)
    return min(limits)
