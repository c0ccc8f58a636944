"""The `Authorization` that the balancer shows to a worker."""

from collections.abc import Mapping

from router.guards.access import any_equal, bearer_token
from router.settings import RouterSettings
from router.workers.worker import Worker


def authorization(worker: Worker, client_headers: Mapping[str, str], settings: RouterSettings) -> str:
    """The worker's own key, else the balancer's, else what the client showed. One line, or empty for none.

    The last two are the clients' credentials. A worker that no operator has vouched for gets them only if it has
    shown that it knows them already.
    """
    if worker.api_key is not None:
        return f"Bearer {worker.api_key}"
    if settings.api_key is not None:
        key, value = settings.api_key, f"Bearer {settings.api_key}"
    else:
        value = client_headers.get("authorization", "")
        if not (value and value.isascii() and value.isprintable()):
            return ""
        if any_equal(value.split()[-1:], settings.cluster_tokens):
            return ""
        key = bearer_token(client_headers)
    return value if worker.vouched_for or (key and any_equal([key], [worker.shown_key])) else ""
