"""A model's config.json, with the defaults and old spellings that transformers knows."""

import json
from pathlib import Path
from typing import Any

from pdserve.errors import StartupError, one_line
from pdserve.models.files import WRAPPERS, read_json

ORDINARY = {"is_causal": True, "use_bidirectional_attention": False, "per_layer_config": {}}
"""Fields that any family's config may carry, each with the only value that is supported."""


def read_config(folder: Path) -> dict[str, Any]:
    """The text model's, as plain data: the engine process does without transformers, which costs 85 MB and 2 s."""
    from transformers import CONFIG_MAPPING

    fields = read_json(folder / "config.json")
    try:
        parsed = CONFIG_MAPPING[fields["model_type"]].from_dict(_plain(json.dumps(fields)))
        config = _plain(parsed.to_json_string(use_diff=False))
    except Exception as error:  # each config class validates with errors of its own
        raise StartupError(f"{folder / 'config.json'} is not valid: {one_line(error)}") from error
    if fields["model_type"] in WRAPPERS:
        tied = config.get("tie_word_embeddings") or config["text_config"].get("tie_word_embeddings")
        config = config["text_config"] | {"tie_word_embeddings": bool(tied)}
    config.setdefault("num_hidden_layers", parsed.get_text_config().num_hidden_layers)  # some derive or rename it
    for field, only in ORDINARY.items():
        if config.get(field) not in (None, only):
            raise StartupError(f"{field} {json.dumps(config[field])} is not supported")
    return config


def _plain(text: str) -> dict[str, Any]:
    """transformers writes an infinity as {"__float__": "Infinity"}."""
    return dict(json.loads(text, object_hook=lambda item: float(item["__float__"]) if "__float__" in item else item))
