"""Any customer, refused or not: the search for one, and their page."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from throttlewatch.advice.customer import Customer
from throttlewatch.analytics.queries.customers import MOST_LISTED, CustomerQueries, find
from throttlewatch.dashboard.annotations import read_annotations
from throttlewatch.dashboard.routes.overrides import override_rows
from throttlewatch.dashboard.routes.tuning import to_latest_week
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import CurrentOverrideApi, CurrentStore, panel, render
from throttlewatch.overrides.requests import read_network
from throttlewatch.text import fold

_MOST_OVERRIDES, _MOST_SHOWN = 1000, 10

router = APIRouter()


async def _name(view: CurrentView) -> str:
    if "client" not in view.query:
        raise HTTPException(400, "`client` must name a customer")
    return view.query["client"]


Name = Annotated[str, Depends(_name)]


@router.get("/customers")
def search(request: Request, view: CurrentView, store: CurrentStore) -> Response:
    return render(request, "customers.html", view) if view.names_a_range else to_latest_week("/customers", view, store)


@router.get("/customer")
def frame(request: Request, view: CurrentView, store: CurrentStore) -> Response:
    if "client" not in view.query:
        return RedirectResponse(view.link("/customers"))
    if not view.names_a_range:
        return to_latest_week("/customer", view, store)
    name = view.query["client"]
    return render(request, "customer.html", view, subject={"ip" if read_network(name) else "client": name})


@panel(router, "customers")
def matches(view: CurrentView, store: CurrentStore, api: CurrentOverrideApi) -> dict[str, Any]:
    text = view.scope.filters.get("q", "")
    names = set()
    if text:
        subjects = (
            name
            for override in api.listed(past=None, limit=_MOST_OVERRIDES, text=text)[0]
            for name in override.subject.values()
        )
        names = find(store, view.scope, text) | {name for name in subjects if fold(text) in fold(name)}
    nearest = sorted(names, key=lambda name: (name != text, len(name), name))
    return {"text": text, "names": nearest[:MOST_LISTED], "has_more": len(nearest) > MOST_LISTED}


@panel(router, "customer-overrides")
def overrides(view: CurrentView, store: CurrentStore, api: CurrentOverrideApi, name: Name) -> dict[str, Any]:
    found = [each for each in Customer(store, api, view.scope, name).overrides if each.expires_at > api.now()]
    return {"count": len(found), "limit": _MOST_SHOWN, "rows": override_rows(api, found[:_MOST_SHOWN])}


@panel(router, "customer-refusals")
def refusals(view: CurrentView, store: CurrentStore, api: CurrentOverrideApi, name: Name) -> dict[str, Any]:
    return {"rows": Customer(store, api, view.scope, name).refusals(view.zone)}


@panel(router, "customer-keys")
def api_keys(view: CurrentView, store: CurrentStore, name: Name) -> dict[str, Any]:
    return {"rows": CustomerQueries(store, view.scope, name).api_keys()}


@panel(router, "customer-limits")
def limits(view: CurrentView, store: CurrentStore, api: CurrentOverrideApi, name: Name) -> dict[str, Any]:
    customer = Customer(store, api, view.scope, name)
    return customer.limits() | {"changes": read_annotations(store, api, view.scope, customer.overrides)}
