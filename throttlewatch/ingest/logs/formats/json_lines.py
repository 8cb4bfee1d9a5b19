"""What the JSON formats share."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, TypeVar

import msgspec

from throttlewatch.ingest.logs.formats.base import unescape

Line = TypeVar("Line")
Status = Annotated[int, msgspec.Meta(ge=0, le=999)]
_ESCAPES = re.compile(r"\\\\|(?:\\x[0-9A-Fa-f]{2})++")
_BARE_ZEROS = re.compile(r'((?<!\\)": ?)00[09](?= ?[,}])')
"""nginx's `$status` for a request that got none, which without quotes is not JSON."""


def json_reader(shape: type[Line]) -> Callable[[str], Line]:
    """Reads the object on a line, after any prefix. Raises ValueError, naming the field at fault."""
    decode = msgspec.json.Decoder(shape, strict=False).decode

    def read(line: str) -> Line:
        try:
            return decode(line[line.index("{") :] if "{" in line else line)
        except (msgspec.DecodeError, RecursionError) as error:
            cause = error
        if "{" in line and ("\\x" in line or _BARE_ZEROS.search(line)):
            with suppress(msgspec.DecodeError, RecursionError):
                return decode(_BARE_ZEROS.sub(r"\1null", _ESCAPES.sub(_as_json, line[line.index("{") :])))
        raise ValueError(str(cause))

    return read


def _as_json(escapes: re.Match[str]) -> str:
    r"""JSON has no `\x22`, which nginx writes without `escape=json`, and which a byte that is no UTF-8 becomes."""
    return msgspec.json.encode(unescape(escapes[0])).decode()[1:-1]
