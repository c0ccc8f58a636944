"""`pdserve plan` as a user calls it."""

import json
import re
from pathlib import Path

import msgspec
import pytest
import transformers
import yaml

from pdserve.cli import parse
from pdserve.errors import StartupError
from pdserve.loadgen.results import save
from pdserve.planner import search
from pdserve.planner.cluster import SimulatedCluster
from pdserve.planner.costs import AttentionSpan
from pdserve.planner.profile import load
from tests.support.needs import cases
from tests.support.profiles import profile, requests, setting, size
from tests.support.quantize import FORMATS

LONG_PROMPTS = ["--random-input-len=600", "--random-output-len=30", "--random-range-ratio=0.5"]
LLAMA_8B = {
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4"}


@pytest.fixture(params=cases(30, rest=[120]))
def workload(request):
    return [*LONG_PROMPTS, f"--num-prompts={request.param}"]


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    def run(*words):
        arguments = parse(["plan", *map(str, words)], {})
        arguments.run(arguments)
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pdserve.cli.plan.configure_logging", lambda *_: None)
    monkeypatch.setattr("pdserve.cli.profile.configure_logging", lambda *_: None)
    save(profile(), Path("profile.json"))
    return run


def test_a_tight_limit_per_token_favours_disaggregation_which_is_drawn_and_written_as_values(plan, workload):
    said = plan("--devices=4", "--slo-ttft-ms=3000", "--slo-tpot-ms=14", *workload, "--plot=p.svg", "--helm-values=v")
    assert "Disaggregated serving wins" in said and "Run 3 prefill of 1 core + 1 decode of 1 core." in said
    assert "Gbit/s" in said and "colocated" in Path("p.svg").read_text()
    values = yaml.safe_load(Path("v").read_text())
    assert (values["prefill"]["replicas"], values["decode"]["replicas"], values["model"]["name"]) == (3, 1, "a/model")


def test_colocated_serving_wins_where_only_the_first_token_counts(plan, workload):
    assert "Colocated serving wins" in plan("--devices=2", "--slo-ttft-ms=2000", *workload, "--helm-values=v")
    assert yaml.safe_load(Path("v").read_text())["prefill"] == {"replicas": 0}


def test_a_target_rate_gets_the_fewest_devices_that_take_it(plan, workload):
    limits = ["--slo-ttft-ms=2000", "--slo-tpot-ms=14", *workload]
    prefill, decode = map(
        int, re.search(r"Run (\d+) prefill .* (\d+) decode", plan("--request-rate=8", *limits)).groups()
    )

    def within(senders, receivers):
        return int(
            re.search(r"(\d+)%", plan(f"--prefill={senders}", f"--decode={receivers}", "--request-rate=8", *limits))[1]
        )

    fewer = prefill + decode - 1
    assert within(prefill, decode) >= 90 > max(within(senders, fewer - senders) for senders in range(1, fewer))


@pytest.mark.parametrize(("devices", "rounds"), [(3, 5), pytest.param(6, 30, marks=pytest.mark.matrix)])
def test_the_search_finds_what_trying_every_split_does(devices, rounds):
    own, sizes = setting(requests([(200, 60), (500, 20), (40, 100)] * rounds, 1), 1500, 16), [size(1), size(2)]
    families, finder = (
        search.disaggregated(sizes, sizes, devices),
        search.SplitSearch(own, lambda split: SimulatedCluster(own, split)),
    )
    assert all(devices - 1 <= split.devices <= devices for splits in families for split in splits)
    assert finder.best_split(families).rate * 1.04 >= max(
        finder.highest_rate(split).rate for splits in families for split in splits
    )


def test_limits_that_nothing_meets_give_no_plan_and_no_values(plan, workload):
    for words in ("--devices=2", "--request-rate=1"):
        with pytest.raises(StartupError, match="no plan"):
            plan(words, "--slo-ttft-ms=9000", "--slo-tpot-ms=1", *workload, "--helm-values=v")
    with pytest.raises(StartupError, match="exceed the context of 8,192"):
        plan("--request-rate=1", "--slo-ttft-ms=9000", "--random-input-len=20000")
    assert not Path("v").exists()


@pytest.mark.matrix
def test_a_low_rate_gets_a_large_worker_if_only_that_meets_the_limits(plan, workload):
    save(profile(size(1), size(8)), Path("profile.json"))
    said = plan("--request-rate=0.01", "--slo-ttft-ms=9000", "--slo-tpot-ms=5", *workload)
    assert "Run 1 colocated of 8 cores." in said


def test_an_estimate_says_so_and_lies_under_the_roofline(plan):
    transformers.AutoConfig.for_model("llama", **LLAMA_8B).save_pretrained("llama")
    assert "ESTIMATE" in plan("profile", "--model=llama", "--gpu=h100")
    one, *larger = load(Path("profile.json")).sizes
    assert [each.flags for each in larger] == [{"tp_size": 2}, {"tp_size": 4}, {"tp_size": 8}]
    assert one.weight_bytes == pytest.approx(2 * 8.03e9, rel=0.01) and one.layout.bytes_per_token == 128 << 10
    assert 45e9 < one.layout.nbytes(0) < 80e9 - one.weight_bytes
    span = AttentionSpan(one.layout.components)
    assert 1 < one.costs.seconds(span.decoding([1])) / (15e9 / 3350e9) < 2
    assert 1 < one.costs.seconds(*span.prefill(2048, 8192)) / (2 * 7e9 * 2048 / 989e12) < 2
    assert "ESTIMATE" in plan("--prefill=1", "--decode=1", "--request-rate=1", "--num-prompts=10", "--helm-values=v")
    assert "ESTIMATE" in Path("v").read_text()


def test_an_estimate_reads_only_the_experts_that_a_step_chooses_and_spans_nodes_if_it_must(plan):
    transformers.AutoConfig.for_model("qwen3_moe", num_hidden_layers=4, num_experts=64).save_pretrained("moe")
    plan("profile", "--model=moe", "--gpu=1000,0.5,10,100")
    first = load(Path("profile.json")).sizes[0]
    assert first.flags == {"tp_size": 8, "pp_size": 2}
    assert first.costs.weights[6] > 2 * first.costs.weights[0]
    with pytest.raises(StartupError, match="does not fit"):
        plan("profile", "--model=moe", "--gpu=1000,0.5,10,100", "--sizes", 1, 2)


def estimated(plan, model, *words):
    plan("profile", f"--model={model}", *words)
    return load(Path("profile.json")).sizes


@pytest.mark.parametrize(
    ("family", "quantization", "gpu", "num_gpus", "published_bytes"),
    [
        ("gpt_oss", MXFP4, "h100", 1, 65.25e9),
        pytest.param("deepseek_v3", BLOCK_FP8, "h200", 8, 673e9, marks=pytest.mark.matrix),  # less its MTP layer
    ],
)
def test_a_quantized_model_fits_where_its_16_bit_weights_would_not(
    plan, family, quantization, gpu, num_gpus, published_bytes
):
    """The defaults of these two families are the shapes of gpt-oss-120b and DeepSeek-V3."""
    transformers.AutoConfig.for_model(family, quantization_config=quantization).save_pretrained("narrow")
    (worker,) = estimated(plan, "narrow", f"--gpu={gpu}", f"--sizes={num_gpus}")
    assert worker.weight_bytes == pytest.approx(published_bytes, rel=0.04)
    transformers.AutoConfig.for_model(family).save_pretrained("wide")
    with pytest.raises(StartupError, match="does not fit"):
        estimated(plan, "wide", f"--gpu={gpu}", f"--sizes={num_gpus}")


@pytest.mark.parametrize(
    ("method", "gpu", "bytes_per_weight", "speedup"),
    [
        ("fp8", "h100", 1, 2),
        pytest.param("fp8", "a100", 1, 1, marks=pytest.mark.matrix),
        pytest.param("int8", "h100", 34 / 32, 1, marks=pytest.mark.matrix),
        pytest.param("fp8", "100,80,3000,400,300", 1, 3, marks=pytest.mark.matrix),
    ],
)
def test_quantizing_saves_reading_but_arithmetic_only_with_fp8_cores(plan, method, gpu, bytes_per_weight, speedup):
    transformers.AutoConfig.for_model("llama", **LLAMA_8B, num_hidden_layers=2).save_pretrained("llama")
    (wide,) = estimated(plan, "llama", f"--gpu={gpu}", "--sizes=1")
    (narrow,) = estimated(plan, "llama", f"--gpu={gpu}", "--sizes=1", f"--quantization={method}")
    assert narrow.weight_bytes / wide.weight_bytes == pytest.approx(bytes_per_weight / 2, rel=0.01)
    assert narrow.costs.weights[0] / wide.costs.weights[0] == pytest.approx(bytes_per_weight / 2, rel=0.12)
    assert wide.costs.weights[-1] / narrow.costs.weights[-1] == pytest.approx(speedup, rel=0.02)

    said = plan("--prefill=1", "--decode=1", "--request-rate=1", "--num-prompts=10", "--helm-values=v")
    assert f"Every worker takes --quantization {method}" in said
    assert f"--quantization={method}" in yaml.safe_load(Path("v").read_text())["workers"]["args"]


def test_w8a8_multiplies_at_the_int8_rate(plan):
    shape = LLAMA_8B | {"num_hidden_layers": 2}
    transformers.AutoConfig.for_model("llama", **shape).save_pretrained("wide")
    w8a8 = FORMATS["ct-w8a8"].settings
    transformers.AutoConfig.for_model("llama", **shape, quantization_config=w8a8).save_pretrained("w8a8")
    (wide,), (narrow,) = (estimated(plan, model, "--gpu=a100", "--sizes=1") for model in ("wide", "w8a8"))
    assert wide.costs.weights[-1] / narrow.costs.weights[-1] == pytest.approx(2, rel=0.02)


def test_a_quantization_that_contradicts_the_checkpoint_gets_no_estimate(plan):
    transformers.AutoConfig.for_model("llama", quantization_config=BLOCK_FP8).save_pretrained("llama")
    with pytest.raises(StartupError, match="--quantization int4"):
        plan("profile", "--model=llama", "--gpu=h100", "--quantization=int4")


@pytest.mark.matrix
def test_a_weight_that_every_rank_repeats_takes_from_the_pool_of_each(plan):
    shape = {"num_hidden_layers": 2, "q_lora_rank": 100_000, "max_position_embeddings": 65536}
    transformers.AutoConfig.for_model("deepseek_v3", **shape).save_pretrained("mla")
    (worker,) = estimated(plan, "mla", "--gpu=1000,10,3000,400", "--sizes=8")
    repeated = 2 * 100_000 * 7168 * 2  # q_a_proj
    on_rank = repeated + (worker.weight_bytes - repeated) / 8
    assert worker.layout.nbytes(0) == pytest.approx(0.88 * 10e9 - on_rank, rel=0.01)


def test_a_profile_of_the_first_format_opens_however_it_was_saved(plan, workload):
    stored = Path(__file__).with_name("format-1.json")
    text = json.dumps(json.loads(stored.read_text()), indent=1)
    Path("saved.json").write_bytes(("\n" + text + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"))
    assert json.loads(msgspec.json.encode(load(Path("saved.json")))) == json.loads(text)
    assert "100%" in plan("--profile=saved.json", "--prefill=1", "--decode=1", "--request-rate=1", *workload)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format":1', '"format":2', "Upgrade"),
        ('"tokens":[1,101]', '"tokens":[1,1]', "must rise"),
        ('"page_size":16', '"page_size":0', "layout"),
        ('"tp_size":1', '"tp_size":0', "layout"),
        ('"links":[', '"lynx":[', "links"),
    ],
)
def test_a_damaged_profile_is_refused_by_name(plan, old, new, cause):
    Path("profile.json").write_text(Path("profile.json").read_text().replace(old, new))
    with pytest.raises(StartupError, match=cause):
        plan("--devices=2", "--slo-ttft-ms=1")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--devices=2 --slo-tpot-ms=1", "--slo-ttft-ms"),
        ("--devices=2 profile --model=a", "come after"),
        ("--slo-ttft-ms=1", "--devices"),
        ("--prefill=1 --request-rate=1", "go together"),
        ("--devices=2 --slo-ttft-ms=1 --auto-balance", "starts from"),
        ("profile", "--model or --workers"),
        ("profile --model=a --gpu=h1000", "h100"),
    ],
)
def test_a_command_that_lacks_something_says_what(words, cause, capsys):
    with pytest.raises(SystemExit):
        parse(["plan", *words.split()], {})
    assert cause in capsys.readouterr().err


