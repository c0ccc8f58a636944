"""Checkpoints to test with, and transformers as the oracle."""

import copy
import json
import random
from functools import partial

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pdserve.models.registry import ALIASES, WRAPPERS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
VOCAB = 259
END = 258

ONLY_WRAPPED = {WRAPPERS[wrapper]: wrapper for wrapper in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")}
"""The text models for which transformers has no causal LM, each with the wrapper that it is saved in."""
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "patch_size": 2}
TOWERS = {
    "llama4": VISION | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16),
    "qwen2_vl": QWEN_VISION | {"embed_dim": 16},
    "qwen2_5_vl": QWEN_VISION | {"out_hidden_size": 16},
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        QWEN_VISION | {"out_hidden_size": 16, "num_position_embeddings": 4, "deepstack_visual_indexes": []},
    ),
    "gemma4": None,
    "gemma4_unified": None,
}
"""A small `vision_config` for each wrapper that `VISION` does not suit."""

transformers.utils.logging.disable_progress_bar()


def save_tiny(folder, family, *, tokenizer=False, seed=0, shard=None, dtype=torch.float32, **changes):
    """Saves a small random model. If `family` is a wrapper, the `changes` are to its text model."""
    fields = {
        "vocab_size": VOCAB,
        "hidden_size": 72,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "max_position_embeddings": 512,
        "bos_token_id": 257,
        "eos_token_id": END,
        "pad_token_id": None,
        "initializer_range": 0.2,
    }
    if family != "gpt2":
        fields |= {"intermediate_size": 100, "num_key_value_heads": 2}
    torch.manual_seed(seed)
    model = _random_model(ONLY_WRAPPED.get(family, family), fields | changes)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases start at 0 and norms at 1, which would hide them
            parameter.data += 0.2 * torch.randn_like(parameter)
    for name, tensor in model.state_dict().items():
        if name.endswith("bias") and not tensor.any():  # those of experts are matrices, and those of routers buffers
            tensor += 0.2 * torch.randn_like(tensor)
        if name.endswith("layer_scalar"):
            tensor.uniform_(0.5, 1.5)
        if name.endswith("tid2eid"):  # the hash router's table starts at zeros
            tensor[:] = torch.rand(len(tensor), model.config.n_routed_experts).topk(tensor.shape[1]).indices
        if name.endswith("A_log"):  # as drawn, nearly every head would forget its state within a token or two
            tensor[:] = torch.linspace(-5, 2, len(tensor))[torch.randperm(len(tensor))]
    model.to(dtype).save_pretrained(folder, **({"max_shard_size": shard} if shard else {}))
    if family in ALIASES:
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": family}))
    if tokenizer:
        save_tokenizer(folder)
    return folder


def _random_model(family, fields):
    if family not in WRAPPERS:
        config = transformers.AutoConfig.for_model(ALIASES.get(family, family), **fields)
        return transformers.AutoModelForCausalLM.from_config(config)
    fields = {"model_type": WRAPPERS[family], "tie_word_embeddings": False} | fields
    if family in ("gemma4", "gemma4_unified") and fields["pad_token_id"] is None:
        fields["pad_token_id"] = 256  # which it puts in place of images, even if there are none
    config = transformers.AutoConfig.for_model(
        family,
        text_config=fields,
        vision_config=copy.deepcopy(TOWERS.get(family, VISION)),
        **{name: fields[name] for name in ("pad_token_id", "initializer_range", "tie_word_embeddings")},
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def save_tokenizer(folder):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(["<role>", "<begin>", "<end>"])
    template = "{% for m in messages %}<role>{{ m.role }}\n{{ m.content }}<end>{% endfor %}<role>assistant\n"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", chat_template=template
    ).save_pretrained(folder)


def prompt(length, seed=0, vocab=256):
    return random.Random(f"{length} {seed}").choices(range(vocab), k=length)


class Oracle:
    def __init__(self, folder, dtype=torch.float32):
        family = transformers.PreTrainedConfig.get_config_dict(folder)[0]["model_type"]
        plain = family in ("llama", "gpt2")
        options = {} if plain else {"attn_implementation": "eager", "experts_implementation": "eager"}
        if family in ALIASES:
            options["config"] = transformers.CONFIG_MAPPING[ALIASES[family]].from_pretrained(folder)
            options["config"].model_type = ALIASES[family]
        auto = transformers.AutoModelForImageTextToText if family in WRAPPERS else transformers.AutoModelForCausalLM
        self.model = auto.from_pretrained(folder, dtype=dtype, **options).eval()
        for module in self.model.modules():
            if type(module).__name__ == "Gemma3Attention":  # which reads its cap, but does not pass it on
                module.forward = partial(module.forward, softcap=module.attn_logit_softcapping)
            # transformers 5.17 ignores these two fields, which later releases honour.
            if type(module).__name__ == "NemotronHMamba2Mixer":
                module.time_step_limit = self.model.config.time_step_limit
            if type(module).__name__ == "GptOssExperts":
                module.limit = vars(self.model.config).get("swiglu_limit", module.limit)

    @torch.no_grad()
    def logprobs(self, prompt, output):
        """A row for each output token, given all the tokens before it."""
        logits = self.model(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits
        return logits[0].float().log_softmax(-1)

    def assert_greedy(self, prompt, output, logprobs):
        """Each token being the oracle's best after the same prefix is the same as its greedy run being equal."""
        expected = self.logprobs(prompt, output)
        assert output == expected.argmax(-1).tolist()
        torch.testing.assert_close(torch.tensor(logprobs), expected.max(-1).values, atol=1e-3, rtol=0)

    def assert_scored(self, prompt, output, logprobs):
        expected = self.logprobs(prompt, output)[range(len(output)), output]
        torch.testing.assert_close(torch.tensor(logprobs), expected, atol=1e-3, rtol=0)

    def assert_prompt_scored(self, prompt, start, logprobs):
        """`logprobs` are those of the tokens after the one at `start`."""
        self.assert_scored(prompt[: start + 1], prompt[start + 1 :], logprobs)
