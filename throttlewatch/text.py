"""Text for people, and their names."""

import unicodedata

_LONGEST_NAME = 1024


def printable(text: str) -> str:
    """Show control characters as escapes, so that a caller's text cannot drive a terminal or forge a line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def fold(name: str) -> str:
    """One form for an account: `Ann`, ` ann` and the same in full-width letters are `ann`."""
    if name.isascii():
        name = name.strip()
        return name if name.islower() else name.lower()  # No copy, so that keys and events share one string.
    return unicodedata.normalize("NFKC", name.strip()[:_LONGEST_NAME]).casefold().strip()
