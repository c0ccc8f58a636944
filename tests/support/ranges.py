"""Checkpoints whose numbers leave the range of float16, though their answers are unchanged."""

from tests.support.quantize import edit_tensors

LARGE_VALUES = {"v_proj": 17, "o_proj": -17}
TINY_KEYS = {"k_proj": -26, "q_proj": 26}
LARGE_KEYS = {"k_proj": 20, "q_proj": -20}
TINY_VALUES = {"v_proj": -26, "o_proj": 26}


def rescale(folder, powers):
    """Multiplies the tensors of each named module by that power of two, which is exact."""

    def scaled(name, tensor):
        power = sum(power for module, power in powers.items() if f".{module}." in name)
        return tensor * 2.0**power

    edit_tensors(folder, lambda tensors: {name: scaled(name, tensor) for name, tensor in tensors.items()})
    return folder


def overflow_on_token(folder, token):
    """Gives one token, and no other, a value in the first layer that is beyond float16.

    One column of the residual stream is set aside: only this token's embedding has it, and no layer writes to it.
    """

    def edit(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight", "out_proj.weight", "output_linear.weight")):
                tensor[0] = 0
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][token, 0] = 1
        tensors["lm_head.weight"][token] = 0  # so that greedy decoding never draws it
        tensors["model.layers.0.self_attn.v_proj.weight"][0, 0] = 2.0**20
        return tensors

    edit_tensors(folder, edit)
    return folder
