"""Reads a draft head's config, and refuses a head that does not fit its target. It needs no weights, and no torch."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from pdserve.errors import StartupError
from pdserve.models.registry import MTP_FAMILIES
from pdserve.system.text_files import read_json

Size = Annotated[int, msgspec.Meta(ge=1)]

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
LAYER_TYPES = ("llama", "mistral", "qwen2", "qwen3")
"""The values of `model_type` in an EAGLE-3 head's config that mean Llama's layer."""
LLAMA_ARCHITECTURES = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM")
"""These mean it too, as they do to SGLang and vLLM, where the `model_type` has been copied from the target."""
FIXED_FIELDS = {
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "eh_proj_before_attn": False,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
    "logit_scale": 1,
    "hidden_act": "silu",
}
"""Fields of variants of EAGLE-3, each with the only value that is supported."""
MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
"""The names that configs have for their number of multi-token prediction layers."""


class Eagle3Config(msgspec.Struct, frozen=True):
    """An EAGLE-3 head's settings, from any of the formats. The defaults are those of a Llama in transformers."""

    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    vocab_size: Size  # of its embedding
    rope_parameters: dict[str, Any]
    feature_layers: tuple[int, ...]  # the target's layers whose input it reads
    num_hidden_layers: Size = 1
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window: int | None = None  # only for the layers that `layer_types` gives one
    rms_norm_eps: float = 1e-6
    max_position_embeddings: Size = 2048  # RoPE's scalings read it. The head drafts beyond it too.
    tie_word_embeddings: bool = False
    draft_vocab_size: Size | None = None  # of its LM head
    target_hidden_size: Size | None = None
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    norm_before_residual: bool = False


def check_draft_head(algorithm: str, target_config: dict[str, Any], folder: Path | None) -> tuple[int, ...]:
    """Refuses a head as far as its config shows that it cannot serve, and else returns its `feature_layers`.

    `target_config` comes from `read_config`. `folder` is that of --speculative-draft-model-path.
    """
    if algorithm == "NEXTN":
        check_mtp_config(target_config, folder)
        return ()
    if folder is None:
        raise StartupError("EAGLE3 needs a head. Name one with --speculative-draft-model-path.")
    return read_eagle3_config(folder, target_config).feature_layers


def check_mtp_config(target_config: dict[str, Any], folder: Path | None) -> None:
    """Refuses a family whose multi-token prediction layer is not supported, and a `folder` with another model's."""
    family = target_config["model_type"]
    if family not in MTP_FAMILIES:
        raise StartupError(
            f"NEXTN is not supported for {family}, only for {', '.join(MTP_FAMILIES)}. "
            "Choose another --speculative-algorithm."
        )
    config = target_config
    if folder is not None:
        written = read_json(folder / "config.json")
        if "speculators_model_type" in written:
            raise StartupError(f"{folder} is in the format of `speculators`, which is supported only for EAGLE3")
        config = _section(written, "text_config", folder) or written
        for field in ("hidden_size", "vocab_size"):
            _check_fits(folder, field, config.get(field), target_config[field])
    for field in MTP_COUNTS:
        if config.get(field) == 0:
            raise no_mtp_layer(folder, f"its config has {field} 0")


def no_mtp_layer(folder: Path | None, evidence: str) -> StartupError:
    return StartupError(
        f"NEXTN needs a multi-token prediction layer, and {folder or 'the model'} has none: {evidence}. "
        "Name a folder that has one with --speculative-draft-model-path, or choose another --speculative-algorithm."
    )


def read_eagle3_config(folder: Path, target_config: dict[str, Any]) -> Eagle3Config:
    """The config of an EAGLE-3 head that fits this target.

    The `speculators` format nests the layer's settings, and ModelOpt and SpecForge nest those of EAGLE.
    """
    written = read_json(folder / "config.json")
    layer = _section(written, "transformer_layer_config", folder)
    eagle = _section(written, "eagle_config", folder)
    defaults = {"norm_before_residual": "speculators_model_type" in written, "fc_norm": written.get("use_aux_norm")}
    fields: dict[str, Any] = {}
    for section in (defaults, written, layer, eagle):
        fields |= {name: value for name, value in section.items() if value is not None}
    _check_is_eagle3(folder, fields)

    num_target_layers = target_config.get("n_layer") or target_config["num_hidden_layers"]
    try:
        fields["rope_parameters"] = _rope_parameters(fields)
        fields["feature_layers"] = _feature_layers(written, eagle, num_target_layers)
        config = msgspec.convert(fields, Eagle3Config)
    except msgspec.ValidationError as error:
        raise StartupError(f"{folder / 'config.json'} is not a valid config of an EAGLE-3 head: {error}") from error
    if config.layer_types and len(config.layer_types) < config.num_hidden_layers:
        raise StartupError(f"layer_types has {len(config.layer_types)} entries for {config.num_hidden_layers} layers")

    target_hidden_size = target_config.get("n_embd") or target_config["hidden_size"]
    _check_fits(folder, "hidden_size", config.target_hidden_size or config.hidden_size, target_hidden_size)
    _check_fits(folder, "vocab_size", config.vocab_size, target_config["vocab_size"])
    if (config.draft_vocab_size or 0) > config.vocab_size:
        raise StartupError(f"the head in {folder} has a draft_vocab_size above its vocab_size, {config.vocab_size}")
    layers = config.feature_layers
    if len(set(layers)) < len(layers) or layers[0] < 0 or layers[-1] > num_target_layers:
        raise StartupError(
            f"the head in {folder} reads the inputs of the layers {list(layers)}, which must be different ones from 0 "
            f"to {num_target_layers}. Use a head that was trained for this model, or correct its {LAYER_IDS}."
        )
    return config


