"""The table of the balancer's routes.

`proxy.handle` relays a body to the same path on a pair of workers. Most other routes are methods in `admin/`. To add a
route, see CONTRIBUTING.md.
"""

from router.admin.broadcast import BroadcastRoutes
from router.admin.info import InfoRoutes
from router.admin.membership import MembershipRoutes
from router.admin.status import PAGE_FILES, StatusRoute, serve_page_file
from router.admin.tokenizer import TokenizerRoute
from router.http.server import Route
from router.protocol.apis import GENERATION_ROUTES, RESPONSES_PATH, TOKENIZER_ROUTES
from router.proxy.relay import RequestProxy
from router.proxy.stored_responses import StoredResponseRoute
from router.state import RouterState


def route_table(state: RouterState, proxy: RequestProxy) -> list[Route]:
    """The routes on the balancer's main port."""
    info = InfoRoutes(state)
    broadcast = BroadcastRoutes(state, proxy)
    membership = MembershipRoutes(state)
    return [
        # Generation.
        *(Route(["POST"], path, proxy.handle) for path in GENERATION_ROUTES),
        Route(["PUT"], "/generate", proxy.handle),
        *(Route(["POST"], path, TokenizerRoute(state).handle) for path in TOKENIZER_ROUTES),
        Route(["GET", "DELETE", "POST"], f"{RESPONSES_PATH}/*", StoredResponseRoute(state).handle),
        # Models.
        Route(["GET", "HEAD"], "/v1/models", info.list_models),
        Route(["GET", "HEAD"], "/v1/models/*", info.get_model),
        Route(["GET"], "/model_info", info.model_info),
        Route(["GET"], "/get_model_info", info.model_info),
        Route(["GET"], "/openapi.json", info.openapi),
        # Probes.
        Route(["GET", "HEAD"], "/health", info.health),
        Route(["GET", "HEAD"], "/liveness", info.liveness),
        Route(["GET", "HEAD"], "/readiness", info.readiness),
        Route(["GET"], "/health_generate", info.health_generate),
        # Monitoring.
        Route(["GET"], "/server_info", info.server_info),
        Route(["GET"], "/get_server_info", info.server_info),
        Route(["GET", "HEAD"], "/get_load", info.load),
        Route(["GET"], "/get_loads", info.loads),
        Route(["GET"], "/v1/loads", info.loads),
        Route(["GET"], "/engine_metrics", info.engine_metrics),
        Route(["GET"], "/debug/handovers", info.handovers),
        Route(["GET", "HEAD"], "/metrics", state.metrics.handle),
        Route(["GET"], "/status", StatusRoute(state).handle),
        *(Route(["GET", "HEAD"], path, serve_page_file) for path in PAGE_FILES),
        # Commands for every worker.
        Route(["GET", "POST"], "/flush_cache", broadcast.flush_cache),
        Route(["POST"], "/abort_request", broadcast.abort_request),
        # The list of workers.
        Route(["POST"], "/register", membership.register),
        Route(["POST"], "/workers", membership.add_worker),
        Route(["GET"], "/workers", membership.list_workers),
        Route(["GET"], "/workers/*", membership.get_worker),
        Route(["PUT"], "/workers/*", membership.update_worker),
        Route(["DELETE"], "/workers/*", membership.remove_worker),
    ]


def metrics_route_table(state: RouterState) -> list[Route]:
    """The routes on --prometheus-port."""
    return [Route(["GET"], path, state.metrics.handle) for path in ("/", "/metrics")]
