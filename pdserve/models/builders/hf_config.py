"""Reads and checks the fields of config.json that many families share."""

from types import SimpleNamespace

from pdserve.errors import StartupError


def require(config: SimpleNamespace, field: str, *allowed: object) -> None:
    """Refuses a config that has this field with any other value. The field may be absent."""
    value = vars(config).get(field, allowed[0])
    if value not in allowed:
        raise StartupError(f"{field} {value!r} is not supported for {config.model_type}; {allowed[0]!r} is")


def require_full_attention(config: SimpleNamespace) -> None:
    """Refuses any other entry of `layer_types`, in a family that does not read them."""
    if others := set(vars(config).get("layer_types") or ()) - {"full_attention"}:
        raise StartupError(f"the layer type {min(others)!r} is not supported for {config.model_type}")


def head_dim(config: SimpleNamespace) -> int:
    """The size of an attention head, which older configs leave to be derived."""
    return int(vars(config).get("head_dim") or config.hidden_size // config.num_attention_heads)


def sliding_window(config: SimpleNamespace, layer: int) -> int | None:
    """The layer's window, or None for full attention, in a family whose `layer_types` are all attention."""
    layer_type = config.layer_types[layer]
    if layer_type == "full_attention":
        return None
    if layer_type != "sliding_attention":
        raise StartupError(f"the layer type {layer_type!r} is not supported for {config.model_type}")
    window: int | None = config.sliding_window
    if window is None:
        raise StartupError("layer_types has sliding_attention, but there is no sliding_window")
    return window
