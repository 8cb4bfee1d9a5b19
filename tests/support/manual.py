"""The manual's pages, and the examples in them."""

import re

from tests.support.services import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def blocks(text, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert found, f"no {language} example"
    return found


ALERTS_PAGE, RULES_PAGE, RECEIVERS_PAGE = page("alerts.md"), page("rules.md"), page("receivers.md")
LIMITER_PAGES = page("policies.md") + page("integration.md") + page("proxies.md")

# What a reader has before the manual's lines are added to it.
SLOWAPI_SHOP = """
from fastapi import FastAPI, Request
from slowapi import Limiter, _rate_limit_exceeded_handler
from slowapi.errors import RateLimitExceeded
from slowapi.util import get_remote_address

app = FastAPI()
app.state.limiter = limiter = Limiter(key_func=get_remote_address)
app.add_exception_handler(RateLimitExceeded, _rate_limit_exceeded_handler)

@app.post("/login")
@limiter.limit("10/hour")
def login(request: Request):
    return "welcome"

"""
