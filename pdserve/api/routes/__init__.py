"""The routes that generate: `generate.py`, `completions.py` and `chat.py`, each with one `RouteHandler` (`base.py`).

A handler only translates between its route's JSON and the shared forms. `endpoint.py` admits a request for any of them,
and `response.py` sends its response.

To add a route, declare its body in `input/bodies.py`, write its handler here, and list it in `app.py`. Add its path to
`GENERATING_ROUTES` in `router/guards/origins.py`, which gives it the body limit and origin rules of a prompt.
"""
