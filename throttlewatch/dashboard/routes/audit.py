"""The audit, for admins."""

from typing import Any, get_args

from fastapi import APIRouter, Request, Response

from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import ADMIN_ONLY, CurrentState, Limit, panel, render
from throttlewatch.state.people_records import AuditAction
from throttlewatch.state.tables import audit
from throttlewatch.times import SECOND_MS, to_time

router = APIRouter(dependencies=ADMIN_ONLY)


@router.get("/audit")
def audit_page(request: Request, view: CurrentView) -> Response:
    return render(request, "audit.html", view, actions=sorted(get_args(AuditAction)))


@panel(router, "audit")
def entries(
    view: CurrentView, state: CurrentState, actor: str = "", action: str = "", before: str = "", limit: Limit = 100
) -> dict[str, Any]:
    """Of all time, unless a range is given."""
    ends = (view.scope.start, view.scope.end)
    start, end = (to_time(time * SECOND_MS) if view.names_a_range else None for time in ends)
    actions, text = [action] if action else [], view.scope.filters.get("q", "")
    with state.reading() as db:
        found = audit.latest(
            db, limit + 1, start=start, end=end, actor=actor, actions=actions, text=text, before=before
        )
    rows = [entry.as_row() | {"sentence": entry.sentence} for entry in found[:limit]]
    return {"rows": rows, "older": found[limit - 1].id if len(found) > limit else None}
