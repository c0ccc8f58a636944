"""Config overrides, named chat templates and tiktoken's formats, through a cluster."""

import json
import shutil

import pytest

from pdserve.api.input.chat_template.named import NAMED_TEMPLATES
from pdserve.api.input.tokenizer import Tokenizer
from tests.support.cluster import body, events, run_pdserve
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.tiktoken_files import ranked_tokens, save_kimi, save_tekken

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "the cat"}], "max_tokens": 40, "seed": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
QWEN3_5 = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}


def chat(server, **fields):
    response = server.post(CHAT, HELLO | fields)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.matrix
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_yarn_by_flag_lengthens_the_context_as_an_edited_config_does(servers, tmp_path, family):
    fields = QWEN3_5 if family == "qwen3_5" else {"head_dim": 16}
    folder = save_tiny(tmp_path / "model", family, max_position_embeddings=64, **fields)
    edited = shutil.copytree(folder, tmp_path / "edited")
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["rope_parameters"] |= YARN
    (edited / "config.json").write_text(json.dumps(config))

    overrides = {"text_config": {"rope_parameters": YARN}} if family == "qwen3_5" else {"rope_scaling": YARN}
    flags = {"json_model_override_args": json.dumps(overrides), "context_length": 256}
    cluster = servers.start("up", model=folder, threads=1, dtype="float32", **flags).wait()
    tokens = prompt(200)
    result = cluster.generate(body(tokens))
    logprobs = [entry[0] for entry in result["meta_info"]["output_token_logprobs"]]
    Oracle(edited).assert_greedy(tokens, result["output_ids"], logprobs)


@pytest.mark.matrix
def test_workers_with_other_overrides_have_another_fingerprint(servers, tiny, colocated):
    changed = servers.start("serve", model=tiny, threads=1, json_model_override_args='{"rms_norm_eps": 0.5}').wait()
    ours, theirs = (server.get("/health").json()["fingerprint"] for server in (changed, colocated))
    assert {name for name in ours if ours[name] != theirs[name]} == {"config field rms_norm_eps"}


@pytest.mark.matrix
def test_a_profile_is_of_the_changed_config_and_repeats_the_flag(tiny, tmp_path):
    overrides, path = '{"max_position_embeddings":777}', tmp_path / "profile.json"
    words = ["--model", tiny, "--gpu", "h100", "--json-model-override-args", overrides, "--output-file", path]
    result = run_pdserve("plan", "profile", *words)
    assert f"--json-model-override-args '{overrides}'" in result.stdout, result.stderr
    assert json.loads(path.read_text())["context"] == 777


@pytest.mark.parametrize("kind", cases("tekken", rest=["kimi"]))
def test_a_named_template_and_a_grammar_work_with_these_tokenizers(servers, tmp_path, kind):
    save, name, stop = (save_tekken, "mistral", "[INST]") if kind == "tekken" else (save_kimi, "chatml", "<|im_end|>")
    tokenizer = Tokenizer(save(tmp_path))
    (eos,) = tokenizer.eos_token_ids
    save_tiny(tmp_path, "llama", vocab_size=len(ranked_tokens()) + 256, eos_token_id=eos)
    server = servers.start("serve", model=tmp_path, threads=1, chat_template=name).wait()

    reply = chat(server, regex="the 中文🙂[0-9]{4}")
    text = reply["choices"][0]["message"]["content"]
    assert (text[:7], len(text), reply["choices"][0]["finish_reason"]) == ("the 中文🙂", 11, "stop")
    with server.stream(CHAT, HELLO | {"regex": "the 中文🙂[0-9]{4}", "stream": True}) as stream:
        deltas = [event["choices"][0]["delta"] for event in events(stream) if event != "[DONE]"]
    assert "".join(delta["content"] for delta in deltas) == text

    # As in SGLang, the prompt gets the BOS that a completion's would.
    rendered = Tokenizer(tmp_path, NAMED_TEMPLATES[name].jinja).render_chat(
        HELLO["messages"], {}, add_generation_prompt=True
    )
    completion = server.post("/v1/completions", {"prompt": rendered, "max_tokens": 1}).json()
    assert reply["usage"]["prompt_tokens"] == completion["usage"]["prompt_tokens"]

    stop_id = next(id for id, spelling in tokenizer.special_tokens.items() if spelling == stop)
    stopped = chat(server, logit_bias={stop_id: 100})
    assert (stopped["choices"][0]["message"]["content"], stopped["usage"]["completion_tokens"]) == ("", 1)
    assert chat(server, logit_bias={stop_id: 100}, ignore_eos=True)["usage"]["completion_tokens"] == 40
