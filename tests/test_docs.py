"""The README and the pages that no one part owns. Each part's tests check its own page."""

import re
import shlex
import subprocess
import sys

import click
import httpx
import pytest
from click.testing import CliRunner

from tests.support.manual import SLOWAPI_SHOP, blocks
from tests.support.pipeline import TOKENS, api, rows, run
from tests.support.services import ROOT, THROTTLEWATCH, Process, free_port, require, wait_for
from throttlewatch.analytics.user_sql.guard import TABLES, run_query
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.cli.main import main
from throttlewatch.events import Rejection, Snapshot
from throttlewatch.server.settings import Settings, load_settings

PAGES = {path: path.read_text("utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}
MANUAL = "\n".join(PAGES.values())


def commands(group=main):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield name, command
        if isinstance(command, click.Group):
            yield from ((f"{name} {below}", each) for below, each in commands(command))


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page], flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = (page.parent / target).resolve() if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[path], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    pages = [page.relative_to(ROOT) for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"({page})" not in PAGES[ROOT / "README.md"]] == []


def test_every_setting_variable_command_and_option_is_in_the_manual():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "throttlewatch").rglob("*.py"))
    wanted = {f"`{name}`" for name in Settings.model_fields}
    wanted |= set(re.findall(r"THROTTLEWATCH_[A-Z]+(?:_[A-Z]+)*", source))
    for name, command in commands():
        wanted.add(f"throttlewatch {name}")
        wanted |= {max(option.opts, key=len) for option in command.params if isinstance(option, click.Option)}
    assert sorted(name for name in wanted if name not in MANUAL) == []


def test_every_command_shown_has_options_that_exist():
    shown = re.findall(r"^(?:\$ )?throttlewatch ([^#|>\n]*)", MANUAL, re.MULTILINE)
    assert len(shown) > 10
    for line in shown:
        assert CliRunner().invoke(main, [*shlex.split(line.rstrip("\\")), "--help"]).exit_code == 0, line


def test_the_settings_example_loads(tmp_path):
    [example] = blocks(PAGES[ROOT / "docs/deployment.md"], "yaml")
    (tmp_path / "throttlewatch.yaml").write_text(example)
    assert list(load_settings(tmp_path / "throttlewatch.yaml").receivers) == ["soc"]


def test_the_event_and_sql_examples_run_and_every_field_is_described(store):
    page = PAGES[ROOT / "docs/events-and-sql.md"]
    EventWriter(store).write_lines("".join(blocks(page, "json")).encode(), "import", "the manual")
    assert store.query("SELECT (SELECT count() FROM rejections), (SELECT count() FROM snapshots)") == [(1, 1)]
    queries = blocks(PAGES[ROOT / "docs/how-to/query.md"], "sql")
    assert [bool(run_query(store, query).columns) for query in queries] == [True, True, True]
    names = {*TABLES, *Rejection.__struct_fields__, *Snapshot.__struct_fields__}
    assert [name for name in names if f"`{name}`" not in page] == []


def test_the_readme_takes_a_refusal_from_an_application_to_sql(tmp_path):
    port, app_port = free_port(), free_port()
    [application], [policies] = blocks(PAGES[ROOT / "README.md"], "python"), blocks(PAGES[ROOT / "README.md"], "yaml")
    (tmp_path / "shop.py").write_text(SLOWAPI_SHOP + application)
    (tmp_path / "limits.yaml").write_text(policies.replace(":8429", f":{port}"))
    [query] = re.findall(r'^throttlewatch sql "(.*)"', PAGES[ROOT / "README.md"], re.MULTILINE)
    with Process([*THROTTLEWATCH, "serve", "--port", port], tmp_path / "serve.log", cwd=tmp_path) as server:
        [export] = wait_for(lambda: re.findall(r"export .*", server.output()), "the greeting")
        command = ["sh", "-c", f"{export}; exec {shlex.quote(sys.executable)} -m uvicorn shop:app --port {app_port}"]
        with Process(command, tmp_path / "shop.log", port=app_port, cwd=tmp_path) as shop:
            statuses = [httpx.post(f"http://127.0.0.1:{app_port}/login").status_code for _ in range(13)]
            shop.stop()
        assert statuses.count(429) == 3
        assert run("sql", query, cwd=tmp_path).stdout.split()[-2:] == ["127.0.0.1", "3"]


def test_the_tls_proxy_gives_a_secure_cookie_and_passes_queries(tmp_path):
    port, tls_port = free_port(), free_port()
    [server] = blocks(PAGES[ROOT / "docs/security.md"], "nginx")
    server = server.replace("listen 443", f"listen 127.0.0.1:{tls_port}").replace(":8429", f":{port}")
    folders = "".join(f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid nginx.pid; events {{}} http {{ access_log off; {folders} {server} }}"
    )
    certificate = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout throttlewatch.key -out throttlewatch.pem"
    subprocess.run([require("openssl"), *certificate.split()], cwd=tmp_path, check=True, capture_output=True)
    nginx = [require("nginx", "nginx-light"), "-p", tmp_path, "-c", tmp_path / "nginx.conf", "-e", "stderr"]
    with (
        Process([*THROTTLEWATCH, "serve", "--port", port], tmp_path / "serve.log", port=port, env=TOKENS, cwd=tmp_path),
        Process(nginx, tmp_path / "nginx.log", port=tls_port),
        api(f"https://127.0.0.1:{tls_port}", verify=False) as client,
    ):
        assert rows(client, "SELECT count() FROM rejections") == [[0]]
        login = client.post("/login", data={"token": TOKENS["THROTTLEWATCH_VIEWER_TOKEN"]})
        assert "Secure" in login.headers["set-cookie"]
