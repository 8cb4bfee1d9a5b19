"""The manual's pages, and the examples in them."""

import re

from tests.support.services import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def blocks(text, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert found, f"no {language} example"
    return found


ALERTS_PAGE, RECEIVERS_PAGE = page("alerts.md"), page("receivers.md")
LIMITER_PAGES = page("policies.md") + page("integration.md")
