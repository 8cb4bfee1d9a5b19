"""Our table of routes names the route that each framework's own router reaches."""

import itertools
from contextlib import ExitStack
from types import ModuleType

import flask
import pytest
from django import urls
from django.conf.urls.i18n import i18n_patterns
from django.test import override_settings
from hypothesis import given
from hypothesis import strategies as st
from starlette.routing import Match, Route, Router
from werkzeug.exceptions import HTTPException

from tests.limiter.test_frameworks import django_project
from throttlewatch.limiter import Limiter
from throttlewatch.limiter.web import routes

SEGMENTS = ["a", "b-c", "me", "7", "2027", "x.json", ""]
PATHS = ["/" + "/".join(parts) for size in range(4) for parts in itertools.product(SEGMENTS, repeat=size)]
PATHS = [path for path in PATHS if "//" not in path]


def view(*_):
    pass


def test_starlette():
    templates = ["/", "/a/me", "/a/{n:int}", "/a/{id}", "/b-c/{x}.json", "/a/{id}/me", "/b-c/a/", "/a/{rest:path}"]
    router = Router([Route(template, view) for template in templates])
    ours = routes.asgi_templates(router)
    for path in PATHS:
        scope = {"type": "http", "path": path, "method": "GET"}
        reached = next((route.path_format for route in router.routes if route.matches(scope)[0] == Match.FULL), None)
        assert ours(path) == reached, path


def test_flask():
    rules = ["/<path:rest>", "/a/<id>", "/a/<int:n>", "/a/me", "/<any(a, me):kind>/7/<string(length=4):year>"]
    rules += ["/b-c/<name>", "/b-c/<stem>.json", "/<one>/me", "/"]
    app = flask.Flask(__name__, static_folder=None)
    for rule in rules:
        app.add_url_rule(rule, rule, view)
    app.add_url_rule("/me/a/", "loose", view, strict_slashes=False)
    ours = routes.wsgi_templates(app.wsgi_app)
    for path in PATHS:
        try:
            reached = routes._braces(app.url_map.bind("").match(path, return_rule=True)[0].rule)
        except HTTPException:
            reached = None
        assert ours(path) == reached, path


@pytest.mark.parametrize("translated", [False, True])
def test_django(translated):
    inner = [urls.path("me", view), urls.path("<int:n>/", view), urls.re_path(r"^(?P<year>[0-9]{4})(/a|/me)?$", view)]
    patterns = [urls.path("", view), urls.path("a/", urls.include(inner)), urls.path("a/<slug:name>", view)]
    patterns += [
        urls.re_path(r"^b-c/", urls.include(inner)),
        urls.re_path(r"^me/7", view),
        urls.re_path(r"json$", view),
    ]
    module = ModuleType("urls")
    with ExitStack() as stack:
        django_project(None, stack, USE_I18N=True)
        module.urlpatterns = i18n_patterns(*patterns, prefix_default_language=False) if translated else patterns
        stack.enter_context(override_settings(ROOT_URLCONF=module))
        ours = routes.django_templates()
        found = {path: ours(path) for path in PATHS if "json" not in path}
        assert found == {path: routes._resolve_in_django(path) for path in found}
        assert len(set(found.values())) == 10


PATTERNS = st.lists(st.sampled_from(["a", "me", "{id}"]), max_size=2, unique=True).map(
    lambda parts: "/" + "/".join(parts)
)


@given(st.lists(st.tuples(PATTERNS, PATTERNS, st.booleans()), max_size=3), PATTERNS, PATTERNS)
def test_a_match_that_is_remembered_by_route_is_that_of_the_path(policies, excluded, limits_endpoint):
    settings = {"exclude": {"paths": excluded + "/7"}, "limits_endpoint": limits_endpoint, "policies": {}}
    for number, (path, costly, by_capture) in enumerate(policies):
        key = "id" if by_capture and "{id}" in path else "ip"
        settings["policies"][f"p{number}"] = {"limit": "9/s", "key": key, "match": {"path": path}, "costs": {costly: 2}}
    with Limiter(settings) as limiter:
        matching = limiter.engine.policies

    def templates(_path):
        return "/{rest}"

    for path in PATHS[:120]:
        assert matching.route("GET", path, templates) is matching.match_route("GET", path, templates), path
