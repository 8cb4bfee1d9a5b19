"""The People page and its API, for admins: named tokens, and who is logged in."""

from typing import Any, Literal

import msgspec
from fastapi import APIRouter, Request, Response

from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import ADMIN_ONLY, Admin, RawBody, json_response, panel, render
from throttlewatch.ingest.bodies import decode_body
from throttlewatch.server.people import credentials
from throttlewatch.server.people.sessions import Sessions
from throttlewatch.server.people.settings import Oidc
from throttlewatch.state.tables import tokens


class NewToken(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    role: Literal["viewer", "responder", "admin"]
    duration: str | None = None


def router(sessions: Sessions, oidc: Oidc | None) -> APIRouter:
    routes = APIRouter(dependencies=ADMIN_ONLY)

    @routes.get("/people")
    def people(request: Request, view: CurrentView) -> Response:
        return render(request, "people.html", view, oidc=oidc)

    @panel(routes, "tokens")
    def working_tokens() -> dict[str, Any]:
        with sessions.state.reading() as db:
            return {"rows": [token for token in tokens.everything(db) if token.works(sessions.now())]}

    @panel(routes, "sessions")
    def live_sessions() -> dict[str, Any]:
        shown = ("id", "name", "role", "via", "address", "created_at", "expires_at")
        return {"rows": [{name: getattr(session, name) for name in shown} for session in sessions.live()]}

    @routes.get("/api/tokens")
    def list_tokens() -> Response:
        return json_response(working_tokens()["rows"])

    @routes.post("/api/tokens")
    def create_token(actor: Admin, body: RawBody) -> Response:
        asked = decode_body(body, NewToken)
        with sessions.state.writing() as db:
            token, secret = credentials.create_token(db, sessions.now(), actor, asked.name, asked.role, asked.duration)
        return json_response(vars(token) | {"token": secret}, 201)

    @routes.delete("/api/tokens/{id:path}")
    def revoke_token(actor: Admin, id: str) -> Response:
        with sessions.state.writing() as db:
            credentials.revoke_token(db, sessions.now(), actor, id)
        return Response(status_code=204)

    @routes.get("/api/sessions")
    def list_sessions() -> Response:
        return json_response(live_sessions()["rows"])

    @routes.delete("/api/sessions/{id}")
    def end_session(actor: Admin, id: str) -> Response:
        sessions.end(id, actor)
        return Response(status_code=204)

    return routes
