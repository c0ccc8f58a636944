"""Whose layers run a model: those of one of our families, or those of transformers. It loads no torch."""

from typing import Literal

from pdserve.errors import StartupError
from pdserve.models.registry import FAMILIES

ModelImpl = Literal["pdserve", "transformers"]

FINGERPRINT_KEY = "model implementation"

WRAPPED_ONLY = {"step3p5": "step3p7"}
"""Text models that run through transformers' layers, and that have an LM head only inside this multimodal model."""


def check_family(model: str, family: object) -> None:
    """Refuses a `model_type` that neither we nor transformers have as a causal LM. `model` is its name, for errors."""
    if isinstance(family, str) and (family in FAMILIES or family in WRAPPED_ONLY or _is_causal_lm(family)):
        return
    raise StartupError(
        f"{model} has the unsupported architecture {family!r}; supported: {', '.join(FAMILIES)}, "
        "and other causal LMs of the installed transformers"
    )


def _is_causal_lm(family: str) -> bool:
    """Whether transformers has a class of its own that generates text for this `model_type`."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def resolve_model_impl(family: str, requested: str) -> ModelImpl:
    """What --model-impl means for this `model_type`."""
    if requested == "transformers" or (requested == "auto" and family not in FAMILIES):
        return "transformers"
    if family not in FAMILIES:
        raise StartupError(f"--model-impl {requested} has no family {family}. Use --model-impl auto.")
    return "pdserve"