def not_eagle3(folder: Path, evidence: str) -> StartupError:
    return StartupError(
        f"{folder} has an EAGLE-1 or EAGLE-2 head, which is not supported: {evidence}. Use an EAGLE-3 head."
    )


def _check_is_eagle3(folder: Path, fields: dict[str, Any]) -> None:
    """Refuses other kinds of head. Those of EAGLE's authors all claim to be a Llama, and only their tensors tell."""
    kind = fields.get("speculators_model_type", "eagle3")
    if kind == "eagle":
        raise not_eagle3(folder, "its speculators_model_type is 'eagle'")
    if fields.get("use_aux_hidden_state") is False:
        raise not_eagle3(folder, "its use_aux_hidden_state is false")
    if kind != "eagle3":
        raise StartupError(f"the head in {folder} has the speculators_model_type {kind!r}; only 'eagle3' is supported")
    model_type = fields.get("model_type", "llama")
    architectures = str(fields.get("architectures"))
    if model_type not in LAYER_TYPES and not any(name in architectures for name in LLAMA_ARCHITECTURES):
        raise StartupError(
            f"the head in {folder} has layers of the model_type {model_type!r}; "
            f"an EAGLE-3 head is supported with those of {', '.join(LAYER_TYPES)}"
        )
    for field, only in FIXED_FIELDS.items():
        if fields.get(field, only) != only:
            raise StartupError(f"{field} {fields[field]!r} is not supported for an EAGLE-3 head; {only!r} is")


def _feature_layers(written: dict[str, Any], eagle: dict[str, Any], num_target_layers: int) -> list[int]:
    """The target's layers whose input the head reads, in order. After the last layer comes the final norm.

    The list of ids has two meanings. At the top level, where `speculators` writes it, it names layers' inputs. In
    `eagle_config`, where ModelOpt and SpecForge write it, it names their outputs. But heads that were made for vLLM
    have inputs there too, and two signs give those away: the usual first feature is the input of layer 2, and no layer
    has the number of layers for its id.
    """
    if eagle.get(LAYER_IDS):
        ids = sorted(msgspec.convert(eagle[LAYER_IDS], list[int]))
        are_inputs = ids[0] == 2 or ids[-1] == num_target_layers
        return ids if are_inputs else [layer + 1 for layer in ids]
    if written.get(LAYER_IDS):
        return sorted(msgspec.convert(written[LAYER_IDS], list[int]))
    return sorted((2, num_target_layers // 2, num_target_layers - 3))


def _rope_parameters(fields: dict[str, Any]) -> dict[str, Any]:
    """RoPE's settings in one section, as transformers 5 has them. For text, RoPE on three axes is the usual one."""
    given = msgspec.convert(fields.get("rope_scaling") or fields.get("rope_parameters") or {}, dict[str, Any])
    rope_type = given.get("rope_type") or given.get("type") or "default"
    defaults = {
        "rope_theta": fields.get("rope_theta", 10000.0),
        "partial_rotary_factor": fields.get("partial_rotary_factor", 1.0),
    }
    return defaults | given | {"rope_type": "default" if rope_type == "mrope" else rope_type}


def _section(config: dict[str, Any], name: str, folder: Path) -> dict[str, Any]:
    section = config.get(name) or {}
    if not isinstance(section, dict):
        raise StartupError(f"{name} in {folder / 'config.json'} must be a JSON object")
    return section


def _check_fits(folder: Path, field: str, value: object, target_value: int) -> None:
    if value != target_value:
        raise StartupError(
            f"the head in {folder} is for a model whose {field} is {value}, but this model's is {target_value}. "
            "Use a head that was trained for this model."
        )
