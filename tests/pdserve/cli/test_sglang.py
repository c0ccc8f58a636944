"""Launch scripts that were written for SGLang."""

import argparse
import logging
import re
import shlex
from pathlib import Path

import pytest
from sglang_router.router_args import RouterArgs

from pdserve.cli import flags, lb, parse, vllm
from pdserve.cli.sglang import environment, tables
from pdserve.config import WorkerConfig, flag_name
from pdserve.errors import StartupError
from pdserve.system import devices
from tests.support.cluster import Servers, answer, body, free_port, http, with_variables

PAGE = (Path(__file__).parents[3] / "docs/guides/sglang.md").read_text()
DP_ATTENTION = "serve --model m --tp 2 --dp 2 --enable-dp-attention"


def parsed(line, **variables):
    return parse(shlex.split(line), variables)


def settings(line, **variables):
    arguments = parsed(line, **variables)
    return flags.values(arguments, [*flags.FIELDS, "command"])


def configured(line):
    return devices.config_for_device("colocated", "cpu", flags.values(parsed(line), flags.FIELDS))


@pytest.fixture
def refusal(capsys):
    def refuse(line, **variables):
        with pytest.raises(SystemExit, match="2"):
            parsed(line, **variables)
        (error,) = capsys.readouterr().err.splitlines()
        return error

    return refuse


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("serve --disaggregation-mode null --disaggregation-transfer-backend nixl", "serve"),
        ("serve --disaggregation-mode=prefill --disaggregation-bootstrap-port 9", "prefill --bootstrap-port 9"),
        ("serve --disaggregation-mode decode --disaggregation-bootstrap-port=9", "decode --peer-bootstrap-port 9"),
        ("decode --disaggregation-mode decode --pdlb-url http://a:1", "decode --lb-url http://a:1"),
        ("up --tp 4 --data-parallel-size=2 --mem-fraction .5", "up --tp-size 4 --dp-size 2 --mem-fraction-static .5"),
        ("up --dtype=half --kv-cache-dtype fp8_e4m3", "up --dtype float16 --kv-cache-dtype fp8"),
        ("serve --chunked-prefill-size -1 --log-level WARN", "serve --chunked-prefill-size 16384 --log-level warning"),
        ("up --disaggregation-transfer-backend mooncake_tcp", "up --transfer-backend mooncake --transfer-protocol tcp"),
        ("prefill --disaggregation-ib-device a,b", "prefill --transfer-backend mooncake --ib-device a,b"),
        ("up --transfer-backend nixl --disaggregation-ib-device a", "up --transfer-backend nixl --ib-device a"),
        ("serve --trust-remote-code --cuda-graph-bs 1 2 4 --cpu-offload-gb 0 --port 1", "serve --port 1"),
        ("serve --model-impl sglang --json-model-override-args {}", "serve --model-impl pdserve"),
        ("up --speculative-algo=ngram --speculative-adaptive", "up --speculative-algorithm NGRAM"),
        ("serve --speculative-algorithm Eagle", "serve --speculative-algorithm NEXTN"),
        ("serve --speculative-algorithm None --speculative-draft-model d", "serve --speculative-algorithm none"),
        (
            "up --speculative-algo eagle3 --speculative-draft-model=Dd --speculative-draft-model-quantization unquant",
            "up --speculative-algorithm EAGLE3 --speculative-draft-model-path Dd",
        ),
        ("serve --kv-cache-dtype bf16", "serve --kv-cache-dtype bfloat16"),
        ("serve --context-len 32Ki --max-total-tokens=25.6k", "serve --context-length 32768 --max-total-tokens 25600"),
        ("serve --tokenizer-mode auto --weight-version default --ep-dispatch-algorithm static", "serve"),
        (
            """decode --base-gpu-id 1 --disaggregation-ib-device '{"0": "a", "1": "b", "2": "c,d"}'""",
            """decode --base-gpu-id 1 --transfer-backend mooncake --ib-device '{"0": "b", "1": "c,d"}'""",
        ),
    ],
)
def test_their_spelling_means_ours(theirs, ours):
    assert settings(f"{theirs} --model-path m") == settings(f"{ours} --model m")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve --speculative-algo dflash", "--speculative-algo DFLASH: pdserve does not support that algorithm"),
        ("serve --speculative-algorithm NGRAM --speculative-ngram-external-corpus-path a", "external corpus"),
        ("serve --speculative-algorithm medusa", "invalid choice: 'MEDUSA'"),
        ("serve --speculative-algorithm", "expected one argument"),
        ("up --speculative-algorithm standalone", "STANDALONE needs a smaller model"),
        ("up --speculative-algorithm EAGLE3", "EAGLE3 needs a head for this model, in --speculative-draft-model-path"),
        ("serve --speculative-draft-model d", "--speculative-algorithm"),
        ("serve --speculative-algo NGRAM --speculative-draft-model d", "takes no --speculative-draft-model-path"),
        (
            "serve --speculative-algo NEXTN --speculative-draft-model-revision r",
            "needs a --speculative-draft-model-path",
        ),
        ("serve --speculative-algo NGRAM --speculative-num-draft-tokens 1", "leaves room for none"),
        ("""serve -sc '{"method": "ngram"}'""", "-sc is vLLM's flag: use --speculative-algorithm"),
        ("up --lora-paths a b --torchao-config=x", "--lora-paths: pdserve does not support LoRA. --torchao-config: "),
        ("decode --disaggregation-transfer-backend mori", "--disaggregation-transfer-backend mori: "),
        ("serve --enable-priority-scheduling --schedule-low-priority-values-first", "low priorities first"),
        ("serve --cpu-offload-gb 4", "offloading"),
        ("serve --disaggregation-mode both", "prefill, decode or null"),
        ("prefill --disaggregation-mode decode", "contradicts"),
        ("serve --tensor-parallel 2", "unrecognized arguments: --tensor-parallel"),
        ("serve --enable-metrics --port 1 2", "unrecognized arguments: 2"),
        ("serve --transfer-backend tcp", "unrecognized"),
        ("--port 1", "a command must come first"),
        ("serve --tokenizer-mode slow", "--tokenizer-mode: pdserve does not support other tokenizers"),
        ("serve --tokenizer-mode mistral", "--tokenizer-mode: "),
        ("serve --model-impl mindspore", "--model-impl mindspore: "),
        ("serve --ep-dispatch-algorithm fake", "--ep-dispatch-algorithm fake: "),
        ("serve --deepep-mode auto --deepep-dispatcher-output-dtype nvfp4", "--deepep-dispatcher-output-dtype nvfp4: "),
        ("serve --decode-attention-backend dual_chunk_flash_attn", "over chunks"),
        ("serve --trust-remote-code -z awq", "unrecognized arguments: -z"),
        ("serve --context-length 32K", "'32K' is not a whole number"),
        ("""decode --base-gpu-id 2 --disaggregation-ib-device '{"0": "a"}'""", "no entry for GPU 2"),
        ("decode --disaggregation-ib-device {0:a}", "must be a list of devices, or JSON"),
        ("decode --disaggregation-ib-device absent.json", "cannot read absent.json"),
        ("""up --disaggregation-ib-device '{"0": "a"}'""", "give --ib-device by rank"),
        ("serve --max-model-len 4096", "--max-model-len is vLLM's flag: use --context-length"),
        ("up --enable-metrics -tp 2", "-tp is vLLM's flag: use --tp-size"),
        ("decode --max_num_seqs=8 --hf-overrides.rope_theta 1", "use --max-running-requests. --hf-overrides.rope"),
    ],
)
def test_what_we_lack_is_refused_by_name(refusal, line, cause):
    assert cause in refusal(f"{line} --model m")


