"""`GET /readyz`: whether this process can do its job. `/healthz` says only that it answers."""

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import JSONResponse

from throttlewatch.health.readiness import Readiness


def router(readiness: Readiness) -> APIRouter:
    routes = APIRouter()

    @routes.get("/readyz")
    async def readyz(part: str | None = None) -> Response:
        """It takes no token, so it leaves out each fault's detail."""
        if part and part not in readiness.monitor.parts:
            raise HTTPException(400, f"this process runs only {', '.join(readiness.monitor.parts)}")
        if faults := readiness.obstacles(part):
            listed = [{"rule": each.rule, "cause": each.cause, "next_step": each.next_step} for each in faults]
            return JSONResponse({"status": "not ready", "faults": listed}, 503)
        return JSONResponse({"status": "ready"})

    return routes
