"""Logs on standard error: a JSON object a line, or `key=value` text on a terminal."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from throttlewatch import ThrottlewatchError
from throttlewatch.text import printable

_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
# These narrate every connection attempt or job. Our own messages say when one matters.
_QUIET = {"kafka": "CRITICAL", "clickhouse_connect": "ERROR", "urllib3": "ERROR", "apscheduler": "ERROR"}


class _Formatter(logging.Formatter):
    """A record's `extra` fields become keys. Control characters are escaped, so no caller's text can forge a line."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        extra = {name: value for name, value in vars(record).items() if name not in _BUILT_IN}
        if record.exc_info:
            extra["traceback"] = self.formatException(record.exc_info)
        level, message = record.levelname.lower(), record.getMessage()
        if self._as_json:
            head = {"time": time, "level": level, "logger": record.name, "message": message}
            return json.dumps(head | extra, default=str)
        pairs = (f"{name}={json.dumps(value, default=str)}" for name, value in extra.items())
        return " ".join([time, level, printable(message), *pairs])


def configure_logging(level: str = "info") -> None:
    """THROTTLEWATCH_LOG_LEVEL overrides `level`. At `debug`, the client libraries speak too."""
    level = (os.environ.get("THROTTLEWATCH_LOG_LEVEL") or level).upper()
    if level not in ("DEBUG", "INFO", "WARNING", "ERROR"):
        raise ThrottlewatchError("THROTTLEWATCH_LOG_LEVEL is one of debug, info, warning and error")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=not sys.stderr.isatty()))
    logging.basicConfig(level="WARNING", handlers=[handler], force=True)
    logging.getLogger("throttlewatch").setLevel(level)
    for name, quiet in _QUIET.items():
        logging.getLogger(name).setLevel("INFO" if level == "DEBUG" else quiet)
