"""Log lines: readable on a terminal, or one JSON object each. Pass a job as `extra={"job": id}`."""

import json
import logging
import sys
from datetime import UTC, datetime

from tokenspool.errors import escape_controls

CHATTY = (
    "alembic",
    "celery",
    "kombu",
    "gunicorn",
    "httpx",
    "httpx2",
    "httpcore",
    "opentelemetry",
    "urllib3",
    "filelock",
)


class TextFormatter(logging.Formatter):
    def __init__(self, role: str):
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        message = escape_controls(record.getMessage())
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        job = f"{record.job} " if hasattr(record, "job") else ""
        line = f"{self.formatTime(record, '%H:%M:%S')} {self._role:<6} {level}{job}{message}"
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class JsonFormatter(TextFormatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._role,
            "message": record.getMessage(),
            "job_id": getattr(record, "job", None),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def configure_logging(role: str, level: str, form: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter((JsonFormatter if form == "json" else TextFormatter)(role))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in CHATTY:
        logging.getLogger(name).setLevel(logging.INFO if level == "debug" else logging.ERROR)
