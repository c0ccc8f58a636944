"""Checkpoints with scales for an FP8 KV cache."""

import torch

from tests.support.quantize import edit_tensors

KEY_SCALE, VALUE_SCALE = 0.02, 0.011  # the keys and values of `save_tiny`'s models reach about 448 times these


def add_kv_scales(folder, key=KEY_SCALE, value=VALUE_SCALE):
    """Gives each attention module these scales. They double from layer to layer, so that a mix-up shows."""

    def edit(tensors):
        modules = sorted(name.removesuffix(".o_proj.weight") for name in tensors if name.endswith(".o_proj.weight"))
        for index, module in enumerate(modules):
            tensors[f"{module}.k_scale"] = torch.tensor(key * 2**index)
            tensors[f"{module}.v_scale"] = torch.tensor(value * 2**index)
        return tensors

    edit_tensors(folder, edit)
    return folder
