"""Why a user's query gave no result, and where in its text the fault lies."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches

from throttlewatch import ThrottlewatchError

NOT_ALLOWED = 497
"""ClickHouse's ACCESS_DENIED."""

_POSITION = re.compile(r"failed at position (\d+)")
_NAMED = (re.compile(r"(?<!\w)[`'](.+?)[`']"), re.compile(r"[Ff]unction (\w+)"))
_TOKEN = re.compile(r"""--[^\n]*|/\*.*?(?:\*/|\Z)|(['"`])(?:\\.|(?!\1).)*+\1?|\w+|\S""", re.DOTALL)
_KEYWORDS = "SELECT DISTINCT FROM WHERE GROUP ORDER BY HAVING LIMIT OFFSET JOIN LEFT INNER USING UNION WITH"
_KEYWORDS += " AND NOT LIKE ILIKE BETWEEN INTERVAL ASC DESC CASE WHEN THEN ELSE END"


class QueryRefused(ThrottlewatchError):
    """A query is wrong, not allowed, or past a limit. `code` is ClickHouse's, and `word` is the one at fault."""

    def __init__(self, message: str, code: int = NOT_ALLOWED, word: str | None = None) -> None:
        super().__init__(message)
        self.code, self.word = code, word


class QueryBusy(ThrottlewatchError):
    """Too many users' queries are running."""


class QueryCancelled(ThrottlewatchError):
    """The caller has left, or the process is stopping."""


@dataclass(frozen=True)
class Place:
    """`line` and `column` count from 1, in characters. `text` is that line, and `length` the fault's within it."""

    line: int
    column: int
    length: int
    text: str


def _failed_at(message: str, sql: str) -> int | None:
    found = _POSITION.search(message)
    return len(sql.encode(errors="replace")[: int(found[1]) - 1].decode(errors="ignore")) if found else None


def name_the_typo(message: str, sql: str, syntax_error_of: Callable[[str], str]) -> str:
    """The parser takes a mistyped keyword for an alias, and blames the next word. A guess must get it further."""
    if (failed_at := _failed_at(message, sql)) is None:
        return message
    for token in [token for token in _TOKEN.finditer(sql) if token.start() <= failed_at][-2:]:
        word, before, keywords = token[0].upper(), sql[: token.start()], _KEYWORDS.split()
        for keyword in get_close_matches(word, keywords, 2, 0.65) if word not in keywords else ():
            fixed = before + keyword + sql[token.end() :]
            still_at = _failed_at(syntax_error_of(fixed), fixed)
            if still_at is None or still_at - len(fixed) > failed_at - len(sql) + len(word):
                where = f"position {len(before.encode()) + 1} ({token[0]})"
                return f"Syntax error: failed at {where}. Maybe you meant: {keyword}"
    return message


def place_of(error: QueryRefused, sql: str) -> Place | None:
    sql = sql.removeprefix("\ufeff")
    if (start := _failed_at(str(error), sql)) is not None:
        token = _TOKEN.search(sql, start)
        start, end = token.span() if token else (len(sql.rstrip()), len(sql.rstrip()))
    elif token := _find_word(error, sql):
        start, end = token.span()
    else:
        return None
    line_start = sql.rfind("\n", 0, start) + 1
    text = sql[line_start:].partition("\n")[0].rstrip("\r")
    column = start - line_start
    return Place(sql.count("\n", 0, start) + 1, column + 1, min(end - start, len(text) - column), text)


def _find_word(error: QueryRefused, sql: str) -> re.Match[str] | None:
    words = [error.word] if error.word else [word for named in _NAMED for word in named.findall(str(error))[:1]]
    tokens = list(_TOKEN.finditer(sql))
    for word in words:
        for form in (word, word.rpartition(".")[2]):  # The engine names a column with its table.
            exact = (token for token in tokens if token[0].strip("'\"`") == form)
            in_any_case = (token for token in tokens if token[0].lower() == form.lower())
            if token := next(exact, None) or next(in_any_case, None):
                return token
    return None
