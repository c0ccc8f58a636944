"""The routes that take a prompt. Each of those that generate has one `RouteHandler` (`base.py`):

- `generate.py` is SGLang's own.
- `completions.py` and `chat.py` are OpenAI's, and share `openai.py`.
- `messages.py` and `responses.py` are the APIs whose answer is a list of blocks, and share `blocks.py`.

A handler only translates between its route's JSON and the shared forms. `endpoint.py` admits a request for any of them,
and `response.py` sends its response, with `event_writer.py`. The routes in `tokenizer.py` generate nothing.

To add a route, see CONTRIBUTING.md.
"""
