"""What a process loads, and whether docs/architecture.md describes the tree. import-linter holds the layers."""

import re

from tests.support.pipeline import TOKENS, api
from tests.support.services import THROTTLEWATCH, Process, free_port


def test_an_ingest_process_imports_neither_the_dashboard_nor_the_scheduler(tmp_path):
    port, environment = free_port(), TOKENS | {"PYTHONPROFILEIMPORTTIME": "1"}
    command = [*THROTTLEWATCH, "serve", "--only", "ingest", "--port", port]
    with Process(command, tmp_path / "log", port=port, env=environment, cwd=tmp_path) as server:
        with api(f"http://127.0.0.1:{port}", TOKENS["THROTTLEWATCH_ADMIN_TOKEN"]) as client:
            answers = [client.post("/api/events"), client.get("/metrics"), client.get("/"), client.get("/login")]
        assert [answer.status_code for answer in answers] == [200, 200, 404, 404]
        imported = set(re.findall(r"^import time:.*\| +(\S+)$", server.output(), re.MULTILINE))
    assert "throttlewatch.ingest.intake" in imported
    unwanted = ("throttlewatch.dashboard", "throttlewatch.alerts.service", "jinja2", "plotly", "apprise")
    assert [name for name in imported if name.startswith(unwanted)] == []
