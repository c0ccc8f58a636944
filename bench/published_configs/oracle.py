"""transformers' own model for a small config, with random weights."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from pdserve.models.registry import ALIASES

TOWER_SIZES = {
    **dict.fromkeys(("num_hidden_layers", "depth"), 1),
    **dict.fromkeys(("intermediate_size", "projector_input_dim", "projector_output_dim", "vision_output_dim"), 16),
    "deepstack_visual_indexes": [],
}
"""For the vision and audio towers, which text never passes through."""


class Oracle:
    """It saves its weights in `folder`, beside the config as it was given."""

    def __init__(self, config: dict[str, Any], folder: Path, seed: int) -> None:
        torch.manual_seed(seed)
        self._model = _build(config, folder).eval()
        _randomize(self._model)
        self._model.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(config))

    @torch.no_grad()
    def logprobs(self, prompt: list[int], output: list[int]) -> Tensor:
        """The logprob of each output token, given all the tokens before it."""
        logits: Tensor = self._model(input_ids=torch.tensor([prompt + output[:-1]])).logits[0, -len(output) :]
        return logits.log_softmax(-1)[range(len(output)), output]


def _build(config: dict[str, Any], folder: Path) -> Any:
    fields = copy.deepcopy(config)
    for section in (fields, fields.get("text_config") or {}):
        section.pop("auto_map", None)
        if section.get("time_step_limit") == [0, 1e308]:  # Nemotron's "no limit", which torch cannot clamp float32 to
            section["time_step_limit"] = [0.0, torch.inf]
        if section.get("model_type") in ALIASES:
            section["model_type"] = ALIASES[section["model_type"]]
    (folder / "config.json").write_text(json.dumps(fields))
    parsed = transformers.AutoConfig.from_pretrained(folder)  # which takes a Mistral with layer_types for a Ministral
    text_config = parsed.get_text_config()
    if (vars(text_config).get("pad_token_id") or 0) >= text_config.vocab_size:  # a default, which was not shrunk
        text_config.pad_token_id = 0
    for tower in (vars(parsed).get(name) for name in parsed.sub_configs):
        if tower is not None and tower is not text_config:
            tower.update({name: size for name, size in TOWER_SIZES.items() if name in vars(tower)})

    is_multimodal = text_config is not parsed
    auto: Any = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    return auto.from_config(parsed, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")


@torch.no_grad()
def _randomize(model: Any) -> None:
    """Gives every weight a size at which a mistake in its use shows. As transformers draws them, most are 0 or 1."""
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # DeepSeek-V4's table of each token's experts
            tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).argsort()[:, : tensor.shape[1]])
        elif name.endswith("A_log"):  # as drawn, nearly every head would forget its state within a token or two
            tensor.uniform_(-5, 2)
        elif tensor.is_floating_point() and tensor.ndim == 1:
            tensor += 0.2 * torch.randn_like(tensor)
        elif tensor.is_floating_point() and tensor.ndim > 1:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
    # Gemma 4 leaves the scale of its scores to its trained norms. With norms near 1, rounding errors would explode.
    for module in model.modules():
        if type(module).__name__.startswith("Gemma4") and type(module).__name__.endswith("TextAttention"):
            module.q_norm.weight *= module.head_dim**-0.5
