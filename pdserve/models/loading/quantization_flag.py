"""What --quantization means for a checkpoint. It loads no torch, so a command can check the flag before it starts."""

from pdserve.config import ONLINE_METHODS
from pdserve.errors import StartupError
from pdserve.models.quantization.schemes import QuantConfig


def online_method(quant_config: QuantConfig | None, flag: str | None, flag_name: str = "--quantization") -> str | None:
    """The method to quantize with while loading, if any. A flag that contradicts the checkpoint is an error."""
    if quant_config is None:
        if flag is not None and flag not in ONLINE_METHODS:
            raise StartupError(
                f"{flag_name} {flag} names a checkpoint's format, but this checkpoint is not quantized. "
                f"To quantize it as it loads, use one of {', '.join(ONLINE_METHODS)}."
            )
        return flag
    if flag is not None and flag not in quant_config.flag_names:
        raise StartupError(
            f"{flag_name} {flag} contradicts the checkpoint, which is already quantized as {quant_config.name}. "
            f"Leave the flag out, or use {' or '.join(quant_config.flag_names)}."
        )
    return None
