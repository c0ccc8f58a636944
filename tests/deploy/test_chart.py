"""What the chart renders, as a real API server takes it."""

import json

import pytest
import yaml

from pdserve.cli import lb, parse
from pdserve.planner import helm
from router.settings import AutoBalanceSettings
from tests.support import profiles
from tests.support.cluster import wait_for
from tests.support.kubernetes import CHART, DEPLOY, run
from tests.support.needs import cases

APPS = "apis/apps/v1"
EXAMPLES = set(DEPLOY.glob("examples/*.yaml"))
MULTI_NODE = DEPLOY / "examples/multi-node.yaml"
PROMETHEUS = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}


def render(values, release="demo", check=True):
    words = ["template", release, CHART, "--kube-version=1.30.0", "--values=-"]
    return run("helm", *words, given=json.dumps(values), check=check)


def objects(values, release="demo"):
    return {
        (each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(render(values, release).stdout)
    }


def secrets(space):
    return {each["metadata"]["name"]: each["data"] for each in space.items("secrets") if each["type"] == "Opaque"}


@pytest.mark.parametrize("example", cases(MULTI_NODE, rest=sorted(EXAMPLES - {MULTI_NODE})), ids=lambda path: path.stem)
def test_every_example_installs_upgrades_and_uninstalls(plane, example):
    space = plane.namespace(example.stem, "privileged" if example.stem == "ascend" else "restricted")
    space.helm("install", "demo", CHART, f"--values={example}")
    keys = secrets(space)
    wait_for(lambda: len({p["metadata"]["labels"]["app.kubernetes.io/component"] for p in space.items("pods")}) == 3)
    for pod in space.items("pods"):
        (container,) = pod["spec"]["containers"]
        words = [word.replace("$(POD_IP)", "10.0.0.1").replace("$(NODE_RANK)", "1") for word in container["args"]]
        assert parse([container["command"][1], *words], {}).unused == []

    space.helm("upgrade", "demo", CHART, f"--values={example}", "--set=image.tag=next")
    workloads = space.items("deployments", APPS) + space.items("statefulsets", APPS)
    assert {each["spec"]["template"]["spec"]["containers"][0]["image"] for each in workloads} == {"pdserve:next"}
    assert secrets(space) == keys and list(keys) == ["demo-pdserve-cluster-key"]

    space.helm("uninstall", "demo")
    wait_for(lambda: not (space.items("pods") or space.items("secrets") or space.items("services")))


def test_every_option_installs_and_the_balancer_may_only_see_pods(plane):
    kind = {"plural": "servicemonitors", "kind": "ServiceMonitor"}
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": "v1", "served": True, "storage": True, "schema": anything}]
    spec = {"group": "monitoring.coreos.com", "scope": "Namespaced", "names": kind, "versions": versions}
    definition = {"metadata": {"name": "servicemonitors.monitoring.coreos.com"}, "spec": spec}
    plane.api.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=definition).raise_for_status()
    space = plane.namespace("options")
    wait_for(lambda: space.call("GET", "servicemonitors", group="apis/monitoring.coreos.com/v1").is_success)
    values = {
        "image": {"pullSecrets": ["registry"]},
        "model": {"revision": "main", "cache": {"claim": "cache"}},
        "hubToken": {"value": "hf_token"},
        "apiKey": {"secret": "mine"},
        "prefill": {"nodes": 3, "replicas": 2},
        "decode": {"autoscaling": {"enabled": True}},
        "ingress": {"enabled": True, "host": "llm.example.com", "tlsSecret": "tls", "className": "any"},
        "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
        "networkPolicy": {"metricsFrom": [PROMETHEUS]},
    }
    release = "1.the-longest-name-that-helm-takes-for-a-release-is53"
    space.helm("install", release, CHART, values=values)
    wait_for(lambda: len(space.items("pods")) == 2 * 3 + 1 + 2)
    (account,) = (name for each in space.items("serviceaccounts") if (name := each["metadata"]["name"]) != "default")
    headers = {"authorization": f"Bearer {space.token(account)}"}
    paths = {"options/pods": 200, "options/secrets": 403, "default/pods": 403}
    assert {path: plane.api.get(f"/api/v1/namespaces/{path}", headers=headers).status_code for path in paths} == paths

    (name,) = (d["metadata"]["name"] for d in space.items("deployments", APPS) if "decode" in d["metadata"]["name"])
    space.must("PATCH", f"deployments/{name}/scale", {"spec": {"replicas": 3}}, APPS)
    space.helm("upgrade", release, CHART, values=values)
    assert space.must("GET", f"deployments/{name}", group=APPS)["spec"]["replicas"] == 3, "the autoscaler owns it"
    space.helm("uninstall", release)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"prefil": {}}, "prefil"),
        ({"decode": {"replica": 2}}, "replica"),
        ({"workers": {"resources": {"limit": {}}}}, "limit"),
        ({"prefill": {"autoscaling": {"poolUse": 0.5}}}, "poolUse"),
        ({"decode": {"autoscaling": {"poolUse": 70}}}, "poolUse"),
        ({"format": 2}, "format"),
        ({"image": {"tag": None}}, "tag"),
        ({"apiKey": {"value": "a", "secret": "b"}}, "not both"),
        ({"decode": {"nodes": 2, "autoscaling": {"enabled": True}}}, "span nodes"),
        ({"autoBalance": {"enabled": True}, "decode": {"autoscaling": {"enabled": True}}}, "against each other"),
        (
            {"balancer": {"args": ["--auto-balance"]}, "prefill": {"autoscaling": {"enabled": True}}},
            "against each other",
        ),
        ({"serviceMonitor": {"enabled": True}}, "metricsFrom"),
        ({"speculative": {"algorithm": "EAGLE3"}}, "needs a speculative.draftModel.name"),
        ({"speculative": {"draftModel": {"name": "a/b"}}}, "needs a speculative.algorithm"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
    ],
)
def test_a_mistake_in_the_values_is_refused_by_name(values, cause):
    done = render(values, check=False)
    assert done.returncode and cause in done.stderr


