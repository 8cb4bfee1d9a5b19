"""The sample application."""

from collections.abc import MutableMapping
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import Headers

from throttlewatch.limiter import Identity, Limiter, RateLimitMiddleware


def identify(scope: MutableMapping[str, Any]) -> Identity:
    """The shop has no accounts, so it believes its visitors. A real application reads its session here."""
    headers = Headers(raw=scope["headers"])
    return Identity(user=headers.get("x-user"), client=headers.get("x-client"), target=headers.get("x-account"))


def create_shop(limiter: Limiter) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(RateLimitMiddleware, limiter=limiter, identify=identify)

    @app.get("/")
    @app.get("/healthz")
    @app.get("/search")
    @app.get("/products/{id}")
    @app.get("/api/orders")
    @app.get("/api/stock/{id}")
    @app.post("/login")
    @app.post("/checkout")
    async def page() -> dict[str, bool]:
        return {"ok": True}

    return app
