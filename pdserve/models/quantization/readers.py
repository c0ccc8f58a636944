"""Sorts a checkpoint's tensors into weights, and picks the reader of each quantized one."""

from collections import defaultdict

from pdserve.errors import StartupError
from pdserve.models.quantization.awq_gptq import AwqGptqTensor
from pdserve.models.quantization.config import MXFP4
from pdserve.models.quantization.quantized_tensor import QuantizedTensor
from pdserve.models.quantization.row_major import STORAGE_FORMATS, RowMajorTensor
from pdserve.models.quantization.schemes import QuantConfig, StorageFormat
from pdserve.models.quantization.stored_tensor import EXPONENT_TYPES, StoredTensor, SwappedTensor

AWQ_GPTQ_FORMATS = (StorageFormat.AWQ, StorageFormat.GPTQ, StorageFormat.GPTQ_V2)
MODULE_ROLES = {"qweight": "qweight", "qzeros": "qzeros", "scales": "scales", "g_idx": "order"}
"""The role of each tensor that AWQ and GPTQ put in a module in place of its `weight`."""
SUFFIX_ROLES = {
    "_packed": "values",
    "_blocks": "blocks",
    "_weight_scale": "scales",  # ModelOpt writes these two for Llama 4's stacked experts
    "_weight_scale_2": "multiplier",
    "_scale_2": "multiplier",
    "_global_scale": "divisor",
    **dict.fromkeys(("_scale", "_scale_inv", "_scales"), "scales"),  # all of them multiply
    "_zero_point": "zeros",
    "_shape": "shape",
    "_g_idx": "order",
}
"""The role of a tensor whose name is a weight's with this suffix."""
PLAIN_TENSORS = {"per_expert_scale"}
"""Weights of their own, although their names end as those of a weight's scales do."""
ACTIVATION_TENSORS = {
    *("input_scale", "input_scale_ub", "input_global_scale", "input_zero_point", "activation_scale"),
    *("output_scale", "output_zero_point", "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"),
    *("q_zero_point", "k_zero_point", "v_zero_point", "k_bias", "v_bias", "act_scale", "_amax"),
}
"""Tensors that only say what calibration saw, or how it rounded activations. They are no part of any weight."""


def find_weights(
    tensors: dict[str, StoredTensor], quant_config: QuantConfig | None
) -> dict[str, StoredTensor | QuantizedTensor]:
    """Each weight under the name that it has in an unquantized checkpoint."""
    parts: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if name.endswith(("pre_quant_scale", ".act.scales")):
            raise StartupError(f"the tensor {name} rescales a layer's inputs, which is not supported")
        if name.rpartition(".")[2] in ACTIVATION_TENSORS:
            continue
        weight, role = _role(name)
        if role in parts[weight]:
            raise StartupError(f"the checkpoint has both {parts[weight][role].key} and {tensor.key}")
        parts[weight][role] = tensor

    weights: dict[str, StoredTensor | QuantizedTensor] = {}
    for name, found in parts.items():
        if found.keys() == {"values"} and name in tensors:
            weights[name] = found["values"]
        elif found.keys() & {"values", "blocks", "qweight"}:
            weights[name] = _reader(name, found, quant_config)
    _check_for_unknown_parts(weights, parts)
    return weights


def unsupported_storage(name: str, dtype: str, has_scales: bool, quant_config: QuantConfig | None) -> StartupError:
    return StartupError(
        f"the tensor {name} is stored as {dtype} {'with' if has_scales else 'without'} scales, which is not "
        f"supported where the configs declare {quant_config.name if quant_config else 'no quantization'}"
    )


def _role(name: str) -> tuple[str, str]:
    """The weight that a tensor belongs to, and its role there."""
    module, dot, leaf = name.rpartition(".")
    if leaf in PLAIN_TENSORS:
        return name, "values"
    if leaf in MODULE_ROLES:
        return f"{module}{dot}weight", MODULE_ROLES[leaf]
    for suffix, role in SUFFIX_ROLES.items():
        if name.endswith(suffix):
            return name.removesuffix(suffix), role
    return name, "values"


def _reader(name: str, parts: dict[str, StoredTensor], quant_config: QuantConfig | None) -> QuantizedTensor:
    values, *others = (parts[role] for role in ("qweight", "values", "blocks") if role in parts)
    is_awq_or_gptq = "qweight" in parts
    own_roles = MODULE_ROLES.values() if is_awq_or_gptq else SUFFIX_ROLES.values()
    others += [tensor for role, tensor in parts.items() if role not in own_roles]
    if others:
        raise StartupError(f"the checkpoint has both {values.key} and {others[0].key}")

    declared = quant_config.schemes if quant_config else ()
    if is_awq_or_gptq:
        schemes = [each for each in declared if each.storage in AWQ_GPTQ_FORMATS]
    elif values.dtype == "I8" and "scales" in parts and parts["scales"].dtype in EXPONENT_TYPES and MXFP4 in declared:
        schemes = [MXFP4]  # DeepSeek-V4 stores pairs of FP4 values as signed bytes
    else:
        schemes = [each for each in declared if each.storage is STORAGE_FORMATS.get(values.dtype)]
    if not schemes or "scales" not in parts:
        raise unsupported_storage(name, values.dtype, "scales" in parts, quant_config)
    if values.dtype == "U8" and parts["scales"].key.endswith("_weight_scale"):
        # ModelOpt transposes stacked experts back to (expert, in, out) after it has packed them.
        parts = parts | {role: SwappedTensor.of(parts[role]) for role in ("values", "scales") if role in parts}
    return AwqGptqTensor(parts, schemes) if is_awq_or_gptq else RowMajorTensor(parts, schemes)


def _check_for_unknown_parts(
    weights: dict[str, StoredTensor | QuantizedTensor], parts: dict[str, dict[str, StoredTensor]]
) -> None:
    """Refuses any other tensor than a bias inside a quantized linear layer, since it may change the layer's output."""
    quantized = {name for name, weight in weights.items() if isinstance(weight, QuantizedTensor)}
    for name, found in parts.items():
        path = name.split(".")
        for depth in range(1, len(path)):
            module = ".".join(path[:depth])
            if f"{module}.weight" in quantized and path[depth:] not in (["weight"], ["bias"]):
                tensor, *_ = found.values()
                raise StartupError(f"the quantized layer {module} has the tensor {tensor.key}, which is not supported")