def test_the_log_says_what_becomes_of_a_tree_and_of_looser_acceptance():
    line = "serve --model m --speculative-algorithm EAGLE --speculative-num-steps 5 --speculative-eagle-topk 8"
    assert parsed(f"{line} --speculative-num-draft-tokens 64 --speculative-accept-threshold-acc 0.9").unused == [
        "--speculative-eagle-topk (a chain of up to 5 tokens is drafted, and no tree)",
        "--speculative-accept-threshold-acc (a draft is accepted only if it is the token that would have come)",
        "--speculative-num-draft-tokens above 16 (a chain of up to 5 tokens is drafted)",
    ]
    assert parsed("up --model m --speculative-algorithm NGRAM --speculative-num-steps 40").unused == [
        "--speculative-num-steps above 15 (a chain of up to 15 tokens is drafted)"
    ]


def test_rdma_devices_by_gpu_may_come_in_a_file(tmp_path):
    (tmp_path / "devices.json").write_text('{"2": "a", "3": "b"}', "utf-8-sig")
    line = f"prefill --model m --base-gpu-id 3 --disaggregation-ib-device {tmp_path}/devices.json"
    assert parsed(line).ib_device == '{"0": "b"}'


@pytest.mark.parametrize(
    ("line", "running", "chunk", "slots"),
    [
        (f"{DP_ATTENTION} --max-running-requests 16 --chunked-prefill-size 2048", 8, 1024, None),
        (f"{DP_ATTENTION} --max-running-requests 5 --max-mamba-cache-size 40", 2, 512, 20),
        (f"{DP_ATTENTION} --chunked-prefill-size -1", 64, 16384, None),
        (f"{DP_ATTENTION} --chunked-prefill 0 --chunked-prefill-size 100", 64, 50, None),
        ("serve --model m --dp 2 --max-running-requests 16 --chunked-prefill-size 2048", 16, 2048, None),
        ("serve --model m --tp 96 --dp 96 --enable-dp-attention --max-running-requests 46080", 480, 512, None),
    ],
)
def test_dp_attention_divides_the_limits_that_are_given_among_the_replicas(line, running, chunk, slots):
    config = configured(line)
    assert config.max_running_requests == running
    assert config.chunked_prefill_size == chunk
    assert config.max_mamba_cache_size == slots


