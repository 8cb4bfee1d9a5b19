"""What the middleware adds to a request, beside slowapi, Flask-Limiter and Django REST framework's throttle.

Each application has 60 routes, and is called through ASGI or WSGI with a browser's headers. The caller is one of 1,000
signed-in users, and the path has an id that never repeats. Every limiter has one limit for each user, in memory, and
sends its headers if it has any. Ours has events on. A figure is the process's CPU time less that of the same
application with no limiter. That is small beside the noise in a whole request, so the forms alternate in many turns.
A turn is 1,000 requests, and ours includes all the work that it does once a second.

Django is also run as a worker that shares its counts: ours with no `store`, and the throttle with Django's cache on
loopback Redis, whose own CPU time is not counted.
"""

import asyncio
import io
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from types import ModuleType, SimpleNamespace

import django
import fastapi
import flask
import flask_limiter
import slowapi.middleware
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.test import override_settings
from django.urls import path as django_path

from benchmarks.bench_limiter import ADDRESSES, against_best, least, limiter_with, settle, surroundings
from benchmarks.table import Row
from throttlewatch.limiter import RateLimitMiddleware, WSGIRateLimitMiddleware

HEADERS = {
    "host": "shop.example",
    "user-agent": "Mozilla/5.0 (X11; Linux x86_64) Gecko/20100101 Firefox/140.0",
    "accept": "application/json",
    "accept-language": "en",
    "accept-encoding": "gzip, br",
    "connection": "keep-alive",
}
RESOURCES = [f"things{number}" for number in range(59)]
RESOURCES.insert(5, "orders")
LIMIT = "1000000/hour"
POLICIES = {"ours": {"p": {"algorithm": "fixed_window", "limit": LIMIT, "key": "auto"}}, "observing": {}}

Serve = Callable[[list[tuple[str, str, str]]], None]
"""Takes each request's path, address and user."""

_ids = itertools.count(10**7)


def user_named(name: str) -> SimpleNamespace:
    return SimpleNamespace(is_authenticated=True, is_active=True, identity=name, pk=name, get_username=lambda: name)


def on_fastapi(form: str, limiter) -> Serve:
    app = fastapi.FastAPI()

    async def order(request: fastapi.Request):
        return fastapi.Response(b"ok")

    options = {"key_func": lambda request: request.user.identity, "headers_enabled": True, "key_style": "endpoint"}
    if limiter:
        app.add_middleware(RateLimitMiddleware, limiter=limiter)
    elif form == "slowapi decorator":
        app.state.limiter = slowapi.Limiter(**options)
        order = app.state.limiter.limit(LIMIT)(order)
    elif form != "bare":
        app.state.limiter = slowapi.Limiter(default_limits=[LIMIT], **options)
        app.add_middleware(getattr(slowapi.middleware, form))
    for resource in RESOURCES:
        app.get(f"/api/{resource}/{{id}}")(order)
    headers = [(name.encode(), value.encode()) for name, value in HEADERS.items()]
    scope = {"type": "http", "method": "GET", "query_string": b"", "headers": headers}

    async def receive():
        return {"type": "http.request", "body": b""}

    async def send(message):
        assert message.get("status", 200) == 200

    async def serve(requests):
        for path, address, user in requests:
            await app({**scope, "path": path, "client": (address, 50_000), "user": user_named(user)}, receive, send)

    return lambda requests: asyncio.run(serve(requests))


def through_wsgi(app, requests) -> None:
    def start_response(status, _headers, _error=None):
        assert status.startswith("200")

    base = {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in HEADERS.items()}
    base |= {"REQUEST_METHOD": "GET", "SERVER_PORT": "80", "wsgi.url_scheme": "http", "wsgi.input": io.BytesIO()}
    for path, address, user in requests:
        chunks = app({**base, "PATH_INFO": path, "REMOTE_ADDR": address, "shop.user": user}, start_response)
        b"".join(chunks)
        chunks.close()


def on_flask(form: str, limiter) -> Serve:
    app = flask.Flask(__name__)

    def order(id):
        return "ok"

    if limiter:
        app.wsgi_app = WSGIRateLimitMiddleware(
            app.wsgi_app, limiter, identify=lambda given: {"user": given["shop.user"]}
        )
    elif form != "bare":
        everywhere = [LIMIT] if form.endswith("default") else []
        options = {"storage_uri": "memory://", "headers_enabled": True, "default_limits": everywhere}
        app.peer = flask_limiter.Limiter(lambda: flask.request.environ["shop.user"], app=app, **options)
        order = order if everywhere else app.peer.limit(LIMIT)(order)
    for resource in RESOURCES:
        app.add_url_rule(f"/api/{resource}/<id>", resource, order)
    return partial(through_wsgi, app)


