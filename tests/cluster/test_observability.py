"""Metrics, logs, traces and status of one real cluster."""

import http.server
import json
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import browser
from tests.support.cluster import body, events, in_background, in_room, run_pdserve, wait_for, with_variables
from tests.support.cluster import http as client
from tests.support.kubernetes import DEPLOY, run

KEY, MODEL = "sesame", "<img src=x onerror=alert(1)> [red]"
SECRET = "a prompt that is nobody's business " * 3


@pytest.fixture(scope="module")
def collector():
    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            for group in export.resource_spans:
                (service,) = (a.value.string_value for a in group.resource.attributes if a.key == "service.name")
                spans.extend((service, span) for scope in group.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    spans = []
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", spans=spans)
        server.shutdown()


@pytest.fixture(scope="module")
def cluster(collector, module_servers, tiny, tmp_path_factory):
    flags = {"api_key": KEY, "log_format": "json", "log_requests": True, "otlp_endpoint": collector.url}
    flags["launcher"], dumps = with_variables(OTEL_BSP_SCHEDULE_DELAY=50), tmp_path_factory.mktemp("dumps")
    own = {"model": tiny, "threads": 1, "served_model_name": MODEL, "debug_dump_layers": dumps, "heartbeat_timeout": 60}
    prefill, decode = (module_servers.start(role, **flags, **own) for role in ("prefill", "decode"))
    lb = module_servers.start("lb", "--prefill", prefill.url, "--decode", decode.url, strict_roles=True, **flags)
    return SimpleNamespace(prefill=prefill.wait(), decode=decode.wait(), lb=lb.wait(), dumps=dumps)


def send(server, content, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return client.post(server.url + "/generate", json=content, headers=server.headers | headers)


def logged(server, request_id):
    lines = (json.loads(line) for line in server.log.splitlines())
    return [line for line in lines if line.get("request_id") == request_id]


def samples(server):
    families = text_string_to_metric_families(server.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_layer_dumps_show_where_two_runs_part(cluster, servers, tiny, tmp_path):
    def compare(*flags):
        script = Path(__file__).parents[2] / "examples/compare_layers.py"
        return subprocess.run([sys.executable, script, cluster.dumps, tmp_path, *flags], capture_output=True, text=True)

    flags = {"model": tiny, "threads": 1, "pp_size": 2, "chunked_prefill_size": 7, "log_prompts": True}
    other = servers.start("serve", debug_dump_layers=tmp_path, **flags).wait()
    request = body(list(range(30, 50)), 4)
    assert cluster.lb.generate(request)["output_ids"] == other.generate(request)["output_ids"]
    assert "rows that both runs have agree" in compare().stdout
    wait_for(lambda: f"prompts={json.dumps([request['input_ids']])}" in other.log)
    request["input_ids"][11] = 99
    other.generate(request)
    assert compare().stderr.startswith("position 12, layer 0: they differ")


@pytest.mark.parametrize("stream", [False, True])
def test_one_id_is_in_every_log_and_no_prompt_is(cluster, stream):
    response = send(cluster.lb, body(SECRET, stream=stream), x_request_id=(name := f"mine-{stream}"))
    assert response.headers["x-request-id"] == name
    for server, stage in ((cluster.lb, "total_ms"), (cluster.prefill, "transfer_ms"), (cluster.decode, "decode_ms")):
        (line,) = wait_for(lambda server=server: logged(server, name))
        assert line["status"] == 200 and line[stage] > 0
        assert "nobody's" not in server.log


def test_an_unfit_id_is_replaced_and_an_error_has_one_too(cluster):
    response = send(cluster.lb, body(SECRET, temperature=SECRET), x_request_id='two "words"')
    assert response.status_code == 400 and re.fullmatch("[0-9a-f]{32}", name := response.headers["x-request-id"])
    assert wait_for(lambda: logged(cluster.lb, name))[0]["status"] == 400
    assert "nobody's" not in cluster.lb.log + cluster.prefill.log + cluster.decode.log


def test_a_request_is_one_connected_trace(cluster, collector):
    trace, root = "ab" * 16, "cd" * 8
    send(cluster.lb, body(SECRET), traceparent=f"00-{trace}-{root}-01")

    def paths():
        def path(number):
            return [] if number not in own else [*path(own[number].parent_span_id), own[number].name]

        own = {span.span_id: span for _, span in list(collector.spans) if span.trace_id.hex() == trace}
        return len(own) == 12 and {" > ".join(path(number)): span for number, span in own.items()}

    spans, top = wait_for(paths), "POST /generate"
    legs = {"prefill": ["parse", "queue", "prefill", "transfer"], "decode": ["parse", "receive", "decode"]}
    stages = [f"{top} > attempt > {role} worker > {stage}" for role, own in legs.items() for stage in own]
    assert {*stages, f"{top} > admission"} <= spans.keys() and spans[top].parent_span_id.hex() == root
    assert all(
        spans[top].start_time_unix_nano <= s.start_time_unix_nano <= s.end_time_unix_nano for s in spans.values()
    )
    assert {service for service, _ in collector.spans} == {"pdserve-lb", "pdserve-prefill", "pdserve-decode"}
    assert "nobody's" not in str(spans)


def test_metrics_count_what_a_request_did(cluster):
    servers = cluster.lb, cluster.prefill, cluster.decode
    before = list(map(samples, servers))
    with cluster.lb.stream("/generate", body("new words for each metric", 9, stream=True)) as response:
        timings = list(events(response))[-2]["meta_info"]["timings"]
    assert send(cluster.decode, body("x", temperature=-1)).status_code == 400

    def added():
        return [{k: v - old.get(k, 0) for k, v in samples(s).items()} for s, old in zip(servers, before, strict=True)]

    wait_for(lambda: added()[1].get(("pdserve_stage_seconds_count", "transfer")))
    lb, prefill, decode = added()
    assert [lb[f"pdserve_lb_{name}_seconds_count",] for name in ("admission", "time_to_first_token", "request")] == [
        1
    ] * 3
    assert [each["pdserve_time_to_first_token_seconds_count",] for each in (prefill, decode)] == [0, 1]
    assert decode["pdserve_time_per_token_seconds_count",] == 7  # the second token follows one from another worker
    assert decode["pdserve_failures_total", "invalid"] == 1
    assert 0 < decode["pdserve_kernel_seconds_total",] < lb["pdserve_lb_request_seconds_sum",]
    assert prefill["pdserve_transfer_sent_bytes_total", "shm"] == timings["transfer_bytes"]
    assert 0 < prefill["pdserve_transfer_sent_seconds_total", "shm"] < lb["pdserve_lb_request_seconds_sum",]
    assert prefill["pdserve_stage_seconds_sum", "prefill"] == pytest.approx(timings["prefill_ms"] / 1000, abs=1e-3)


def test_promtool_accepts_metrics_and_rules_and_these_name_only_metrics_that_exist(cluster, tmp_path):
    cluster.lb.generate(body("so that each metric has a sample"))
    for server in (cluster.lb, cluster.prefill, cluster.decode):
        run("promtool", "check", "metrics", given=server.get("/metrics").text)
    run("promtool", "check", "rules", alerts := DEPLOY / "monitoring/alerts.yaml")
    panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    adapter = yaml.safe_load((DEPLOY / "monitoring/adapter.yaml").read_text())["rules"]["custom"]
    for rule in adapter:
        query = rule["metricsQuery"].replace("<<.GroupBy>>", "pod").replace("<<.LabelMatchers>>", 'pod="a"')
        queries.append(query.replace("<<.Series>>", "pdserve_pool_use"))
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(yaml.dump({"groups": [{"name": "all", "rules": rules}]}))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")

    known = {key[0] for server in (cluster.lb, cluster.prefill) for key in samples(server)}
    assert set(re.findall(r"pdserve_\w+", " ".join(queries) + alerts.read_text())) <= known
    offered = {rule["name"]["as"] for rule in adapter if "name" in rule and rule["seriesQuery"].split("{")[0] in known}
    offered |= set(filter(re.compile(adapter[0]["seriesQuery"].split('"')[1]).fullmatch, known))
    assert set(re.findall(r"pdserve_\w+", (DEPLOY / "pdserve/templates/autoscalers.yaml").read_text())) == offered
    manual = (DEPLOY.parents[1] / "docs/guides/operations.md").read_text()
    assert all(f"`{name}`" in manual for name in re.findall(r"alert: (\w+)", alerts.read_text()))


def test_a_hand_over_that_waits_is_listed_on_both_sides(cluster):
    request = in_room(body(SECRET), cluster.prefill, 77)
    waiting = in_background(send, cluster.decode, request, x_request_id="lonely")
    wait_for(lambda: cluster.lb.get("/debug/handovers").json()["total"] == 2)
    listed = cluster.lb.get("/debug/handovers").json()["handovers"]
    assert {(each["role"], each["side"], each["phase"], each["room"], each["request_id"]) for each in listed} == {
        ("prefill", "sending", "asked", 77, None),
        ("decode", "receiving", "asked", 77, "lonely"),
    }
    assert all(each["age_seconds"] > 0 and "127.0.0.1" in each["peer"] and each["pages"] == {} for each in listed)
    assert client.get(cluster.decode.url + "/debug/handovers").status_code == 401
    assert send(cluster.prefill, request).status_code == waiting.result().status_code == 200
    wait_for(lambda: cluster.lb.get("/debug/handovers").json() == {"handovers": [], "total": 0, "errors": []})


@pytest.mark.parametrize("stream", [False, True])
def test_a_waterfall_accounts_for_the_whole_request(cluster, stream):
    name = send(cluster.lb, body(f"{stream} waterfall", 9, stream=stream)).headers["x-request-id"]
    (request,) = wait_for(
        lambda: [r for r in cluster.lb.get("/status").json()["requests"] if r["id"] == name and r["status"]]
    )
    assert [bar["stage"] for bar in request["bars"]] == ["admission", "queue", "prefill", "transfer", "decode"]
    assert sum(bar["seconds"] for bar in request["bars"]) == pytest.approx(request["seconds"])
    assert (request["status"], request["tokens"]) == (200, 9)


def test_the_status_command_shows_the_cluster_or_why_it_cannot(cluster):
    def status(*words):
        return run_pdserve("status", *words)

    name = send(cluster.lb, body("status")).headers["x-request-id"]
    shown = status(cluster.lb.url, "--api-key", KEY).stdout
    assert all(word in shown for word in (cluster.prefill.url, MODEL, "shm", "First token", name)), shown
    assert len(json.loads(status(cluster.lb.url, "--api-key", KEY, "--json").stdout)["workers"]) == 2
    for url, cause in ((cluster.lb.url, "needs its API key"), (cluster.decode.url, "Is that a balancer?")):
        done = status(url, *["--api-key", KEY] * (url != cluster.lb.url))
        assert done.returncode == 1 and cause in done.stderr


def test_the_page_is_locked_until_it_has_the_key_and_then_shows_and_answers(cluster):
    with browser.open_page(cluster.lb.url) as tab:
        tab.fill("#key", "wrong")
        tab.press("#key", "Enter")
        tab.get_by_text("That key is wrong.").wait_for()
        assert not tab.is_visible("main") and not tab.locator("#workers tr").count()
        tab.fill("#key", KEY)
        tab.press("#key", "Enter")
        tab.get_by_text("2 of 2 workers up").wait_for()
        assert MODEL in tab.inner_text("#workers") and not tab.locator("img").count()

        with tab.expect_response("**/v1/chat/completions") as sent:
            tab.click("#try button")
        row = tab.locator("#requests tr", has_text=sent.value.headers["x-request-id"]).filter(has=tab.locator(".good"))
        row.wait_for()
        assert row.locator(".bars .prefill, .bars .transfer, .bars .decode").count() == 3
        assert tab.text_content("#answer") and not tab.locator("#answer .bad").count()
        assert tab.locator("#first_token circle").count() and "shm" in tab.inner_text("#transfers")

        tab.fill("#prompt", "x" * 20000)
        tab.click("#try button")
        assert "context" in tab.inner_text("#answer .bad")
        with cluster.lb.frozen():
            tab.get_by_text("does not answer").wait_for()