def test_the_limit_on_running_requests_is_that_of_one_replica():
    given = {"tp_size": 96, "dp_size": 96, "max_running_requests": 46080}
    assert (
        devices.config_for_device("decode", "cuda", given | {"enable_dp_attention": True}).max_running_requests == 480
    )
    with pytest.raises(StartupError, match="Lower --max-running-requests to 4096 or less"):
        devices.config_for_device("decode", "cuda", given)
    with pytest.raises(StartupError, match="divide --max-running-requests 1, which leaves each with none"):
        configured(f"{DP_ATTENTION} --max-running-requests 1")


def test_dp_attention_with_one_replica_is_off():
    assert configured("serve --model m --tp 2 --enable-dp-attention") == configured("serve --model m --tp 2")


@pytest.mark.matrix
def test_the_workers_of_up_divide_the_limits_once(tiny):
    words = shlex.split("--tp 2 --dp 2 --enable-dp-attention --max-running-requests 16 --chunked-prefill-size 2048")
    with Servers() as servers:
        up = servers.start("up", "--model-path", tiny, "--threads", 1, *words).wait()
        info = up.get("/get_server_info").json()
        assert [state["effective_max_running_requests_per_dp"] for state in info["internal_states"]] == [8, 8]
        assert [worker["chunked_prefill_size"] for worker in info["prefill"] + info["decode"]] == [1024, 1024]
        assert info["decode"][0]["max_running_requests"] == 16
        assert len(answer(up.post("/generate", body("hi")).json())[1]) == 8


def test_what_has_no_effect_is_listed_in_one_line(caplog, monkeypatch):
    monkeypatch.setattr(flags, "log", logging.getLogger("test"))
    line = "serve --model m --device cpu --mem-fraction 0.8 --trust-remote-code --schedule-policy lpm"
    arguments = parsed(line, SGLANG_DISAGGREGATION_WAITING_TIMEOUT="1", HOST_IP="10.0.0.1")
    config = devices.resolve_config("colocated", flags.values(arguments, flags.FIELDS))
    flags.log_unused(arguments, config)
    assert config == WorkerConfig("colocated", "m", speculative_algorithm="auto")
    assert caplog.messages == [
        "these have no effect here: --trust-remote-code, --schedule-policy, SGLANG_DISAGGREGATION_WAITING_TIMEOUT, "
        "HOST_IP, --mem-fraction-static"
    ]


