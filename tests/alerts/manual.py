"""The two pages about alerts."""

import re

from tests.support.services import ROOT

ALERTS_PAGE, RECEIVERS_PAGE = ((ROOT / "docs" / name).read_text() for name in ("alerts.md", "receivers.md"))


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page, re.DOTALL)
