"""Log lines: readable on a terminal, or one JSON object each. Pass a job as `extra={"job": id}`."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

CHATTY = ("celery", "kombu", "gunicorn", "httpx", "httpx2", "httpcore", "urllib3", "filelock")
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def harmless(text: str, kept: str = "") -> str:
    """Escaped, so that no text can forge a line or drive the terminal."""
    return CONTROL.sub(lambda found: found[0] if found[0] in kept else ascii(found[0])[1:-1], text)


class TextFormatter(logging.Formatter):
    def __init__(self, role: str):
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        message = harmless(record.getMessage())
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