@pytest.mark.parametrize(
    ("variables", "name", "value", "beaten_by"),
    [
        ({"SGLANG_NUM_RESERVED_DECODE_TOKENS": "99"}, "num_reserved_decode_tokens", 99, 64),
        ({"SGLANG_HEALTH_CHECK_TIMEOUT": "7"}, "health_check_timeout", 7, 20),
        ({"SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "0.5"}, "heartbeat_timeout", 4, 9),
        ({"SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE": "3"}, "heartbeat_timeout", 15, 4),
        ({"HOST_IP": "10.0.0.2", "SGLANG_HOST_IP": "10.0.0.1"}, "advertise_host", "10.0.0.1", "a"),
        ({"SGLANG_HOST_IP": "", "SGLANG_LOCAL_IP_NIC": "lo"}, "advertise_host", "127.0.0.1", "a"),
        ({"PDSERVE_API_KEY": "k", "DISAGGREGATION_TEST_FAILURE_PROB": "0.0"}, "api_key", "k", "other"),
    ],
)
def test_a_variable_works_and_a_flag_beats_it(variables, name, value, beaten_by):
    line = "decode --model m --host 0.0.0.0"
    assert settings(line, **variables)[name] == value
    assert settings(f"{line} {flag_name(name)}={beaten_by}", **variables)[name] == beaten_by


@pytest.mark.parametrize(
    "assignment",
    [
        *("SGLANG_NUM_RESERVED_DECODE_TOKENS=many", "SGLANG_HEALTH_CHECK_TIMEOUT=-1", "SGLANG_LOCAL_IP_NIC=absent0"),
        *("SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL=nan", "SGLANG_DISAGGREGATION_NIXL_BACKEND=LIBFABRIC"),
        *("DISAGGREGATION_TEST_FAILURE_PROB=0.05", "SGLANG_TEST_DISAGG_FAILURE_PROB=1", "PDSERVE_API_KEY="),
        *("SGLANG_DEFAULT_THINKING=true", "SGLANG_MAX_THINK_TOKENS=0", "SGLANG_MAX_NEW_TOKENS_LIMIT=100"),
        *("SGLANG_TOOL_STRICT_LEVEL=2", "SGLANG_FORWARD_UNKNOWN_TOOLS=1", "SGLANG_RETURN_ORIGINAL_LOGPROB=0"),
        *("SGLANG_USE_MODELSCOPE=True", "SGLANG_EXTERNAL_MODEL_PACKAGE=mine", "SGLANG_REQ_RUNNING_TIMEOUT=30"),
    ],
)
def test_a_bad_variable_is_named(refusal, assignment):
    name, value = assignment.split("=")
    assert name in refusal("prefill --model m --host ::", **{name: value})


def test_variables_that_ask_for_nothing_are_accepted(tmp_path):
    variables = {"SGLANG_DEFAULT_THINKING": "False", "SGLANG_MAX_THINK_TOKENS": "-1"}
    variables |= {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1", "SGLANG_USE_MODELSCOPE": "true"}
    line = f"serve --model {tmp_path}"
    assert settings(line, **variables) == settings(line)


def test_vllms_key_is_reported_as_having_no_effect():
    assert parsed("serve --model m", VLLM_API_KEY="k").unused == ["VLLM_API_KEY (set PDSERVE_API_KEY)"]
    assert parsed("serve --model m --api-key k", VLLM_API_KEY="k").unused == []


def test_a_key_is_in_no_error_or_repr(refusal):
    for words in ("--api-key secreté", "--api-key a secret", "--apikey secret", "--admin-api-key=secret"):
        assert "secret" not in refusal(f"serve --model m {words}")
    assert "secret" not in refusal("lb", PDSERVE_API_KEY="secret\n") + refusal("--api-key secret lb")
    assert "secret" not in repr(WorkerConfig("decode", "m", api_key="secret"))


@pytest.mark.parametrize(
    "words",
    [
        "--pd-disaggregation --mini-lb --prefill http://a:1 7 --prefill http://b:1 none --decode http://c:1 --decode http://d:1",
        "--prefill http://a:1 http://b:1 --prefill-bootstrap-ports 7 None --decode http://c:1 http://d:1",
        "--prefill http://a:1,http://b:1 --prefill-bootstrap-ports 7,none --decode http://c:1,http://d:1",
    ],
)
def test_workers_are_listed_as_for_either_balancer(words):
    prefill = [("prefill", "http://a:1", 7), ("prefill", "http://b:1", None)]
    assert parsed(f"lb {words}").members == [*prefill, ("decode", "http://c:1", None), ("decode", "http://d:1", None)]


def test_the_balancers_flags_reach_its_settings(refusal):
    own = lb.build_settings(
        parsed("lb --timeout 9 --disable-retries --policy po2 --prefill-policy cache_aware --cache-threshold 1")
    )
    assert (own.request_timeout, own.attempts) == (9, 1)
    assert own.policies == {"prefill": "cache_aware", "decode": "power_of_two"}
    words = "--max-concurrent-requests 5 --queue-size 0 --queue-timeout-secs 6 --shutdown-grace-period-secs 7"
    own = lb.build_settings(parsed(f"lb {words} --strict-roles --local-prefill-below 8"))
    assert (own.max_concurrent_requests, own.queue_size, own.queue_timeout, own.drain_timeout) == (5, 0, 6, 7)
    assert (own.strict_roles, own.local_prefill_below) == (True, 8)
    bodies = "--max-body-memory 64"  # `up` has the workers' default for it
    assert lb.build_settings(parsed(f"lb --max-concurrent-requests -1 {bodies}")) == lb.build_settings(
        parsed(f"up --model m {bodies}")
    )
    own = parsed("lb --cors-allowed-origins http://a:3000 https://b --allowed-hosts c --trust-network")
    assert own.cors_allowed_origins == ("http://a:3000", "https://b")
    assert (own.allowed_hosts, own.trust_network, own.unused) == (("c",), True, [])
    assert "0 or more" in refusal("lb --queue-size -1")
    assert "follows no URL" in refusal("lb --prefill http://a:1 7 8")
    assert "rate limits" in refusal("lb --rate-limit-tokens-per-second 5")


def test_no_flag_of_sglangs_router_is_unknown():
    RouterArgs.add_cli_args(parser := argparse.ArgumentParser(add_help=False))
    unknown = []
    for flag in re.findall(r"\[(--[\w-]+)", parser.format_usage()):
        try:
            unknown += tables.BALANCER.translate([flag])[0][:1]
        except lb.UsageError:
            continue
    assert set(unknown) <= {*map(flag_name, vars(parsed("lb")))}


def test_no_pattern_catches_a_flag_of_our_own():
    for table, line in ((tables.WORKER, "up --model m"), (tables.WORKER, "decode --model m"), (tables.BALANCER, "lb")):
        ours = list(map(flag_name, vars(parsed(line))))
        assert table.translate(ours) == (ours, [])


def test_the_advice_on_vllms_flags_names_flags_of_our_own_and_hides_none():
    ours = {flag_name(name) for line in ("up --model m", "decode --model m") for name in vars(parsed(line))}
    assert set(re.findall(r"--[\w-]+", " ".join(vllm.ADVICE))) <= ours
    assert not ours & set(" ".join(vllm.ADVICE.values()).split())


def test_the_page_on_vllm_lists_exactly_what_the_code_knows():
    page = (Path(__file__).parents[3] / "docs/guides/vllm.md").read_text()
    known = [f"| {listed(theirs)} | {advice} |" for advice, theirs in vllm.ADVICE.items()]
    assert [line for line in page.splitlines() if line.startswith("| `-")] == known


def listed(words):
    return ", ".join(f"`{word.replace('=', ' ')}`" for word in words.split())


def rows(table):
    return [
        [f"| {listed(theirs)} | `{ours}` |" for ours, theirs in table.aliases.items()]
        + [f"| `{theirs}` | `{ours}` |" for theirs, ours in table.values.items()],
        [f"| {listed(patterns)} | {why} |" for why, patterns in table.unused.items()]
        + [f"| {listed(table.neutral)} | These values ask for nothing |"],
        [f"| {listed(patterns)} | {lack} |" for lack, patterns in table.refused.items()],
    ]


def test_the_page_lists_exactly_what_the_code_knows():
    known = [row for table in (tables.WORKER, tables.BALANCER) for part in rows(table) for row in part]
    assert [line for line in PAGE.splitlines() if line.startswith("| `--")] == known
    assert set(environment.SGLANG_VARIABLES) <= set(re.findall(r"`(\w+)`", PAGE))


def test_the_pages_script_parses():
    script = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)[1].replace("\\\n", " ")
    commands = [parsed(line.removesuffix("&")).command for line in re.findall(r"^pdserve (.*)", script, re.MULTILINE)]
    assert commands == ["prefill", "decode", "lb"]


def test_a_cluster_starts_from_sglangs_spellings(tiny):
    launcher = with_variables(SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT=1, PDSERVE_API_KEY="sesame")
    bootstrap, metrics, key = free_port(), free_port(), {"authorization": "Bearer sesame"}
    words = ["--model-path", tiny, "--disaggregation-bootstrap-port", bootstrap, "--threads", 1, "--device", "cpu"]
    words += shlex.split("--tp 1 --dtype half --mem-fraction-static 0.8 --chunked-prefill-size -1 --trust-remote-code")
    with Servers() as servers:
        prefill = servers.start("serve", "--disaggregation-mode", "prefill", *words, launcher=launcher)
        decode = servers.start(
            "serve", "--disaggregation-mode=decode", *words, "--log-level", "error", launcher=launcher
        )
        balancer = servers.start(
            *("lb", "--pd-disaggregation", "--prefill", prefill.url, bootstrap, "--decode", decode.url),
            *("--policy", "cache_aware", "--prometheus-port", metrics, "--api-key", "sesame"),
        )
        for server in (prefill, decode, balancer):
            server.wait()
        assert balancer.post("/generate", body("hi")).status_code == 401
        assert len(answer(http.post(f"{balancer.url}/generate", json=body("hi"), headers=key).json())[1]) == 8
        assert 'requests_total{status="200"} 1.0' in http.get(f"http://127.0.0.1:{metrics}/metrics").text
        assert (prefill.log.count("have no effect"), decode.log) == (1, "")
        for path in ("/flush_cache?timeout=9", "/health_generate", "/model_info", "/openapi.json", "/engine_metrics"):
            assert balancer.get(path, headers=key).status_code == 200, path
        assert balancer.get("/v1/loads", headers=key).json()["successful"] == 2
        info = balancer.get("/get_server_info", headers=key)
        assert info.json()["internal_states"][0]["effective_max_running_requests_per_dp"] > 0
        assert "sesame" not in info.text + prefill.log + balancer.log


@pytest.mark.matrix
def test_up_hands_its_key_to_its_workers_out_of_sight(tiny):
    with Servers() as servers:
        up = servers.start("up", "--model-path", tiny, "--api-key", "sesame", "--enable-metrics").wait()
        assert not any("sesame" in " ".join(child.cmdline()) for child in up.processes()[1:])
        workers = up.get("/workers", headers={"authorization": "Bearer sesame"}).json()["workers"]
        assert [http.get(f"{worker['url']}/v1/models").status_code for worker in workers] == [401, 401]
        assert [worker["model_id"] for worker in workers] == [str(tiny)] * 2
        assert ("sesame" in up.log, up.log.count("have no effect")) == (False, 1)