def test_a_plan_counts_on_drafts_only_with_their_acceptance_and_its_values_carry_the_flags(plan):
    def milliseconds_per_token(*words):
        said = plan("--prefill=1", "--decode=1", "--request-rate=0.01", "--num-prompts=10", "--helm-values=v", *words)
        return float(re.findall(r"([\d.]+) / [\d.]+", said)[1]), said

    with pytest.raises(StartupError, match="needs a profile that was made with a --speculative-algorithm"):
        milliseconds_per_token("--draft-acceptance=0.5")
    flags = {"speculative_algorithm": "NGRAM", "speculative_num_steps": 4}
    save(msgspec.structs.replace(profile(), flags=flags), Path("profile.json"))
    assert milliseconds_per_token()[0] == pytest.approx(10)
    milliseconds, said = milliseconds_per_token("--draft-acceptance=0.5")
    assert milliseconds == pytest.approx(12 / 1.75, rel=0.02)
    assert re.search(r"1 +2 +1.75 +1.46", said) and re.search(r"64 +0 +1.00 +1.00", said)
    assert "--speculative-algorithm=NGRAM" in yaml.safe_load(Path("v").read_text())["workers"]["args"]


@pytest.mark.parametrize("algorithm", cases("EAGLE3", rest=["STANDALONE"]))
def test_an_estimate_makes_room_for_the_drafter(plan, algorithm):
    transformers.AutoConfig.for_model("llama", **LLAMA_8B | {"num_hidden_layers": 8}).save_pretrained("llama")
    transformers.AutoConfig.for_model("llama", **LLAMA_8B | {"num_hidden_layers": 1}).save_pretrained("draft")
    words = ["--gpu=h100", "--sizes", 1, 2]
    plain, _ = estimated(plan, "llama", *words)
    words += [f"--speculative-algorithm={algorithm}", "--speculative-draft-model-path=draft"]
    one, two = estimated(plan, "llama", *words)
    assert load(Path("profile.json")).speculation.max_drafts == 7
    assert one.drafter.bytes_per_token == plain.layout.bytes_per_token // 8
    assert 1 / 8 < one.drafter.pass_cost < 1 / 2 and 1 / 8 < two.drafter.pass_cost < 1 / 2  # its LM head is as large
    assert one.weight_bytes - plain.weight_bytes > 2 * 218e6  # a layer

    memory = one.weight_bytes + one.layout.nbytes(0) + one.drafter.pool_bytes
    assert memory == pytest.approx(plain.weight_bytes + plain.layout.nbytes(0), rel=0.001)


@pytest.mark.matrix
def test_an_estimate_for_nextn_has_one_more_layer(plan):
    transformers.AutoConfig.for_model("deepseek_v3", num_hidden_layers=4).save_pretrained("deepseek")
    (size,) = estimated(plan, "deepseek", "--gpu=h200", "--sizes=1", "--speculative-algorithm=NEXTN")
    assert size.drafter.bytes_per_token == size.layout.bytes_per_token // 4
