"""Finds the template of the route that a path will reach, before the framework has routed it.

A framework's routes are read once, into one regular expression, which is many times as fast as its own router.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from throttlewatch.limiter.policies.matching import Templates

_MOST_WRAPPERS = 32
_FIRST_SEGMENT = re.compile(r"/(?:\w|\\-)+(?=/(?![?*+{]))")
_FLASK_VARIABLE = re.compile(r"<(?:(\w+)(?:\((.*?)\))?:)?(\w+)>")

_Route = tuple[str, str]
"""A regular expression over the whole path, with no `|` outside a group, and the template."""


def asgi_templates(*apps: Any) -> Templates:
    """For the first Starlette, FastAPI or Django application, also inside other middleware."""
    for app in apps:
        for _ in range(_MOST_WRAPPERS):
            if hasattr(app, "routes") and "starlette" in sys.modules:
                return _starlette_templates(app.routes)
            if type(app).__module__.startswith("django."):
                return django_templates()
            app = getattr(app, "app", None)
    return _table([])


def wsgi_templates(app: Any) -> Templates:
    """For a Flask application or its `wsgi_app`, also inside other middleware, or for Django's."""
    for _ in range(_MOST_WRAPPERS):
        app = getattr(app, "__self__", app)
        if hasattr(app, "url_map"):
            return _flask_templates(app.url_map)
        if type(app).__module__.startswith("django."):
            return django_templates()
        app = getattr(app, "app", None) or getattr(app, "application", None)
    return _table([])


def _table(routes: Iterable[_Route]) -> Templates:
    """The first route that matches gives the template."""
    templates: dict[str | None, str] = {}
    branches = []
    for number, (regex, template) in enumerate(routes):
        regex = re.sub(r"\(\?P<\w+>", "(?:", regex)
        with suppress(re.error):  # One that refers to its own groups, or sets flags, cannot stand beside others.
            re.compile(f"(?:{regex})")
            # The group that names the route comes last, so a route that fails at its first letters costs little.
            branches.append(f"{regex}(?P<route{number}>)")
            templates[f"route{number}"] = template
    fullmatch = re.compile(_any_of(branches) or "(?!)").fullmatch

    def template_of(path: str) -> str | None:
        match = fullmatch(path)
        return None if match is None else templates[match.lastgroup]

    return template_of


def _any_of(branches: list[str]) -> str:
    """Neighbours that begin with the same segment share it, so a path is not tried against each of them."""
    parts: list[str] = []
    for start, group in groupby(branches, lambda branch: (match := _FIRST_SEGMENT.match(branch)) and match[0]):
        rests = [branch[len(start or "") :] for branch in group]
        parts += [f"{start}(?:{_any_of(rests)})"] if start else rests
    return "|".join(parts)


def _starlette_routes(routes: Any, prefix: str) -> Iterator[str]:
    # Newer FastAPI keeps an included router as one entry, and has this function to open it up.
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for route in flatten(routes):
        path, below = prefix + (getattr(route, "path", None) or ""), getattr(route, "routes", None)
        if below:
            yield from _starlette_routes(below, path)
        elif path:
            yield path if below is None else path + "/{path:path}"


def _starlette_templates(routes: Any) -> Templates:
    from starlette.convertors import CONVERTOR_TYPES
    from starlette.routing import PARAM_REGEX

    def as_regex(path: str) -> str:
        pieces = PARAM_REGEX.split(path)
        kinds = [CONVERTOR_TYPES[(kind or ":str")[1:]].regex for kind in pieces[2::3]]
        return "".join(f"{re.escape(text)}(?:{kind})" for text, kind in zip(pieces[::3], [*kinds, ""], strict=True))

    paths = dict.fromkeys(_starlette_routes(routes, ""))
    return _table((as_regex(path), PARAM_REGEX.sub(r"{\1}", path)) for path in paths)


def _braces(rule: str) -> str:
    """`/users/<int:id>` is `/users/{id}`, as in a policy's `path`."""
    return re.sub(r"(?<!\?P)<(?:[^<>]*:)?(\w+)>", r"{\1}", rule)


def _flask_templates(url_map: Any) -> Templates:
    """Werkzeug tries fixed segments first, then those with more fixed text, then the converters of least weight."""
    from werkzeug.routing import parse_converter_args

    routes = []
    for rule in url_map.iter_rules():
        regex, rank = "", []
        for segment in re.split(r"/(?![^<]*>)", rule.rule)[1:]:
            pieces = _FLASK_VARIABLE.split(segment)
            converters = [
                rule.get_converter(name, kind or "default", *parse_converter_args(arguments or ""))
                for kind, arguments, name in zip(pieces[1::4], pieces[2::4], pieces[3::4], strict=True)
            ]
            kinds = [*(f"(?:{converter.regex})" for converter in converters), ""]
            regex += "/" + "".join(re.escape(text) + kind for text, kind in zip(pieces[::4], kinds, strict=True))
            rank.append((bool(converters), -len("".join(pieces[::4])), [each.weight for each in converters], segment))
        routes.append((rank, regex if rule.strict_slashes else regex.rstrip("/") + "/?", _braces(rule.rule)))
    return _table(route[1:] for route in sorted(routes))


def django_templates() -> Templates:
    from django import urls

    try:
        patterns = urls.get_resolver().url_patterns
    except AttributeError:  # With no ROOT_URLCONF, each request brings its own.
        return _table([])
    if any(isinstance(entry.pattern, urls.LocalePrefixPattern) for entry in patterns):
        return _resolve_in_django  # Its routes change with each request's language.
    return _table(_django_routes(patterns, "/", "/"))


def _django_routes(entries: Iterable[Any], regex_so_far: str, route_so_far: str) -> Iterator[_Route]:
    for entry in entries:
        own = entry.pattern.regex.pattern
        regex = (f"(?:{own[1:]})" if "|" in own else own[1:]) if own.startswith("^") else f".*?(?:{own})"
        route = route_so_far + str(entry.pattern).removeprefix("^")
        if hasattr(entry, "url_patterns"):
            yield from _django_routes(entry.url_patterns, regex_so_far + regex, route)
        else:
            yield f"{regex_so_far}{regex}.*", _braces(route)


def _resolve_in_django(path: str) -> str | None:
    from django import urls

    try:
        return "/" + _braces(urls.resolve(path).route).lstrip("^")
    except Exception:  # No route, or a converter of the application's that cannot run here.
        return None
