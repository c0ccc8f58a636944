"""Whose layers run a model: those of one of our families, or those of transformers. It loads no torch."""

from typing import Literal

from pdserve.errors import StartupError
from pdserve.models.registry import FAMILIES

ModelImpl = Literal["pdserve", "transformers"]


def check_family(model: str, family: object) -> None:
    """Refuses a `model_type` that neither we nor transformers have as a causal LM. `model` is its name, for errors."""
    if isinstance(family, str) and (family in FAMILIES or causal_lm_class_name(family)):
        return
    raise StartupError(
        f"{model} has the unsupported architecture {family!r}; supported: {', '.join(FAMILIES)}, "
        "and other causal LMs of the installed transformers"
    )


def causal_lm_class_name(family: str) -> str | None:
    """The name of transformers' own class for a `model_type`, if it has one that generates text."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family)


def resolve_model_impl(family: str, requested: str) -> ModelImpl:
    """What --model-impl means for this `model_type`. SGLang's and vLLM's names for their own layers mean ours."""
    if requested == "transformers" or (requested == "auto" and family not in FAMILIES):
        return "transformers"
    if family not in FAMILIES:
        raise StartupError(f"--model-impl {requested} has no family {family}. Use --model-impl auto.")
    return "pdserve"
