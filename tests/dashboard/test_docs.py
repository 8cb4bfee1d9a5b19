import re

from fastapi.openapi.utils import get_openapi

from tests.support.attack import attack
from tests.support.manual import page
from throttlewatch.analytics.queries.pages.scope import FILTERS
from throttlewatch.overrides.settings import OverrideSettings

PAGE = page("dashboard.md") + page("api.md")


def test_every_endpoint_parameter_and_setting_is_documented(site):
    names = {*FILTERS, *OverrideSettings.model_fields}
    for path, methods in get_openapi(title="routes", version="1", routes=site.app.routes)["paths"].items():
        for method, operation in methods.items() if path.startswith("/api/") else []:
            names.add(path.removeprefix("/api/panels/") if "/panels/" in path else f"{method.upper()} {path}")
            names.update(parameter["name"] for parameter in operation.get("parameters", []))
    assert [name for name in names if f"`{name}`" not in PAGE] == []


def test_the_examples_run(site):
    site.write(attack())
    site.evaluate()
    examples = re.findall(
        r"^curl -H \"\$AUTH\" '?http://127.0.0.1:8429([^' \n]+)'?(?: \\\n\s+-d '(.*)')?", PAGE, re.MULTILINE
    )
    assert len(examples) == PAGE.count("\ncurl ") > 2
    for path, body in examples:
        assert site.admin.request("POST" if body else "GET", path, content=body).is_success, path
