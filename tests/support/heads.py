"""Small draft heads in each published layout, and references for them that are built from transformers' layers.

    target = save_target(tmp_path / "target", "llama", predictable=True)
    head = save_eagle3(tmp_path / "head", target, agreeing=True)
    Eagle3Reference(target, head).drafts(token_ids, 3)

    target = save_with_mtp(tmp_path / "target", "deepseek_v3", agreeing=True)
    MTPReference(target).drafts(token_ids, 3)

A random head is almost never right. An `agreeing` one is right more often than not, for a target whose next
token mostly follows from its last. Its drafts still depend on its hidden state and its KV cache.
"""

import json
import re
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.llama import modeling_llama
from transformers.models.qwen3 import modeling_qwen3

from tests.support.families import CASES
from tests.support.models import Oracle, save_tiny
from tests.support.quantize import edit_tensors

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
EAGLE3_LAYOUTS = ("specforge", "original", "modelopt", "speculators")
MTP_CASES = (
    *("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "kimi_k2", "glm4_moe", "glm4_moe_lite"),
    *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
    next(case for case in CASES if case.startswith("qwen3_5 in its wrapper")),
)
FLAGS = ("norm_before_fc", "fc_norm", "norm_output", "norm_before_residual")
EMBEDDING = re.compile(r"(embed_tokens|wte|embeddings)\.weight$")


def save_target(folder, case, *, predictable=False, **changes):
    """A case of `CASES`. In a `predictable` one, the embedding outweighs what the layers add to it."""
    family, fields = CASES.get(case, (case, {}))
    save_tiny(folder, family, **fields | changes)
    if predictable:
        edit_tensors(folder, lambda tensors: {k: 300 * v if EMBEDDING.search(k) else v for k, v in tensors.items()})
    return folder


def _text_config(folder):
    config = json.loads((folder / "config.json").read_text())
    return config.get("text_config") or config


def _tensor(tensors, pattern):
    return next(tensor for name, tensor in tensors.items() if re.search(pattern, name) and "visual" not in name)


def _final_norm(tensors):
    return _tensor(tensors, r"(model|backbone)\.norm(_f)?\.weight$")


# EAGLE-3


def save_eagle3(
    folder,
    target,
    layout="specforge",
    *,
    agreeing=False,
    seed=1,
    draft_vocab_size=200,
    feature_layers=None,
    embedding=None,
    **changes,
):
    """A head for a saved target. `feature_layers` are the layers whose input it reads, if not the usual ones.

    `embedding` is "own", "copy" or None, for a head without one. `changes` are `FLAGS`, or fields of its layer.
    """
    target_config = transformers.AutoConfig.from_pretrained(target).get_text_config()
    target_tensors = load_file(target / "model.safetensors")
    target_size, vocab_size, depth = (
        target_config.hidden_size,
        target_config.vocab_size,
        target_config.num_hidden_layers,
    )
    flags = dict.fromkeys(FLAGS, False) | {"norm_before_residual": layout == "speculators"}
    flags |= {name: changes.pop(name) for name in FLAGS if name in changes}
    layer = {"model_type": "llama", "hidden_size": target_size, "intermediate_size": 88, "num_hidden_layers": 1}
    layer |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": target_size if agreeing else 16}
    layer |= {"vocab_size": vocab_size, "rms_norm_eps": 1e-5, "max_position_embeddings": 16, "hidden_act": "silu"}
    layer |= {} if layout == "original" else {"rope_theta": 5000.0}
    layer |= changes
    truth = flags | {"layer": layer, "feature_layers": feature_layers or sorted({2, depth // 2, depth - 3})}

    torch.manual_seed(seed)
    tensors = {
        name: 0.15 * torch.randn_like(tensor) + (tensor.ndim == 1 and name.endswith("weight"))
        for name, tensor in _Eagle3Module(truth, target_size).state_dict().items()
    }
    if embedding == "copy":
        tensors["embed_tokens.weight"] = _tensor(target_tensors, EMBEDDING).clone()
    if embedding == "own":
        tensors["embed_tokens.weight"] = torch.randn(vocab_size, layer["hidden_size"])
    token_ids = torch.randperm(vocab_size)[:draft_vocab_size].sort().values
    if draft_vocab_size:
        tensors["lm_head.weight"] = 0.2 * torch.randn(draft_vocab_size, layer["hidden_size"])
        tensors["d2t"] = token_ids - torch.arange(draft_vocab_size)
        tensors["t2d"] = torch.isin(torch.arange(vocab_size), token_ids)
    if agreeing:
        _make_eagle3_agree(tensors, target_tensors, token_ids)

    folder.mkdir(exist_ok=True)
    if layout in ("specforge", "original"):
        tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
    if layout == "original":
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = _eagle3_config(layout, layer, flags, feature_layers)
    config |= {"draft_vocab_size": draft_vocab_size} if draft_vocab_size else {}
    config |= {"target_hidden_size": target_size} if target_size != layer["hidden_size"] else {}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "truth.json").write_text(json.dumps(truth))  # so that the reference interprets no config
    return folder


def _eagle3_config(layout, layer, flags, feature_layers):
    if layout == "speculators":
        config = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3", LAYER_IDS: feature_layers}
        changed = {name: value for name, value in flags.items() if value != (name == "norm_before_residual")}
        return config | changed | {"transformer_layer_config": layer, "target_hidden_size": None}
    config = layer | {name: value for name, value in flags.items() if value} | {"tie_word_embeddings": False}
    config["architectures"] = ["LlamaForCausalLM" if layout == "original" else "LlamaForCausalLMEagle3"]
    eagle = {LAYER_IDS: [index - 1 for index in feature_layers]} if feature_layers else {}  # as layers' outputs
    if layout == "modelopt":
        eagle |= {"use_aux_hidden_state": True, "use_input_layernorm_in_first_layer": True, "use_last_layernorm": True}
        eagle |= {"use_mtp_layernorm": False, "norm_before_fc": config.pop("norm_before_fc", False)}
    return config | ({"eagle_config": eagle} if eagle else {})


def _make_eagle3_agree(tensors, target_tensors, token_ids):
    """Two of its heads attend to their own position, and put the token's embedding in place of the hidden state."""
    size = len(tensors["fc.weight"])
    eye = torch.eye(size)
    of_embedding = torch.cat([eye, 0 * eye], dim=1)
    tensors["fc.weight"] *= 0.02
    tensors["fc.weight"][:, :size] += eye
    tensors["fc.weight"] /= _tensor(target_tensors, EMBEDDING).std()
    tensors["layers.0.input_layernorm.weight"][:] = 1
    tensors["layers.0.hidden_norm.weight"][:] = 1
    tensors["layers.0.self_attn.q_proj.weight"][: 2 * size] = 2 * of_embedding.repeat(2, 1)
    tensors["layers.0.self_attn.k_proj.weight"][:size] = 2 * of_embedding
    tensors["layers.0.self_attn.v_proj.weight"][:size] = torch.cat([eye, -eye], dim=1)
    tensors["layers.0.self_attn.o_proj.weight"] *= 0.04
    tensors["layers.0.self_attn.o_proj.weight"][:, : 2 * size] = eye.repeat(1, 2) / 2
    tensors["layers.0.mlp.down_proj.weight"] *= 0.03
    tensors["norm.weight"] = _final_norm(target_tensors).clone()
    if "lm_head.weight" in tensors:
        tensors["lm_head.weight"] = target_tensors.get("lm_head.weight", _tensor(target_tensors, EMBEDDING))[token_ids]


class _Eagle3Module(torch.nn.Module):
    """EAGLE-3 between its embedding and its LM head."""

    def __init__(self, truth, target_size):
        super().__init__()
        self.truth = truth
        config = transformers.AutoConfig.for_model(**truth["layer"], attn_implementation="eager")
        layer_class = {"llama": modeling_llama.LlamaDecoderLayer, "qwen3": modeling_qwen3.Qwen3DecoderLayer}
        size, num_features = config.hidden_size, len(truth["feature_layers"])

        def norm(width):
            return modeling_llama.LlamaRMSNorm(width, config.rms_norm_eps)

        self.layers = torch.nn.ModuleList(
            layer_class[config.model_type](config, index) for index in range(config.num_hidden_layers)
        )
        attention = self.layers[0].self_attn
        for name in ("q_proj", "k_proj", "v_proj"):
            width = attention.get_submodule(name).out_features
            attention.set_submodule(name, torch.nn.Linear(2 * size, width, config.attention_bias))
        self.layers[0].hidden_norm = norm(size)
        self.fc = torch.nn.Linear(num_features * target_size, size, bias=False)
        self.input_norm = norm(num_features * target_size) if truth["norm_before_fc"] else torch.nn.Identity()
        self.fc_norm = torch.nn.ModuleList(
            norm(target_size) if truth["fc_norm"] else torch.nn.Identity() for _ in range(num_features)
        )
        self.norm = norm(size)
        self.rope = modeling_llama.LlamaRotaryEmbedding(config)

    def combine(self, features):
        normed = [norm(feature) for norm, feature in zip(self.fc_norm, features, strict=True)]
        return self.fc(self.input_norm(torch.cat(normed, dim=-1)))

    def forward(self, embeddings, hidden_states):
        """What the LM head takes, and what the next pass takes."""
        positions = torch.arange(len(embeddings))
        cos_sin = self.rope(embeddings, positions[None])
        first, *others = self.layers
        normed = first.hidden_norm(hidden_states)
        both = torch.cat([first.input_layernorm(embeddings), normed], dim=-1)
        attended, _ = first.self_attn(both[None], position_embeddings=cos_sin, attention_mask=self._mask(0, positions))
        x = attended + (normed if self.truth["norm_before_residual"] else hidden_states)
        x = x + first.mlp(first.post_attention_layernorm(x))
        for index, layer in enumerate(others, 1):
            x = layer(x, attention_mask=self._mask(index, positions), position_embeddings=cos_sin)
        return self.norm(x[0]), self.norm(x[0]) if self.truth["norm_output"] else x[0]

    def _mask(self, index, positions):
        layer = self.truth["layer"]
        is_sliding = "layer_types" in layer and layer["layer_types"][index] == "sliding_attention"
        distances = positions[:, None] - positions
        visible = (distances >= 0) & (distances < (layer["sliding_window"] if is_sliding else len(positions)))
        return torch.where(visible, 0, -torch.inf)[None, None]


class HeadReference:
    """Drafts without a KV cache: every pass computes the whole sequence again."""

    token_ids = None  # the target's id of each of the head's tokens, if they differ

    def __init__(self, target):
        self.target = Oracle(target).model

    @torch.no_grad()
    def features(self, token_ids):
        """The target's features of each of these tokens."""
        *inputs, output = self.target(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
        if len(inputs) in self.feature_layers:
            with self.target.get_decoder().norm.register_forward_pre_hook(lambda _, taken: inputs.extend(taken)):
                self.target(torch.tensor([token_ids]))
        return [inputs[layer][0] for layer in self.feature_layers] or [output[0]]

    def logits(self, token_ids, drafts):
        """A row over the target's vocabulary for each of these drafts, given the tokens and the drafts before it."""
        given = iter(drafts)
        return self._chain(token_ids, len(drafts), lambda _: next(given))

    def drafts(self, token_ids, count):
        """The greedy drafts after these tokens, of which the last is the one that the target has just drawn."""
        return self._chain(token_ids, count, torch.argmax).argmax(-1).tolist()

    @torch.no_grad()
    def _chain(self, token_ids, count, choose):
        hidden_states = self.combine(self.features(token_ids[:-1]))
        input_ids = token_ids[1:]
        rows = torch.full((count, self.target.get_input_embeddings().num_embeddings), -torch.inf)
        for row in rows:
            logits, outputs = self.forward(torch.tensor(input_ids), hidden_states)
            row[slice(None) if self.token_ids is None else self.token_ids] = logits[-1]
            hidden_states = torch.cat([hidden_states, outputs[-1:]])
            input_ids = [*input_ids, int(choose(row))]
        return rows


class Eagle3Reference(HeadReference):
    def __init__(self, target, head):
        super().__init__(target)
        truth = json.loads((head / "truth.json").read_text())
        pickled = head / "pytorch_model.bin"
        stored = torch.load(pickled) if pickled.exists() else load_file(head / "model.safetensors")
        tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in stored.items()}
        self.feature_layers = truth["feature_layers"]
        self._embedding = tensors.pop("embed_tokens.weight", self.target.get_input_embeddings().weight)
        self._lm_head = tensors.pop("lm_head.weight", self.target.get_output_embeddings().weight)
        if "t2d" in tensors:
            self.token_ids = tensors.pop("t2d").nonzero()[:, 0]
            del tensors["d2t"]
        self._module = _Eagle3Module(truth, self.target.config.get_text_config().hidden_size).eval()
        self._module.load_state_dict(tensors)
        self.combine = self._module.combine

    def forward(self, input_ids, hidden_states):
        normed, outputs = self._module(self._embedding[input_ids], hidden_states)
        return normed @ self._lm_head.T, outputs


# Multi-token prediction


def _mtp_names(config):
    """Where a checkpoint has its MTP layer, and the modules around that."""
    if config["model_type"].startswith("qwen"):
        return "mtp.layers.0.", ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
    layer = f"model.layers.{config['num_hidden_layers']}."
    return layer, [layer + module for module in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]


def _one_layer(config):
    """Changes that leave a model with one layer, of the kind that MTP has."""
    changes = {"num_hidden_layers": 1}
    if config["model_type"].startswith("qwen"):
        return changes | {"layer_types": ["full_attention"]}
    firsts = {name: config[name][:1] for name in ("layer_types", "indexer_types") if config.get(name)}
    kinds = {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"], "index_topk_pattern": "F"}
    return changes | firsts | {name: value for name, value in kinds.items() if config.get(name)}


def save_with_mtp(folder, case, *, agreeing=False, **changes):
    """One of the `MTP_CASES`, with a multi-token prediction layer."""
    save_target(folder, case, predictable=agreeing, **changes)
    config = _text_config(folder)
    size, is_qwen = config["hidden_size"], config["model_type"].startswith("qwen")
    layer, modules = _mtp_names(config)
    with tempfile.TemporaryDirectory() as scratch:
        save_target(Path(scratch), case, **changes | _one_layer(config) | {"seed": 1})
        donor = {name: tensor.clone() for name, tensor in load_file(f"{scratch}/model.safetensors").items()}
    tensors = load_file(folder / "model.safetensors")
    added = {layer + name.partition("layers.0.")[2]: tensor for name, tensor in donor.items() if "layers.0." in name}
    embedding_norm, hidden_norm, final_norm = 0.2 * torch.randn(3, size) + (not is_qwen)
    projection = 0.1 * torch.randn(size, 2 * size)
    if agreeing:  # the embedding outweighs the rest, as it does in the target
        embedding_norm[:] = not is_qwen
        final_norm = _final_norm(tensors)
        projection = 3 * projection + 40 * torch.eye(size, 2 * size)
    around = (embedding_norm, hidden_norm, projection, final_norm)
    added |= {f"{module}.weight": tensor.clone() for module, tensor in zip(modules, around, strict=True)}
    if not is_qwen:
        added[f"{layer}embed_tokens.weight"] = _tensor(tensors, EMBEDDING).clone()
        added[f"{layer}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    edit_tensors(folder, lambda tensors: tensors | added)
    return folder


def export_mtp(folder, target):
    """DeepSeek's layer in a folder of its own, as SGLang's script exports it: as the layer 0, without the embedding."""
    config = json.loads((target / "config.json").read_text())
    layer, _ = _mtp_names(config)
    tensors = {
        name.replace(layer, "model.layers.0."): tensor
        for name, tensor in load_file(target / "model.safetensors").items()
        if name.startswith(layer) and not re.search("embed_tokens|shared_head.head", name)
    }
    folder.mkdir(exist_ok=True)
    file = "nextn_layer_parameters.safetensors"
    save_file(tensors, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(tensors, file)}))
    changes = {"num_hidden_layers": 1, "architectures": ["DeepseekV3ForCausalLMNextN"]}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


class MTPReference(HeadReference):
    """Runs the MTP layer as the only layer of a model of the target's family."""

    feature_layers = ()

    def __init__(self, target):
        super().__init__(target)
        whole = json.loads((target / "config.json").read_text())
        config = whole.get("text_config") or whole
        layer, modules = _mtp_names(config)
        stored = load_file(target / "model.safetensors")
        *norms, self._projection, final_norm = (stored.pop(f"{module}.weight") for module in modules)

        first_layer = next(
            name for name in stored if name.endswith("layers.0.input_layernorm.weight") and "mtp" not in name
        )
        first_layer = first_layer.removesuffix("input_layernorm.weight")
        tensors = {name: tensor for name, tensor in stored.items() if "layers." not in name}
        tensors[first_layer.replace("layers.0.", "norm.weight")] = final_norm
        for name, tensor in stored.items():
            if name.startswith(layer) and not re.search("embed_tokens|shared_head", name):
                tensors[name.replace(layer, first_layer)] = tensor
        config |= _one_layer(config)
        with tempfile.TemporaryDirectory() as scratch:
            save_file(tensors, f"{scratch}/model.safetensors", {"format": "pt"})
            Path(scratch, "config.json").write_text(json.dumps(whole))
            self._decoder = Oracle(Path(scratch)).model.get_decoder()
        self._norms = [type(self._decoder.norm)(len(weight), config["rms_norm_eps"]) for weight in norms]
        for norm, weight in zip(self._norms, norms, strict=True):
            norm.load_state_dict({"weight": weight})

    def combine(self, features):
        return features[0]

    def forward(self, input_ids, hidden_states):
        inputs = (self.target.get_input_embeddings()(input_ids), hidden_states)
        x = torch.cat([norm(each) for norm, each in zip(self._norms, inputs, strict=True)], dim=-1) @ self._projection.T
        outputs = self._decoder(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]
        return self.target.get_output_embeddings()(outputs), outputs
