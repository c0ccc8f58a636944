"""The chart's pods as real processes, under load."""

import contextlib
import random
import threading

import pytest

from tests.support.cluster import answer, body, events, http, in_background, wait_for
from tests.support.kubelet import Kubelet
from tests.support.kubernetes import CHART

APPS = "apis/apps/v1"
KEY = {"authorization": "Bearer sesame"}
CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 12, "temperature": 0}
REQUESTS = [body("prompt " * 20, tokens, temperature=1, sampling_seed=1) for tokens in (1000, 50)]


@pytest.fixture
def kubelet(plane, tiny, tmp_path, request):
    space = plane.namespace(f"rollout-{request.function.__code__.co_firstlineno}")
    with Kubelet(space, tmp_path, {"models": tiny}) as started:
        yield started
        space.helm("uninstall", "demo")


def deploy(kubelet, **values):
    """Returns when the pods are those of these values, and all others have gone."""

    def settled():
        assert kubelet.thread.is_alive() and not kubelet.restarts
        sets = kubelet.space.items("deployments", APPS) + kubelet.space.items("statefulsets", APPS)
        counts = ("replicas", "updatedReplicas", "readyReplicas")
        return len(kubelet.space.items("pods")) == sum(each["spec"]["replicas"] for each in sets) and all(
            each["status"].get("observedGeneration") == each["metadata"]["generation"]
            and {each["status"].get(count) for count in counts} == {each["spec"]["replicas"]}
            for each in sets
        )

    usual = {"model": {"claim": "models", "name": ".", "servedName": "tiny"}, "apiKey": {"value": "sesame"}}
    usual |= {"balancer": {"replicas": 1}, "workers": {"args": ["--threads=1", "--max-total-tokens=8192"]}}
    kubelet.space.helm("upgrade", "--install", "demo", CHART, values=usual | values)
    wait_for(settled, 240)


def post(kubelet, path, content):
    response = http.post(random.choice(kubelet.serving("balancer")).url + path, json=content, headers=KEY)
    assert response.status_code == 200, response.text
    return response


@contextlib.contextmanager
def load(kubelet):
    def client(number):
        count = 0
        while not ending.wait(0.2 * number):  # the first always has a request in flight
            response = post(kubelet, "/generate", REQUESTS[number] | {"stream": bool(number % 2)})
            assert answer(list(events(response))[-2] if number % 2 else response.json()) == expected[number]
            count += 1
        return count

    expected, ending = [answer(post(kubelet, "/generate", request).json()) for request in REQUESTS], threading.Event()
    clients = [in_background(client, number) for number in range(2)]
    try:
        yield
    finally:
        ending.set()
    assert all(client.result() > 1 for client in clients)


def test_the_charts_pods_serve_with_their_key_and_pass_its_test(kubelet):
    deploy(kubelet)
    chat = post(kubelet, "/v1/chat/completions", CHAT)
    assert chat.json()["usage"]["completion_tokens"] and "x-pdserve-fallback" not in chat.headers
    assert http.post(kubelet.serving("balancer")[0].url + "/generate", json=REQUESTS[0]).status_code == 401
    assert '"completion_tokens"' in helm_test(kubelet).log


@pytest.mark.matrix
def test_scaling_and_a_rolling_replacement_lose_no_request(kubelet):
    deploy(kubelet)
    with load(kubelet):
        deploy(kubelet, decode={"replicas": 2})
        newest = kubelet.serving("decode")[1]
        wait_for(lambda: "\npdserve_generated_tokens_total 0.0" not in http.get(newest.url + "/metrics").text)
        deploy(kubelet)
        before = [pod for pod in kubelet.pods.values() if pod.component != "test"]
        deploy(kubelet, image={"tag": "next"})
    assert [(pod.gone, pod.process.returncode) for pod in before] == [(True, 0)] * 4


def helm_test(kubelet):
    kubelet.space.helm("test", "demo")
    *_, pod = (pod for pod in kubelet.pods.values() if pod.component == "test")
    kubelet.space.must("DELETE", f"pods/{pod.name}")
    return pod


@pytest.mark.matrix
def test_a_worker_that_spans_nodes_serves_and_is_replaced(kubelet):
    wide = {"nodes": 2, "args": ["--pp-size=2"]}
    deploy(kubelet, decode=wide)
    assert len(http.get(kubelet.serving("balancer")[0].url + "/workers", headers=KEY).json()["workers"]) == 2
    helm_test(kubelet)
    with load(kubelet):
        deploy(kubelet, decode=wide | {"imageTag": "next"})
    helm_test(kubelet)
