"""ClickHouse's HTTP protocol, apart from any server: reading a request, and the form of answers."""

import base64
import email.parser
import email.policy
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import parse_qsl

AUTHENTICATION_FAILED, ACCESS_DENIED, BAD_ARGUMENTS, NOT_IMPLEMENTED = 516, 497, 36, 48
PING = b"Ok.\n"

_STATUS_BY_CODE = {
    **dict.fromkeys((6, 26, 27, 36, 53, 62, 72, 117, 167, 168), 400),
    **dict.fromkeys((ACCESS_DENIED, AUTHENTICATION_FAILED), 403),
    **dict.fromkeys((46, 47, 50, 60, 63, 73, 81, 115), 404),
    159: 408,
    NOT_IMPLEMENTED: 501,
}
# They shape the exchange, not the result. We answer once, when the statement is over, and keep no sessions.
_TRANSPORT_OPTIONS = {
    *("buffer_size", "cancel_http_readonly_queries_on_client_close", "client_protocol_version", "compress"),
    *("database", "default_format", "enable_http_compression", "http_headers_progress_interval_ms", "password"),
    *("query", "query_id", "quota_key", "send_progress_in_http_headers", "session_check", "session_id"),
    *("session_timeout", "user", "wait_end_of_query", "network_compression_method", "network_zstd_compression_level"),
}


@dataclass(frozen=True)
class HttpQuery:
    """`statement` goes on with its rows, if it is an INSERT. `compress` asks for ClickHouse's own blocks."""

    statement: bytes
    parameters: dict[str, str]
    settings: dict[str, str]
    database: str | None
    default_format: str
    query_id: str
    compress: bool
    revision: int
    """Of the Native format, as the client would like it."""


def read_password(query_string: str, headers: Mapping[str, str]) -> str:
    """From any of the three places where clients put it. `headers` has names in lower case."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).decode(errors="replace").partition(":")[2]
    if scheme.lower() == "bearer":
        return credentials.strip()
    return headers.get("x-clickhouse-key") or dict(parse_qsl(query_string)).get("password", "")


def read_query(query_string: str, headers: Mapping[str, str], body: bytes) -> HttpQuery:
    """Raises `ValueError` for what we do not read."""
    options = dict(parse_qsl(query_string, keep_blank_values=True, errors="surrogateescape"))
    if headers.get("content-encoding", "identity") != "identity" or options.pop("decompress", "0") != "0":
        raise ValueError("a compressed request is not supported")
    if headers.get("content-type", "").startswith("multipart/form-data"):
        options, body = options | _form_fields(headers["content-type"], body), b""
    if query := options.get("query"):
        body = query.encode(errors="surrogateescape") + b"\n" + body
    return HttpQuery(
        statement=body,
        parameters={name.removeprefix("param_"): value for name, value in options.items() if name.startswith("param_")},
        settings={
            name: value
            for name, value in options.items()
            if name not in _TRANSPORT_OPTIONS and not name.startswith("param_")
        },
        database=options.get("database") or headers.get("x-clickhouse-database"),
        default_format=options.get("default_format") or headers.get("x-clickhouse-format") or "TabSeparated",
        query_id=options.get("query_id") or headers.get("x-clickhouse-query-id") or str(uuid.uuid4()),
        compress=options.get("compress", "0") not in ("0", "false"),
        revision=int(options.get("client_protocol_version") or 0),
    )


def answer_headers(query: HttpQuery, format_name: str | None) -> dict[str, str]:
    """`format_name` is None for a statement that gives no result."""
    headers = {"X-ClickHouse-Query-Id": re.sub(r"[^ -~]", "?", query.query_id), "X-ClickHouse-Timezone": "UTC"}
    return headers | {"X-ClickHouse-Format": format_name} if format_name else headers


def failure(code: int, message: str) -> tuple[int, dict[str, str], bytes]:
    """The status, headers and body that report an error."""
    body = f"Code: {code}. DB::Exception: {message}\n".encode(errors="replace")
    return _STATUS_BY_CODE.get(code, 500), {"X-ClickHouse-Exception-Code": str(code)}, body


def _form_fields(content_type: str, body: bytes) -> dict[str, str]:
    head = f"Content-Type: {content_type}\r\n\r\n".encode(errors="replace")
    fields = {}
    for part in email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(head + body).iter_parts():
        name, value = part.get_param("name", header="content-disposition"), part.get_payload(decode=True)
        if part.get_filename() or not isinstance(value, bytes):
            raise ValueError("external tables are not supported")
        fields[str(name)] = value.decode(errors="surrogateescape")
    return fields
