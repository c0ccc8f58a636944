"""Which web pages and hosts a server admits, and who may act on the cluster."""

import socket

import pytest

from router.app import serve
from router.guards.access import CLUSTER_ROUTES, KeyRules
from router.guards.origins import OriginRules, parse_host, parse_origin
from router.guards.refusal import RefusedError
from router.protocol.apis import PROMPT_ROUTES
from router.settings import RouterSettings
from tests.router.scripted import balancer, counted, counting, fail, say, succeed, synchronous

HERE, FRIEND = "127.0.0.1:8000", "http://localhost:3000"
BROWSER = {"user-agent": "Mozilla/5.0 (X11; Linux x86_64)", "accept-language": "en"}
ACTING = [*(("POST", path) for path in (*CLUSTER_ROUTES, "/workers")), ("PUT", "/workers/x"), ("DELETE", "/workers/x")]


def status_of(rules, method, path, headers):
    try:
        rules.check(method, path, {"host": HERE} | headers)
    except RefusedError as error:
        return error.status
    return 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"origin": f"http://{HERE}"}, 200),
        ({"sec-fetch-site": "none"}, 200),
        ({"sec-fetch-site": "same-origin"}, 200),
        ({"referer": f"http://{HERE}/a/b"}, 200),
        ({"origin": "https://proxy.example", "sec-fetch-site": "same-origin"}, 200),
        *(({"origin": origin}, 403) for origin in ("null", "", "http://127.0.0.1:8001", "http://127.0.0.1")),
        *(({"origin": origin}, 403) for origin in (f"https://{HERE}", "http://localhost:8000", f"ftp://{HERE}")),
        ({"origin": f"http://{HERE}.other.example"}, 403),
        ({"origin": f"http://{HERE}", "sec-fetch-site": "cross-site"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"sec-fetch-site": "same-site", "sec-fetch-dest": "document"}, 403),
        ({"referer": "http://other.example/"}, 403),
    ],
    ids=str,
)
def test_only_programs_and_the_servers_own_page_are_admitted(headers, status):
    assert status_of(OriginRules(local_only=True), "GET", "/flush_cache", headers) == status


def test_a_link_may_lead_to_the_live_page_and_a_frame_may_not():
    for destination, status in (("document", 200), ("iframe", 403), ("empty", 403)):
        headers = {"sec-fetch-site": "cross-site", "sec-fetch-dest": destination}
        assert status_of(OriginRules(), "GET", "/", headers) == status


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost", "LocalHost.:1", "a.localhost", "127.9.9.9:1", "[::1]:1", "0.0.0.0:1")),
        *((host, 200) for host in ("proxy.example", "Proxy.Example:8443", "own:8000")),
        *((host, 403) for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example:8000")),
        *((host, 403) for host in ("192.0.2.1", "a.proxy.example", "localhost@other.example", "[::1", "\udcff")),
    ],
    ids=ascii,
)
def test_a_server_on_loopback_answers_only_to_its_names(host, status):
    rules = OriginRules(local_only=True, allowed_hosts=("proxy.example",), own_names=("Own",))
    assert status_of(rules, "GET", "/status", {"host": host}) == status
    assert status_of(OriginRules(), "GET", "/status", {"host": host}) == 200


def test_beyond_loopback_allowed_hosts_still_admits_probes_by_address():
    rules = OriginRules(allowed_hosts=("proxy.example",))
    hosts = ("proxy.example", "192.0.2.1:8000", "other.example")
    assert [status_of(rules, "GET", "/health", {"host": host}) for host in hosts] == [200, 200, 403]


@pytest.mark.parametrize("host", ["proxy.example", HERE])
def test_the_page_behind_a_proxy_is_the_servers_own_whether_or_not_the_host_is_replaced(host):
    rules = OriginRules(local_only=True, allowed_hosts=("proxy.example",))
    origins = ("http://proxy.example", "https://proxy.example", "https://proxy.example:9")
    assert [status_of(rules, "POST", "/generate", {"host": host, "origin": o}) for o in origins] == [200, 200, 403]


def test_flags_are_read_as_a_browser_spells_them():
    spelled = ["HTTPS://Chat.Example:443/", "http://[::1]:3000", "app://local", "*"]
    assert list(map(parse_origin, spelled)) == ["https://chat.example", "http://[::1]:3000", "app://local", "*"]
    for text in ("null", "chat.example", "https://chat.example/path", "https://*.example"):
        with pytest.raises(ValueError, match="is not an origin such as"):
            parse_origin(text)
    with pytest.raises(ValueError, match="is not a host such as"):
        parse_host("https://proxy.example")


def test_a_browsers_get_that_hides_its_source_cannot_act():
    asked = [("GET", "/flush_cache"), ("GET", "/start_profile"), ("POST", "/flush_cache"), ("GET", "/status")]
    assert [status_of(KeyRules(), *each, BROWSER) for each in asked] == [403, 403, 200, 200]
    assert status_of(KeyRules(), "GET", "/flush_cache", BROWSER | {"sec-fetch-site": "none"}) == 200


