"""Makes callers' text inert in e-mail and chat."""

import re

# Anything that could be read as markup, a mention, an emoji, a link or a mail header's encoded word.
_ACTIVE = re.compile(
    r"""[^\w .,;:/{}()|=+'%?@-]
      | (?<![A-Za-z0-9])@ | @(?=(?i:all|channel|everyone|here|room)) | @(?![\w-]+\.\w)  # An e-mail address stays.
      | (?<![^\W_])_ | _(?![^\W_])
      | :(?=//) | :(?=\w*[g-zG-Z_]\w*:) | (?<=www)\. | \|(?=\|) | =(?=\?)""",
    re.VERBOSE,
)


def escape_markup(text: str, length: int = 120) -> str:
    """A caller's text on one line, with whatever could act in a chat or a mail written as in a URL."""
    shown = text if len(text) <= length else text[:length]
    safe = _ACTIVE.sub(lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode(errors="replace")), shown)
    return safe if shown == text else f"{safe}..."
