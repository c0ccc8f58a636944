"""A process's log, as text or as JSON lines. A record's `request_id` and `facts` come from `extra`."""

import json
import logging
import os
from datetime import UTC, datetime

LOG_SETTINGS_VARIABLE = "_PDSERVE_LOG"


class _TextFormatter(logging.Formatter):
    def __init__(self, name: str) -> None:
        super().__init__(f"%(asctime)s {name}: %(about)s%(message)s%(listed)s", "%H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        request, facts = vars(record).get("request_id"), vars(record).get("facts", {})
        record.about = f"[{request}] " if request else ""
        record.listed = "".join(f" {name}={json.dumps(value)}" for name, value in facts.items())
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
    """Without a level, as in the process that started this one."""
    settings = os.environ[LOG_SETTINGS_VARIABLE] = (
        f"{level} {form}" if level else os.environ.get(LOG_SETTINGS_VARIABLE, "info text")
    )
    level, form = settings.split()
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(name) if form == "json" else _TextFormatter(name))
    for package in ("pdserve", "router", "transfer_backends"):
        logging.getLogger(package).addHandler(handler)
        logging.getLogger(package).setLevel(level.upper())
        logging.getLogger(package).propagate = False
    if form == "json":
        logging.getLogger().addHandler(handler)  # for the warnings of libraries
        logging.captureWarnings(True)
