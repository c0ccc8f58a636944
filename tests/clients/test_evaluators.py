"""lm-eval and guidellm, from the environment that `make test-all` sets up for them, against a cluster."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.needs import need

pytestmark = pytest.mark.matrix

BIN = Path(__file__).parents[2] / ".venv/clients/bin"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "*"}
WINDOW = 64  # tokens. The last passage takes several.
QUESTIONS = [
    ("The capital of France is", ["Paris", "a large whale", "Berlin"], 0),
    ("One, two, three, four,", ["nine, two", "five, six", "seven"], 1),
    ("Water freezes at zero degrees", ["of separation", "Kelvin", "Celsius"], 2),
    ("Question: Which animal barks?\nAnswer: The", ["dog", "goldfish", "crème brûlée 🍮"], 0),
    ("The opposite of hot is", ["warm", "cold", "熱い"], 1),
]
PASSAGES = [
    "Yes",
    "The ferry left at dawn, and the gulls followed it as far as the lighthouse.",
    "Zoë paid 12 € for the café's last naïve painting: 猫 🐈.\n\n\tIt hangs in her hall.",
    " ".join(f"On day {day} the baker sold {day * 7} loaves and swept the floor." for day in range(1, 11)),
]


@pytest.fixture(scope="module")
def cluster(module_servers, smol):
    need(BIN.exists(), "the clients' environment, which `make test-all` sets up")
    return module_servers.cluster(smol, dtype="float32", max_total_tokens=4096)


def run(folder, program, *words):
    variables = os.environ | OFFLINE | {"HF_DATASETS_CACHE": folder / "datasets"}
    done = subprocess.run([BIN / program, *words], cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def write_task(folder, name, rows, **settings):
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": f"{name}.jsonl"}}, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **data, **settings}))


def scores(folder, model, /, **settings):
    """The log-likelihood of every option and passage, and whether each option is the greedy one."""
    arguments = ",".join(f"{name}={value}" for name, value in settings.items())
    words = ["--model", model, "--model_args", arguments, "--tasks", "options,passages", "--include_path", "."]
    run(folder, "lm-eval", "run", *words, "--device", "cpu", "--batch_size", "4", "--log_samples", "-o", model)
    options, passages = (
        [
            response
            for line in next((folder / model).rglob(f"samples_{task}_*")).read_text().splitlines()
            for response in json.loads(line)["filtered_resps"]
        ]
        for task in ("options", "passages")
    )
    return [float(score) for score, _ in options] + list(map(float, passages)), [greedy for _, greedy in options]


def test_lm_eval_scores_as_it_does_with_transformers(cluster, smol, tmp_path):
    rows = [{"text": text, "options": options, "right": right} for text, options, right in QUESTIONS]
    fields = {"doc_to_text": "text", "doc_to_choice": "options", "doc_to_target": "right"}
    write_task(tmp_path, "options", rows, output_type="multiple_choice", **fields)
    rows, fields = [{"text": text} for text in PASSAGES], {"doc_to_text": "", "doc_to_target": "text"}
    write_task(tmp_path, "passages", rows, output_type="loglikelihood_rolling", **fields)

    expected, expected_greedy = scores(tmp_path, "hf", pretrained=smol, dtype="float32", max_length=WINDOW)
    served = {"model": smol, "base_url": f"{cluster.lb.url}/v1/completions", "tokenizer_backend": "huggingface"}
    found, greedy = scores(tmp_path, "local-completions", max_length=WINDOW + 2, max_retries=1, **served)
    assert len(found) == 3 * len(QUESTIONS) + len(PASSAGES)
    assert found == pytest.approx(expected, abs=1e-3)
    assert greedy == expected_greedy
    assert set(greedy) == {"True", "False"}
    cluster.wait_idle()


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_completes_a_run_with_no_error(cluster, smol, tmp_path, route):
    settings = {
        "backend": f"kind=openai_http,target={cluster.lb.url},request_format={route}",
        "tokenizer": f"kind=huggingface_auto,model={smol}",
        "data": "kind=synthetic_text,prompt_tokens=48,output_tokens=12",
        "profile": "kind=concurrent,streams=4",
        "constraint": "kind=max_requests,count=12",
        "output": "kind=json,path=report.json",
    }
    run(tmp_path, "guidellm", "run", "--disable-progress", *(f"--{name}={value}" for name, value in settings.items()))
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (len(requests["successful"]), requests["errored"], requests["incomplete"]) == (12, [], [])
    assert {request["output_tokens"] for request in requests["successful"]} == {12}
    cluster.wait_idle()
