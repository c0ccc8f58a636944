"""A process's log, as text or as JSON lines. A call's `extra` may give a `request_id`, and `facts` to list."""

import json
import logging
import os
from datetime import UTC, datetime

LOG_SETTINGS_VARIABLE = "_PDSERVE_LOG"


class _TextFormatter(logging.Formatter):
    def __init__(self, name: str) -> None:
        super().__init__(f"%(asctime)s {name}: %(request_prefix)s%(message)s%(facts_suffix)s", "%H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        request_id = vars(record).get("request_id")
        facts = vars(record).get("facts", {})
        record.request_prefix = f"[{request_id}] " if request_id else ""
        record.facts_suffix = "".join(f" {name}={json.dumps(value)}" for name, value in facts.items())
        return super().format(record)


class _JsonFormatter(logging.Formatter):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "process": self._name, "message": record.getMessage()}
        if request := vars(record).get("request_id"):
            line["request_id"] = request
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | vars(record).get("facts", {}))


def configure_logging(name: str, level: str | None = None, form: str = "text") -> None:
    """Logs to stderr under this name. Without a level, the level and form are those of the parent process."""
    if not level:
        level, form = os.environ.get(LOG_SETTINGS_VARIABLE, "info text").split()
    os.environ[LOG_SETTINGS_VARIABLE] = f"{level} {form}"
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(name) if form == "json" else _TextFormatter(name))
    for logger in map(logging.getLogger, ("pdserve", "router", "transfer_backends")):
        logger.addHandler(handler)
        logger.setLevel(level.upper())
        logger.propagate = False
    if form == "json":
        logging.getLogger().addHandler(handler)  # for the warnings of libraries
        logging.captureWarnings(True)
