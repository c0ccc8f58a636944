"""A model's config.json, with the defaults and old spellings that transformers knows."""

import json
from pathlib import Path
from typing import Any

from pdserve.errors import StartupError, one_line
from pdserve.models.files import read_json


def read_config(folder: Path) -> dict[str, Any]:
    """Plain data, so that the engine process can do without transformers, which costs it 85 MB and 2 s."""
    from transformers import CONFIG_MAPPING

    fields = read_json(folder / "config.json")
    try:
        return dict(json.loads(CONFIG_MAPPING[fields["model_type"]].from_dict(fields).to_json_string(use_diff=False)))
    except Exception as error:  # each config class validates with errors of its own
        raise StartupError(f"{folder / 'config.json'} is not valid: {one_line(error)}") from error