@pytest.mark.parametrize(("senders", "rules"), [(0, None), (3, AutoBalanceSettings(2, 1, 30, 0.025))])
def test_a_plans_values_give_the_workers_that_it_simulated(senders, rules):
    found = objects(
        yaml.safe_load(helm.values(profiles.profile(), profiles.split(senders, 2), profiles.LINK, "random", rules))
    )
    specs = [found["Deployment", f"demo-pdserve-{role}"]["spec"] for role in ("prefill", "decode", "balancer")]
    containers = (spec["template"]["spec"]["containers"][0] for spec in specs)
    _, decode, balancer = (parse([each["command"][1], *each["args"]], {}) for each in containers)
    assert [spec["replicas"] for spec in specs[:2]] == [senders, 2]
    assert (decode.threads, decode.max_total_tokens, balancer.policy, lb.auto_balance_settings(balancer)) == (
        1,
        65536,
        "random",
        rules,
    )


@pytest.mark.parametrize(
    ("claim", "path", "claims"),
    [("", "a/b", ["big"]), ("big", "/mnt/model/a/b", ["big"]), ("small", "/mnt/draft-model/a/b", ["big", "small"])],
)
def test_both_roles_get_the_draft_model_from_the_hub_or_a_volume(claim, path, claims):
    draft_model = {"name": "a/b", "quantization": "int8", "claim": claim}
    speculative = {"algorithm": "STANDALONE", "numSteps": 4, "draftModel": draft_model}
    found = objects({"model": {"claim": "big"}, "speculative": speculative})
    for role in ("prefill", "decode"):
        pod = found["Deployment", f"demo-pdserve-{role}"]["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        given = parse([role, *container["args"]], {})
        assert (given.speculative_algorithm, given.speculative_num_steps) == ("STANDALONE", 4)
        assert (given.speculative_draft_model_path, given.speculative_draft_model_quantization) == (path, "int8")
        volumes = [each["persistentVolumeClaim"] for each in pod["volumes"] if "persistentVolumeClaim" in each]
        assert [volume["claimName"] for volume in volumes] == claims
        assert [mount["name"] for mount in container["volumeMounts"]] == [volume["name"] for volume in pod["volumes"]]


def test_a_value_that_is_left_blank_is_as_if_it_were_empty():
    def blanked(values):
        return {key: blanked(own) if own and isinstance(own, dict) else own or None for key, own in values.items()}

    def pods(values):
        found = objects(values).items()
        return [own["spec"]["template"]["spec"] for (kind, _), own in found if kind == "Deployment"]

    values = blanked(yaml.safe_load((CHART / "values.yaml").read_text()))
    values["workers"]["maxUnavailable"] = 0
    assert pods(values) == pods({})


def test_a_role_adds_to_the_shared_values_and_text_stays_text():
    name = 'a "model": $(HOME)\n- --x'
    values = {"model": {"servedName": name}, "workers": {"args": ["--threads=2"], "nodeSelector": {"a": "1"}}}
    values["decode"] = {"args": ["--page-size=8"], "nodeSelector": {"b": "2"}, "maxSurge": 0, "maxUnavailable": 1}
    prefill, decode = (objects(values)["Deployment", f"demo-pdserve-{role}"]["spec"] for role in ("prefill", "decode"))
    arguments = decode["template"]["spec"]["containers"][0]["args"]
    assert arguments[-2:] == ["--threads=2", "--page-size=8"]
    assert f"--served-model-name={name.replace('$', '$$')}" in arguments
    assert [each["template"]["spec"]["nodeSelector"] for each in (prefill, decode)] == [
        {"a": "1"},
        {"a": "1", "b": "2"},
    ]
    assert [each["strategy"]["rollingUpdate"]["maxSurge"] for each in (prefill, decode)] == [1, 0]


def test_the_network_policy_admits_only_workers_and_the_balancer():
    def components(selector):
        labels = [
            each["spec"]["template"]["metadata"]["labels"] for key, each in found.items() if key[0] == "Deployment"
        ]
        labels.append(found["Pod", "demo-pdserve-test"]["metadata"]["labels"])
        return {own["app.kubernetes.io/component"] for own in labels if selector["matchLabels"].items() <= own.items()}

    policy = (found := objects({}))["NetworkPolicy", "demo-pdserve-workers"]["spec"]
    assert components(policy["podSelector"]) == {"prefill", "decode"}
    rules = [
        (rule.get("ports"), components(peer["podSelector"])) for rule in policy["ingress"] for peer in rule["from"]
    ]
    assert rules == [(None, {"prefill", "decode"}), ([{"port": "http"}], {"balancer"})]
