"""What the JSON formats share."""

from collections.abc import Callable
from typing import Annotated, TypeVar

import msgspec

Line = TypeVar("Line")
Status = Annotated[int, msgspec.Meta(ge=0, le=999)]


def json_reader(shape: type[Line]) -> Callable[[str], Line]:
    """Reads the object on a line, after any syslog prefix. Raises ValueError, naming the field at fault."""
    decode = msgspec.json.Decoder(shape, strict=False).decode

    def read(line: str) -> Line:
        try:
            return decode(line[line.index("{") :] if "{" in line else line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(str(error)) from None

    return read
