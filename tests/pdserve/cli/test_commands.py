import socket
import subprocess
import sys

import pytest

from pdserve.cli.up import share_cores
from tests.support.cluster import free_port, run_pdserve
from tests.support.models import save_tiny
from tests.support.needs import cases, need_backend
from transfer_backends.engines import rdma


def refusal(*words):
    done = run_pdserve(*words, timeout=120)
    errors = [line for line in done.stderr.splitlines() if "loading weights" not in line]
    assert done.returncode != 0
    assert len(errors) == 1 and errors[0].startswith("error: "), done.stderr
    return errors[0]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["serve"], "--model"),
        (["serve", "--model", "x", "--page-size", "0"], "--page-size"),
        (["serve", "--model", "x", "--dtype", "int4"], "--dtype"),
        (["serve", "--model", "x", "--port", "70000"], "--port"),
        (
            ["decode", "--model", "x", "--transfer-backend", "pigeon"],
            "installed: ascend, cuda_ipc, fake, mooncake, nixl, shm",
        ),
        (["decode", "--model", "x", "--transfer-protocol", "rdma"], "Choose mooncake, nixl or ascend"),
        (["up", "--model", "x", "--transfer-backend", "tcp", "--ib-device", "mlx5_0"], "does not use RDMA"),
        (["decode", "--model", "x", "--transfer-backend", "nixl", "--transfer-protocol", "sdma"], "only rdma and tcp"),
        (["decode", "--model", "x", "--ib-traffic-class", "256"], "0 to 255"),
        (["decode", "--model", "x", "--cluster-key-file", "/absent"], "cannot read --cluster-key-file"),
        (["doctor", "--peer", "a:b"], "not an address"),
        (["decode", "--model", "x", "--lb-url", "localhost:8000"], "not a URL"),
        (["up", "--model", "x", "--decode", "0"], "--decode"),
        (["up", "--model", "x", "--chat-template", "llama-4"], "nor one of chatml"),
        (["serve", "--model", "x", "--tool-call-parser", "pigeon"], "--tool-call-parser"),
        (["lb", "--prefill", "127.0.0.1:1"], "not a worker's URL"),
        (["lb", "--prefill", "http://127.0.0.1:1", "--prefill-bootstrap-ports", "1", "2"], "one each"),
    ],
)
def test_a_wrong_flag_is_one_line(words, cause):
    assert cause in refusal(*words, *([] if words[0] == "doctor" else ["--port", 0] * ("--port" not in words)))


@pytest.mark.parametrize(
    ("command", "backend"), [("prefill", "mooncake"), pytest.param("up", "nixl", marks=pytest.mark.matrix)]
)
def test_rdma_without_a_device_is_an_error_before_any_model_is_looked_for(command, backend):
    need_backend(backend)
    if rdma.devices():
        pytest.skip("this machine has RDMA devices")
    words = ["--transfer-backend", backend, "--transfer-protocol", "rdma"]
    assert "no RDMA device" in refusal(command, "--model", "./absent", "--port", 0, *words)


@pytest.mark.parametrize("command", cases(rest=["serve", "up"]))
def test_an_unknown_model_is_one_line(command, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "unknown model 'no-such/model'" in refusal(command, "--model", "no-such/model", "--port", free_port())


@pytest.mark.parametrize("command", cases("serve", rest=["up"]))
def test_a_folder_that_is_not_there_is_one_line(command):
    assert "is not a folder" in refusal(command, "--model", "./absent", "--port", free_port())


def test_an_unsupported_architecture_is_one_line(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "whisper_next"}')
    assert "architecture 'whisper_next'" in refusal("decode", "--model", tmp_path, "--port", free_port())


@pytest.mark.matrix
def test_so_is_one_that_the_layers_of_transformers_cannot_serve(tmp_path, monkeypatch):
    monkeypatch.setenv("PDSERVE_TEST_COLD_START", "1")  # the fork server's transformers believes that there is no torch
    assert "attention be replaced" in refusal("decode", "--model", save_tiny(tmp_path, "bloom"), "--port", free_port())


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("lb", "--port"),
        ("up", "--port"),
        ("serve", "--port"),
        ("prefill", "--bootstrap-port"),
        ("decode", "--transfer-port"),
    ],
)
def test_a_port_in_use_is_one_line(tiny, command, flag):
    with socket.create_server(("127.0.0.1", port := free_port())):
        line = refusal(command, *([] if command == "lb" else ["--model", tiny]), "--port", free_port(), flag, port)
    assert f"port {port} on 127.0.0.1 is already in use. Choose another {flag}" in line


@pytest.mark.parametrize("command", cases("serve", rest=["up"]))
def test_a_pool_too_large_for_the_machine_is_one_line(tiny, command):
    assert "--max-total-tokens" in refusal(
        command, "--model", tiny, "--port", free_port(), "--max-total-tokens", 10**13
    )


def test_help_and_the_balancer_import_nothing_heavy():
    code = "import sys, pdserve.cli, router.app; pdserve.cli.build_parser(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "router.app" in modules
    assert not {"torch", "transformers", "numpy", "fastapi"} & set(modules)


def test_workers_get_separate_whole_cores_until_there_are_too_few():
    cores = [{0, 5}, {1, 6}, {2, 7}, {3, 8}, {4, 9}]
    assert share_cores(cores, 2) == [cores[:3], cores[3:]]
    assert share_cores(cores[:2], 3) == [[cores[0]], [cores[1]], [cores[0]]]
