"""The sample application, and its pager."""

from collections.abc import Callable, MutableMapping
from typing import Annotated, Any

from fastapi import FastAPI, Header, Response
from starlette.datastructures import Headers

from throttlewatch.limiter import Identity, Limiter, RateLimitMiddleware

PASSWORD = "open sesame"


def identify(scope: MutableMapping[str, Any]) -> Identity:
    """The shop has no accounts, so it believes its visitors. A real application reads its session here."""
    headers = Headers(raw=scope["headers"])
    client, plan = headers.get("x-client"), headers.get("x-plan")
    return Identity(user=headers.get("x-user"), client=client, target=headers.get("x-account"), plan=plan)


def create_pager(show: Callable[[str], None]) -> FastAPI:
    """Stands for a chat or a phone. It takes what Apprise posts to a `json://` URL."""
    app = FastAPI(openapi_url=None)

    @app.post("/")
    async def page(body: dict[str, Any]) -> None:
        show(f"\n{body['title']}\n{body['message']}")

    return app


def create_shop(limiter: Limiter) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(RateLimitMiddleware, limiter=limiter, identify=identify)

    @app.get("/")
    @app.get("/healthz")
    @app.get("/search")
    @app.get("/products/{id}")
    @app.get("/api/orders")
    @app.get("/api/stock/{id}")
    @app.get("/feeds/prices")
    @app.post("/checkout")
    async def page() -> dict[str, bool]:
        return {"ok": True}

    @app.post("/login")
    async def login(x_password: Annotated[str, Header()] = "") -> Response:
        return Response(status_code=204 if x_password == PASSWORD else 401)

    return app