@pytest.mark.parametrize("api_key", [None, "api"])
def test_beyond_loopback_the_api_key_admits_to_prompts_and_never_to_the_cluster(api_key):
    rules, shown = KeyRules(api_key, trusts_callers=False, registration_token="up"), {"authorization": "Bearer api"}
    assert {status_of(rules, *each, shown) for each in ACTING} == {403}
    assert {status_of(rules, *each, shown) for each in (("POST", "/generate"), ("GET", "/workers"))} == {200}
    admitted = [path for method, path in ACTING if status_of(rules, method, path, {"x-pdserve-key": "up"}) == 200]
    assert admitted == ["/register"]


@synchronous
async def test_a_named_origin_reaches_only_the_routes_that_generate_and_no_other_reaches_any():
    script = dict.fromkeys(PROMPT_ROUTES, say({"id": "*", "output": []}))
    script["/v1/models"] = say({"data": [{"id": "m"}]})
    async with balancer([script], [script], cors_allowed_origins=(FRIEND,)) as rig:
        admitted = set()
        for method, path in rig.routes():
            for asked in (method, "OPTIONS"):
                async with rig.open(asked, path, headers={"origin": "http://other.example"}) as response:
                    assert (response.status, response.headers.get("access-control-allow-origin")) == (403, None)
            async with rig.open(method, path, json={}, headers={"origin": FRIEND}) as response:
                if response.status != 403:
                    status = 404 if (method, path) == ("POST", "/v1/responses/*") else 200
                    assert (response.status, response.headers["access-control-allow-origin"]) == (status, FRIEND)
                    admitted.add(path)
    assert admitted == {*script, "/v1/models/*", "/v1/responses/*"}


@synchronous
async def test_preflights_streams_and_errors_carry_the_cors_headers():
    page, key = {"origin": FRIEND}, {"authorization": "Bearer api"}
    script = {"/generate": counting(), "/v1/completions": fail(400)}
    async with balancer([succeed], [script], cors_allowed_origins=(FRIEND,), api_key="api") as rig:
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-a"}
        async with rig.open("OPTIONS", "/generate", headers=page | asking) as response:
            assert (response.status, response.headers["access-control-allow-headers"]) == (204, "authorization,x-a")
        rig.registry.remove(rig.registry.healthy("prefill")[0])
        for path, content, shown, status in [
            ("/generate", b"{}", key, 200),
            ("/generate", b"{}", {}, 401),
            ("/generate", b"{", key, 400),
            ("/v1/completions", b"{}", key, 400),
        ]:
            async with rig.open("POST", path, data=content, headers=page | shown) as response:
                assert (response.status, response.headers["access-control-allow-origin"]) == (status, FRIEND)
                assert status != 200 or await response.read() == counted()


@synchronous
async def test_the_metrics_port_refuses_pages_and_foreign_hosts_even_if_the_other_has_a_key():
    main, metrics = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
    settings = RouterSettings(1, 1, api_key="api", cors_allowed_origins=(FRIEND,))
    async with balancer([], []) as rig, serve(main, settings, metrics):
        rig.port = metrics.getsockname()[1]
        asked = ({}, {"origin": FRIEND}, {"host": "other.example"})
        assert [(await rig.call("GET", "/metrics", headers=headers))[0] for headers in asked] == [200, 403, 403]


async def credentials_seen(rig, route, when_added, by_client):
    """By a worker that is added over HTTP, in a prompt and in a question."""
    url = await rig.worker({"/generate": succeed, "/server_info": say({})})
    content = {"mode": "decode", "registry_url": url, "worker_type": "decode", "url": url}
    assert (await rig.call("POST", route, json=content, headers=when_added))[0] < 300
    await rig.ready()
    assert (
        (await rig.post(headers=by_client))[0] == (await rig.call("GET", "/server_info", headers=by_client))[0] == 200
    )
    return {seen.headers.get("authorization") for seen in rig.seen if seen.worker == url}


@pytest.mark.parametrize("route", ["/register", "/workers"])
@pytest.mark.parametrize(("shown", "gets"), [(None, None), ("guess", None), ("secret", "Bearer secret")])
@synchronous
async def test_a_worker_that_added_itself_gets_only_a_key_that_it_knew(route, shown, gets):
    async with balancer([succeed], []) as rig:
        when_added = {"authorization": f"Bearer {shown}"} if shown else {}
        assert await credentials_seen(rig, route, when_added, {"authorization": "Bearer secret"}) == {gets}


@pytest.mark.parametrize(
    ("route", "shown", "gets"),
    [("/register", "other", None), ("/register", "api", "Bearer api"), ("/workers", "other", "Bearer api")],
)
@synchronous
async def test_the_balancers_api_key_goes_to_workers_that_know_it_or_that_an_operator_added(route, shown, gets):
    async with balancer([succeed], [], api_key="api", cluster_tokens=("token",)) as rig:
        when_added = {"x-pdserve-key": "token", "authorization": f"Bearer {shown}"}
        assert await credentials_seen(rig, route, when_added, {"authorization": "Bearer api"}) == {gets}