def sign_in(get_response):
    def middleware(request):
        request.user = user_named(request.META["shop.user"])
        return get_response(request)

    return middleware


def on_django(form: str, limiter, redis_url: str | None = None) -> Serve:
    if not settings.configured:
        rest = {"UNAUTHENTICATED_USER": None, "DEFAULT_THROTTLE_RATES": {"user": LIMIT}}
        cache = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache", "OPTIONS": {"MAX_ENTRIES": 10_000}}
        if redis_url:
            cache = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": redis_url}
        settings.configure(ALLOWED_HOSTS=["*"], SECRET_KEY="bench", REST_FRAMEWORK=rest, CACHES={"default": cache})
        django.setup()
    from rest_framework import authentication, renderers, response, throttling, views

    class Order(views.APIView):
        authentication_classes = (authentication.SessionAuthentication,)
        renderer_classes = (renderers.JSONRenderer,)
        throttle_classes = () if limiter or form == "bare" else (throttling.UserRateThrottle,)

        def get(self, request, id):
            return response.Response("ok")

    urls = ModuleType("urls")
    urls.urlpatterns = [django_path(f"api/{resource}/<id>", Order.as_view()) for resource in RESOURCES]
    middleware = [f"{__name__}.sign_in", *(["throttlewatch.limiter.django.RateLimitMiddleware"] if limiter else [])]
    project = override_settings(ROOT_URLCONF=urls, MIDDLEWARE=middleware, THROTTLEWATCH_LIMITER=limiter)
    with project:
        app = WSGIHandler()

    def serve(requests):
        with project:
            through_wsgi(app, requests)

    return serve


FRAMEWORKS = {
    "FastAPI": (on_fastapi, ["slowapi decorator", "SlowAPIASGIMiddleware"], 3),
    "Flask": (on_flask, ["Flask-Limiter decorator", "Flask-Limiter default"], 3),
    "Django": (on_django, ["`UserRateThrottle`"], None),
}


def added_costs(make: Callable[..., Serve], limiters: dict, peers: list[str], rounds: int) -> dict[str, float]:
    apps, count = {form: make(form, limiters.get(form)) for form in ("bare", *limiters, *peers)}, 1000

    def turn(form: str) -> float:
        requests = [(f"/api/orders/{next(_ids)}", ADDRESSES[n % 1000], f"user-{n % 1000}") for n in range(count)]
        start = time.process_time()
        apps[form](requests)
        if form in limiters:
            settle(limiters[form])
        return (time.process_time() - start) / count * 1e6

    costs = least({form: partial(turn, form) for form in apps}, rounds)
    for limiter in limiters.values():
        limiter.close()
    return {form: cost - costs["bare"] for form, cost in costs.items()}


def as_django_worker(redis_url: str, rounds: int) -> Row:
    limiter, peer = limiter_with(POLICIES["ours"], trusted_proxies=[]), "`UserRateThrottle` on Redis"
    added = added_costs(partial(on_django, redis_url=redis_url), {"ours": limiter}, [peer], rounds)
    assert limiter.engine.store.name == "host"
    return Row("Added to a signed-in Django request, counted across workers", added["ours"], added[peer], "µs", peer, 2)


def compare(framework: str, rounds: int) -> Iterator[Row]:
    make, peers, target = FRAMEWORKS[framework]
    limiters = {form: limiter_with(policies, trusted_proxies=[]) for form, policies in POLICIES.items()}
    limiters["no headers"] = limiter_with(POLICIES["ours"], trusted_proxies=[], headers=[])
    added = added_costs(make, limiters, peers, rounds)
    yield against_best(
        f"Added to a signed-in {framework} request", {form: added[form] for form in ("ours", *peers)}, target
    )
    yield Row(
        f"Added to it with our headers off, {framework}",
        added["no headers"],
        min(map(added.get, peers)),
        "µs",
        "the same",
        None,
    )
    yield Row(f"Added to it with `policies: {{}}`, {framework}", added["observing"], 5, "µs", "bound", 1)


def run(quick: bool) -> Iterator[Row]:
    rounds = 10 if quick else 30
    with surroundings() as redis_url:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:  # Before Django is configured here.
            shared = worker.submit(as_django_worker, redis_url, rounds // 2).result()
        for framework in FRAMEWORKS:
            yield from compare(framework, rounds)
        yield shared
