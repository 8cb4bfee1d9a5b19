"""What a process loads, and whether docs/architecture.md describes the tree. import-linter holds the layers."""

import re
import tomllib
from collections import Counter
from graphlib import TopologicalSorter

import grimp
import pytest

from tests.support.manual import page
from tests.support.pipeline import TOKENS, api
from tests.support.services import ROOT, THROTTLEWATCH, Process, free_port

SOURCE = ROOT / "throttlewatch"
ARCHITECTURE = page("architecture.md")


@pytest.mark.long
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


def test_no_modules_import_each_other_even_for_types_or_inside_a_function():
    graph = grimp.build_graph("throttlewatch", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_the_architecture_lists_the_layers_in_the_order_that_import_linter_holds():
    [layers] = [
        contract["layers"]
        for contract in tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]["contracts"]
        if contract.get("containers") == ["throttlewatch"]
    ]
    table = ARCHITECTURE.partition("## Packages")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)(?:/|\.py)`", table, re.MULTILINE) == re.findall(r"\w+", " ".join(layers))


def test_every_folder_says_what_it_holds_and_the_architecture_names_only_files_that_exist():
    named = set(re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", ARCHITECTURE))
    assert [path for path in SOURCE.glob("*/**/__init__.py") if not path.read_text("utf-8").startswith('"""')] == []
    assert sorted(name for name in named if not (SOURCE / name).exists()) == []


def test_no_two_migrations_have_the_same_number():
    for folder in ("analytics/engine/migrations", "state/migrations"):
        numbers = sorted(int(path.name[:4]) for path in (SOURCE / folder).glob("[0-9]*"))
        assert numbers == list(range(1, len(numbers) + 1)), folder


def test_each_class_has_a_name_of_its_own_but_the_two_middlewares():
    texts = (path.read_text("utf-8") for path in SOURCE.rglob("*.py"))
    names = Counter(name for text in texts for name in re.findall(r"^class ([A-Z]\w*)", text, re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == ["RateLimitMiddleware"]
