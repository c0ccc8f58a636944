"""The routes that take no prompt. `routes.py` gives their paths.

- `info`: health, models and load.
- `broadcast`: commands that go to every worker.
- `membership`: adds, shows, changes and removes workers.
- `status`: /status, and the live page in `page/` that shows it.
- `fan_out`: how these call workers.
"""
