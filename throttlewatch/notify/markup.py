"""Makes callers' text inert in e-mail and chat."""

import re
from collections.abc import Callable

# Anything that could be read as markup, a mention, an emoji, a link or a mail header's encoded word.
_ACTIVE = re.compile(
    r"""[^\w .,;:/{}()|=+'%?@→-]
      | (?<![A-Za-z0-9])@ | @(?=(?i:all|channel|everyone|here|room)) | @(?![\w-]+\.\w)  # An e-mail address stays.
      | (?<![^\W_])_ | _(?![^\W_])
      | :(?=//) | :(?=\w*[g-zG-Z_]\w*:) | (?<=www)\. | \|(?=\|) | =(?=\?)""",
    re.VERBOSE,
)
# Mostly the full-width forms. A full-width dot still makes a link.
_LOOKALIKES = {chr(code): chr(code + 0xFEE0) for code in range(ord("!"), ord("~") + 1) if chr(code) != "."}
_LOOKALIKES |= {"<": "\u2039", ">": "\u203a", '"': "'", "`": "'"}


def escape_error(text: str, length: int = 300) -> str:
    """An error may quote a caller, but is for reading. So what could act gives way to a character that looks alike."""
    return _escape(" ".join(text.split()), length, lambda active: _LOOKALIKES.get(active) or _percent_encoded(active))


def escape_markup(text: str, length: int = 120) -> str:
    """A caller's text on one line, with whatever could act in a chat or a mail written as in a URL."""
    return _escape(text, length, _percent_encoded)


def escape_links(text: str) -> str:
    """For HTML, where nothing else can act once it is escaped. Mail programs make links of what looks like one."""
    return re.sub(r":(?=//)|(?<=[Ww]{3})\.", lambda match: _percent_encoded(match[0]), text)


def _escape(text: str, length: int, replacement: Callable[[str], str]) -> str:
    return _ACTIVE.sub(lambda match: replacement(match[0]), text[:length]) + "..." * (len(text) > length)


def _percent_encoded(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode(errors="replace"))
