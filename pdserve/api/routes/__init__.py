"""The routes that generate: `generate.py`, `completions.py` and `chat.py`, each with one `RouteHandler` (`base.py`).

A handler only translates between its route's JSON and the shared forms. `endpoint.py` admits a request for any of them,
and `response.py` sends its response.

To add a route, see CONTRIBUTING.md.
"""
