"""Finds the template of the route that a path will reach, before the framework has routed it."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from throttlewatch.limiter.policies.matching import Templates

_MOST_WRAPPERS = 32


def asgi_templates(app: Any) -> Templates | None:
    """For a Starlette or FastAPI application, also inside other middleware, or for Django's."""
    for _ in range(_MOST_WRAPPERS):
        if hasattr(app, "routes"):
            return _starlette_templates(app.routes)
        if type(app).__module__.startswith("django."):
            return django_template
        app = getattr(app, "app", None)
    return None


def wsgi_templates(app: Any) -> Templates | None:
    """For a Flask application or its `wsgi_app`, also inside other middleware, or for Django's."""
    for _ in range(_MOST_WRAPPERS):
        app = getattr(app, "__self__", app)
        if hasattr(app, "url_map"):
            return _flask_templates(app.url_map)
        if type(app).__module__.startswith("django."):
            return django_template
        app = getattr(app, "app", None) or getattr(app, "application", None)
    return None


def _starlette_routes(routes: Any, prefix: str) -> Iterator[str]:
    # Newer FastAPI keeps an included router as one entry, and has this function to open it up.
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for route in flatten(routes):
        path, below = prefix + (getattr(route, "path", None) or ""), getattr(route, "routes", None)
        if below:
            yield from _starlette_routes(below, path)
        elif path:
            yield path if below is None else path + "/{path:path}"


def _starlette_templates(routes: Any) -> Templates | None:
    if "starlette" not in sys.modules:
        return None
    from starlette.convertors import CONVERTOR_TYPES
    from starlette.routing import PARAM_REGEX

    def as_regex(path: str) -> str:
        pieces = PARAM_REGEX.split(path)
        kinds = [CONVERTOR_TYPES[(kind or ":str")[1:]].regex for kind in pieces[2::3]]
        return "".join(f"{re.escape(text)}(?:{kind})" for text, kind in zip(pieces[::3], [*kinds, ""], strict=True))

    paths = list(dict.fromkeys(_starlette_routes(routes, "")))
    names = {f"route{n}": PARAM_REGEX.sub(r"{\1}", path) for n, path in enumerate(paths)}
    # The group that names the route comes last, so that a route which fails at its first letters costs almost nothing.
    table = re.compile("|".join(f"{as_regex(path)}(?P<route{n}>)" for n, path in enumerate(paths)))

    def template(path: str) -> str | None:
        match = table.fullmatch(path)
        return names.get(match.lastgroup or "") if match else None

    return template


def _braces(rule: str) -> str:
    """`/users/<int:id>` is `/users/{id}`, as in a policy's `path`."""
    return re.sub(r"(?<!\?P)<(?:[^<>]*:)?(\w+)>", r"{\1}", rule)


def _flask_templates(url_map: Any) -> Templates:
    from werkzeug.exceptions import MethodNotAllowed

    def template(path: str) -> str | None:
        adapter = url_map.bind("")
        try:
            try:
                rule, _ = adapter.match(path, "GET", return_rule=True)
            except MethodNotAllowed as error:
                rule, _ = adapter.match(path, min(error.valid_methods or ["POST"]), return_rule=True)
        except Exception:  # No route, or a converter of the application's that cannot run outside its request.
            return None
        return _braces(rule.rule)

    return template


def django_template(path: str) -> str | None:
    from django import urls

    try:
        return "/" + _braces(urls.resolve(path).route).lstrip("^")
    except Exception:  # No route, or a converter of the application's that cannot run here.
        return None
