"""The People page and its API, for admins: named tokens, and who is logged in."""

from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response

from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import ADMIN_ONLY, Admin, RawBody, from_app, json_response, panel, render
from throttlewatch.ingest.bodies import decode_body
from throttlewatch.server.people import credentials
from throttlewatch.server.people.sessions import Sessions
from throttlewatch.state.people_records import Role
from throttlewatch.state.tables import tokens

CurrentSessions = Annotated[Sessions, from_app("access.sessions")]
router = APIRouter(dependencies=ADMIN_ONLY)


class NewToken(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    role: Role
    duration: str | None = None
    service: str = ""


@router.get("/people")
def people(request: Request, view: CurrentView) -> Response:
    return render(request, "people.html", view, oidc=request.app.state.settings.oidc)


@panel(router, "tokens")
def working_tokens(sessions: CurrentSessions) -> dict[str, Any]:
    with sessions.state.reading() as db:
        return {"rows": [token for token in tokens.everything(db) if token.works(sessions.now())]}


@panel(router, "sessions")
def live_sessions(sessions: CurrentSessions) -> dict[str, Any]:
    shown = ("id", "name", "role", "via", "address", "created_at", "expires_at")
    return {"rows": [{name: getattr(session, name) for name in shown} for session in sessions.live()]}


@router.get("/api/tokens")
def list_tokens(sessions: CurrentSessions) -> Response:
    return json_response(working_tokens(sessions)["rows"])


@router.post("/api/tokens")
def create_token(actor: Admin, sessions: CurrentSessions, body: RawBody) -> Response:
    asked = decode_body(body, NewToken)
    with sessions.state.writing() as db:
        token, secret = credentials.create_token(db, sessions.now(), actor, **msgspec.structs.asdict(asked))
    return json_response(vars(token) | {"token": secret}, 201)


@router.delete("/api/tokens/{id:path}")
def revoke_token(actor: Admin, sessions: CurrentSessions, id: str) -> Response:
    with sessions.state.writing() as db:
        credentials.revoke_token(db, sessions.now(), actor, id)
    return Response(status_code=204)


@router.get("/api/sessions")
def list_sessions(sessions: CurrentSessions) -> Response:
    return json_response(live_sessions(sessions)["rows"])


@router.delete("/api/sessions/{id}")
def end_session(actor: Admin, sessions: CurrentSessions, id: str) -> Response:
    sessions.end(id, actor)
    return Response(status_code=204)
