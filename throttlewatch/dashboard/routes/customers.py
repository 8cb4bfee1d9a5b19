"""Customers by the share of their quota that they have used, and the search for any caller."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Request, Response

from throttlewatch.advice.quotas import NEAR, QuotaList, list_quotas, period_in_words
from throttlewatch.analytics.queries.customers import MOST_LISTED, find
from throttlewatch.analytics.queries.pages.scope import utc_datetime
from throttlewatch.analytics.user_sql.export import to_csv
from throttlewatch.dashboard.routes.tuning import to_latest_week
from throttlewatch.dashboard.view import CurrentView, caller_filter
from throttlewatch.dashboard.web import CurrentOverrideApi, CurrentStore, Limit, Page, download, panel, render
from throttlewatch.text import fold

_MOST_OVERRIDES = 1000
_COLUMNS = "customer service policy plan used limit unit period share per_day runs_out refused last_seen"

router = APIRouter()


@router.get("/customers")
def frame(request: Request, view: CurrentView, store: CurrentStore) -> Response:
    return render(request, "customers.html", view) if view.names_a_range else to_latest_week("/customers", view, store)


async def _listing(
    view: CurrentView, store: CurrentStore, plan: str = "", show: Literal["all", "near", "running-out"] = "all"
) -> partial[QuotaList]:
    """As of the range's end."""
    filters, is_now = view.scope.filters, view.scope.end > view.now
    return partial(
        list_quotas,
        store,
        utc_datetime(view.now if is_now else view.scope.end - 1),
        is_now=is_now,
        service=filters.get("service", ""),
        policy=filters.get("policy", ""),
        text=filters.get("q", ""),
        plan=plan,
        least_share=NEAR if show == "near" else None,
        running_out=show == "running-out",
    )


Listing = Annotated[partial[QuotaList], Depends(_listing)]


@panel(router, "quotas")
def quotas(listing: Listing, number: Page = 1, limit: Limit = 50) -> dict[str, Any]:
    return vars(listing(limit=limit, offset=(number - 1) * limit, trends=True)) | {"page": number, "limit": limit}


@router.get("/api/quotas.csv")
def as_csv(listing: Listing) -> Response:
    rows = (
        (
            *(one.customer, one.service, one.policy, one.plan, one.used, one.limit, one.unit or "requests"),
            *(period_in_words(one.period), one.share and round(one.share, 4), one.per_day),
            *(one.runs_out and one.runs_out.date().isoformat(), one.refused, f"{one.last_seen:%FT%TZ}"),
        )
        for one in listing().rows
    )
    return download(to_csv(_COLUMNS.split(), rows), "quotas.csv", "text/csv")


@panel(router, "customers")
def matches(view: CurrentView, store: CurrentStore, api: CurrentOverrideApi) -> dict[str, Any]:
    typed = view.scope.filters.get("q", "")
    text, names = caller_filter(typed).get("ip", typed), set()
    if text:
        subjects = (
            name
            for override in api.listed(past=None, limit=_MOST_OVERRIDES, text=text)[0]
            for name in override.subject.values()
        )
        names = find(store, view.scope, text) | {name for name in subjects if fold(text) in fold(name)}
        names |= {text} if names and "ip" in caller_filter(text) and "/" in text else set()
    nearest = sorted(names, key=lambda name: (name != text, len(name), name))
    return {"text": text, "names": nearest[:MOST_LISTED], "has_more": len(nearest) > MOST_LISTED}
