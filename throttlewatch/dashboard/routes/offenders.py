"""Offenders: the lists, one in detail, and their exports."""

from typing import Any, get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from throttlewatch.analytics.queries.name_forms import other_forms
from throttlewatch.analytics.queries.pages import offenders, ranking
from throttlewatch.analytics.queries.pages.ranking import Caller
from throttlewatch.analytics.user_sql.export import to_csv
from throttlewatch.dashboard.view import CurrentView, View
from throttlewatch.dashboard.web import CurrentStore, Limit, download, page, panel, render
from throttlewatch.overrides.assessment import SEVERAL, Subject, assess
from throttlewatch.times import SECOND_MS

DEFAULT_LIMIT = 25

router = APIRouter()
page(router, "/offenders", "offenders.html")


def _kind(view: View) -> Caller | None:
    return next((kind for kind in get_args(Caller) if kind in view.query), None)


@router.get("/offender")
def offender(request: Request, view: CurrentView) -> Response:
    kind = _kind(view)
    return render(request, "offender.html", view, kind=kind) if kind else RedirectResponse(view.link("/offenders"))


@panel(router, "offenders")
def top(view: CurrentView, store: CurrentStore, by: Caller = "client", limit: Limit = DEFAULT_LIMIT) -> dict[str, Any]:
    return ranking.top(store, view.scope, by, limit)


@panel(router, "addresses")
def addresses(view: CurrentView, store: CurrentStore, limit: Limit = DEFAULT_LIMIT) -> dict[str, Any]:
    found = ranking.top_of_each(store, view.scope, ["ip", "network"], limit)
    return {"ip": found["ip"], "network": found["network"]}


@panel(router, "profile")
def profile(view: CurrentView, store: CurrentStore) -> dict[str, Any]:
    found = offenders.profile(store, view.scope) | {"other_spellings": other_forms(store, view.scope)}
    if not (by := _kind(view)):
        return found | {"waits": 0, "early": 0, "verdict": "unknown", "assessment": None}
    subject = Subject(by, view.scope.filters[by], view.scope.start * SECOND_MS, view.scope.end * SECOND_MS)
    one = assess(store, [subject], hindsight_ms=round(view.now * SECOND_MS))[subject]
    retrying = {True: "hammers", False: "honours", None: "mixed" if one.pace.waits >= SEVERAL else "unknown"}
    return found | {
        "waits": one.pace.waits,
        "early": one.pace.early,
        "verdict": retrying[one.pace.ignores_retry_after],
        "assessment": {"verdict": one.verdict, "title": one.title, "reason": one.reason, "name": one.name},
    }


@panel(router, "facet")
def facet(view: CurrentView, store: CurrentStore, by: offenders.Facet, limit: Limit = 8) -> dict[str, Any]:
    return {"by": by, **offenders.facet(store, view.scope, by, limit)}


@router.get("/api/offenders.csv")
def as_csv(view: CurrentView, store: CurrentStore, by: Caller = "client", limit: Limit = DEFAULT_LIMIT) -> Response:
    rows = ranking.top(store, view.scope, by, limit, trends=False)["rows"]
    cells = ((row["name"], row["rejections"], row["log_only"]) for row in rows)
    return download(to_csv([by, "rejections", "log_only"], cells), "offenders.csv", "text/csv")
