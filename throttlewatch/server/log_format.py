"""Logs on standard error: a JSON object a line, or `key=value` text on a terminal."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from urllib.parse import unquote

from pydantic import BaseModel, SecretStr

from throttlewatch import ThrottlewatchError
from throttlewatch.text import printable

_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
# These narrate every connection attempt or job. Our own messages say when one matters.
_QUIET = {"kafka": "CRITICAL", "clickhouse_connect": "ERROR", "urllib3": "ERROR", "apscheduler": "ERROR"}
_SHORTEST_SECRET = 8  # Hiding a shorter one would garble ordinary words, and so give it away.
_URL_PASSWORD = r"(?<=://)[^\s/:@]{0,256}:([^\s/]{1,1024})(?=@)"
_KAFKA_ADDRESS = r"kafka://[^@?]*"  # Brokers and a topic alone, which messages must be able to name.
_SECRET_SHAPES = rf"\btw[tl]_[0-9a-f]{{48}}|{_URL_PASSWORD}"


def secrets_in(value: object) -> Iterator[str]:
    """Every secret in the settings, and the password within each that is a URL."""
    if isinstance(value, SecretStr):
        if not re.fullmatch(_KAFKA_ADDRESS, text := value.get_secret_value()):
            yield text
        for password in re.findall(_URL_PASSWORD, text):
            yield from (password, unquote(password))
    elif isinstance(value, BaseModel | dict):
        for inner in dict(value).values():
            yield from secrets_in(inner)


class _Formatter(logging.Formatter):
    """A record's `extra` fields become keys. Control characters are escaped, so no caller's text can forge a line.

    Our own messages quote no secret. One that a library or a traceback quotes is hidden.
    """

    def __init__(self, as_json: bool, secrets: Iterable[str]) -> None:
        super().__init__()
        self._as_json = as_json
        known = sorted({secret for secret in secrets if len(secret) >= _SHORTEST_SECRET}, key=len, reverse=True)
        self._secrets = re.compile("|".join([*map(re.escape, known), _SECRET_SHAPES]))

    def _hide(self, value: object) -> object:
        hidden, count = self._secrets.subn("***", str(value))
        return hidden if count else value

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        extra = {name: value for name, value in vars(record).items() if name not in _BUILT_IN}
        if record.exc_info:
            extra["traceback"] = self.formatException(record.exc_info)
        extra = {name: self._hide(value) for name, value in extra.items()}
        level, message = record.levelname.lower(), str(self._hide(record.getMessage()))
        if self._as_json:
            head = {"time": time, "level": level, "logger": record.name, "message": message}
            return json.dumps(head | extra, default=str)
        pairs = (f"{name}={json.dumps(value, default=str)}" for name, value in extra.items())
        return " ".join([time, level, printable(message), *pairs])


def configure_logging(level: str = "info", secrets: Iterable[str] = ()) -> None:
    """THROTTLEWATCH_LOG_LEVEL overrides `level`. At `debug`, the client libraries speak too."""
    level = (os.environ.get("THROTTLEWATCH_LOG_LEVEL") or level).upper()
    if level not in ("DEBUG", "INFO", "WARNING", "ERROR"):
        raise ThrottlewatchError("THROTTLEWATCH_LOG_LEVEL is one of debug, info, warning and error")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(not sys.stderr.isatty(), secrets))
    logging.basicConfig(level="WARNING", handlers=[handler], force=True)
    logging.getLogger("throttlewatch").setLevel(level)
    for name, quiet in _QUIET.items():
        logging.getLogger(name).setLevel("INFO" if level == "DEBUG" else quiet)
