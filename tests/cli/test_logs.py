import gzip
import io
import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import command
from tests.support.events import rejection
from tests.support.logs import IP, START, access, caddy, envoy, error, text, traefik, write
from tests.support.manual import page
from tests.support.pipeline import TOKENS, api, run
from tests.support.services import THROTTLEWATCH, Process, free_port, wait_for
from tests.support.variants import long
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.cli import log_reports
from throttlewatch.cli.logs import import_, replay
from throttlewatch.events import encode_lines
from throttlewatch.ingest.logs import ordering, read_ahead
from throttlewatch.ingest.logs.formats import FORMATS
from throttlewatch.ingest.logs.reader import LogReader
from throttlewatch.replay import storing as replay_store
from throttlewatch.replay.simulation import simulate

POLICY = "policies: {{all: {{algorithm: fixed_window, limit: {}/minute, key: ip}}}}"
PAGE = page("importing.md")


@pytest.fixture(autouse=True)
def _in_a_directory_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, limit in ("limits", 10), ("strict", 1):
        Path(f"{name}.yaml").write_text(POLICY.format(limit))


def sql(query):
    with EventStore(Path("throttlewatch-data")) as store:
        return list(map(list, store.query(query)))


def test_a_real_access_log_gives_the_known_values(access_log):
    for _ in range(2):
        assert "4,775 requests, 1,722 refused" in run("replay", access_log, "--policy", "limits.yaml").stdout
    assert sql("SELECT sum(requests), sum(rejected) FROM traffic") == [[4775, 1722]]
    by_address = sql("SELECT ip, count() AS refused FROM rejections GROUP BY ip ORDER BY refused DESC")
    assert (sum(count for _, count in by_address), len(by_address), by_address[0][1]) == (1722, 30, 303)

    alerts = json.loads(command("alerts", "backtest", "--format", "json").stdout)
    [sustained] = [alert for alert in alerts if alert["rule"] == "sustained-429-rate"]
    assert sustained["fired_at"] == "2025-01-29T12:10:00Z"
    assert len({alert["labels"]["client"] for alert in alerts if alert["rule"] == "client-throttles"}) == 6

    port = free_port()
    with Process([*THROTTLEWATCH, "serve", "--port", port], "serve.log", port=port, env=TOKENS):
        day = {"from": "2025-01-29T00:00:00Z", "to": "2025-01-30T00:00:00Z"}
        with api(f"http://127.0.0.1:{port}") as client:
            panels = (client.get(f"/panels/{name}", params=day) for name in ("summary", "offenders"))
            page = "".join(panel.raise_for_status().text for panel in panels)
    assert all(value in page for value in ("4,775", "1,722", "303", by_address[0][0]))


def test_a_real_access_log_is_imported_whole(access_log):
    result = command("import", access_log)
    assert (result.stderr, sql("SELECT sum(requests) FROM traffic")) == ("", [[4775]])


@pytest.mark.long
def test_replacing_a_log_twice_on_replicated_tables_keeps_the_ledger_whole(server_store, monkeypatch):
    monkeypatch.setenv("THROTTLEWATCH_CLICKHOUSE", server_store.url)
    log = write(Path("access.log"), [access(0, 429), access(1)])
    for options in [], ["--replace"], ["--replace"]:
        assert "2 new requests" in command("import", log, *options).stdout
        assert server_store.query("SELECT count(), (SELECT count() FROM rejections) FROM log_pieces") == [(1, 1)]


def test_import_takes_logs_and_event_files_together_and_goes_on_past_a_bad_one():
    Path("events.jsonl.gz").write_bytes(gzip.compress(b"cut off\n" + encode_lines([rejection()])))
    write(Path("error.log"), [error(0)])
    write(Path("notes.txt"), ["\x1b[2Jnothing here"])
    lines = gzip.compress(text([access(0, 503), "noise", access(1)]).encode())
    files = "absent.log", "notes.txt", "error.log", "events.jsonl.gz", "-"
    result = command("import", *files, "--timezone", "utc", input=lines, status=1)
    for said in ("1 event stored", "standard input (combined): 2 new requests", "read as UTC", "counted once"):
        assert said in result.stdout
    for said in ("cannot read absent.log", "notes.txt has no readable line", "input: line 2:", "events.jsonl.gz:1:"):
        assert said in result.stderr
    assert "Status 503" not in result.stdout
    assert sql("SELECT status, origin FROM rejections WHERE service = 'web'") == [[503, "import"]]
    assert "holds real events" in command("replay", "-", "--policy", "limits.yaml", input=lines, status=1).stderr


@pytest.mark.long
def test_more_files_than_can_be_open_at_once_are_all_read():
    files = [write(Path(f"{number}.log"), [error(what="delaying request")]) for number in range(300)]
    limited = ["sh", "-c", 'ulimit -n 256; exec "$@"', "sh", *THROTTLEWATCH, "import", *files]
    done = subprocess.run(limited, capture_output=True, text=True, check=True)
    assert done.stdout.count("0 new refusals") == 300


@pytest.mark.long
def test_an_error_log_from_another_time_zone_is_pointed_out_and_can_be_put_right():
    write(Path("access.log"), [access(0, 429)])
    write(Path("error.log"), [error(9 * 3600)])
    done = run("import", "access.log", "error.log", env={**os.environ, "TZ": "UTC"})
    assert "read as local time (UTC)" in done.stdout
    assert "the same requests at other times" in done.stdout
    command("import", "error.log", "--replace", "--timezone", "Asia/Tokyo")
    assert sql("SELECT policy FROM rejections") == [["login"]]


@pytest.mark.parametrize(
    ("name", "line"), [("envoy", envoy()), *long(("caddy", caddy())), *long(("traefik", traefik()))]
)
def test_a_gateways_log_is_replayed(name, line):
    log = write(Path("log.gz"), [line] * 12)
    for options in [], ["--format", name.upper()]:
        said = command("replay", log, "--policy", "limits.yaml", *options).stdout
        assert f"({name}): 12 requests, 2 refused" in said
    assert sql("SELECT client, path FROM rejections") == [[IP, "/api/7"]] * 2


def test_a_replay_puts_each_caller_on_its_plan():
    Path("plans.yaml").write_text("policies:\n  p: {limit: 1/hour, plans: {pro: 3/hour}}")
    Path("plans.csv").write_bytes(f"\ufeffcustomer,plan\r\n\r\n::ffff:{IP}, Pro\r\n".encode())
    lines, arguments = text([access(0), access(0, ip="192.0.2.1")] * 5), ("replay", "-", "--policy", "plans.yaml")
    said = command(*arguments, "--plans", "plans.csv", "--plan", "free", input=lines).stdout
    assert [" ".join(line.split()) for line in said.splitlines()[-2:]] == ["pro 5 2 1", "free (not listed) 5 4 1"]
    assert sql("SELECT plan, peaks FROM demand ORDER BY plan") == [["", [5]], ["pro", [5]]]
    assert "line 1 must be" in command(*arguments, "--plans", "plans.yaml", input=lines, status=1).stderr


def test_a_terminal_shows_progress_through_the_file_as_it_is_on_disk(monkeypatch):
    log, terminal = write(Path("log.gz"), [access()] * 100), io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr(log_reports, "_BAR_DELAY_SECONDS", 0)
    with log_reports.progress_bar([log]) as bar:
        list(LogReader(log).requests(bar.update))
    assert bar.n == bar.total == log.stat().st_size
    assert "Reading" in terminal.getvalue()


def test_a_comparison_says_who_and_stores_nothing():
    lines = text([access(0)] * 3 + [access(0, ip="192.0.2.1")])
    arguments = "replay", "-", "--policy", "limits.yaml", "--compare", "strict.yaml"
    assert "Refused only under B: 2 requests of 1 client." in command(*arguments, input=lines).stdout
    assert json.loads(command(*arguments, "--output", "json", input=lines).stdout) == [
        {"client": IP, "only_first": 0, "only_second": 2, "both": 0}
    ]
    assert f'"{IP}",0,2,0' in command(*arguments, "--output", "csv", input=lines).stdout
    assert not Path("throttlewatch-data").exists()


def test_a_time_in_the_repeated_hour_that_the_log_does_not_settle_is_pointed_out():
    write(Path("error.log"), [error().replace("2026/03/02 10:00", "2026/10/25 02:30")])
    assert "summer time" in command("import", "error.log", "--timezone", "Europe/Berlin").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("import access.log --format envoy", "no readable line as envoy"),
        ("import access.log --timezone Mars/Olympus", "is not a time zone"),
        ("import access.log --to ftp://a.example", "--to"),
        ("import access.log --to 127.0.0.1:8429", "--to"),
        ("import absent.log --follow", "cannot read absent.log"),
        ("replay access.log --policy absent.yaml", "absent.yaml"),
        ("replay . --policy limits.yaml", "cannot read ."),
    ],
)
def test_a_mistake_is_named(arguments, message):
    write(Path("access.log"), [access()])
    assert message in command(*arguments.split(), status=1).stderr


def test_the_page_has_every_option_and_format():
    options = [option for each in (import_, replay) for option in each.params if option.param_type_name == "option"]
    for name in (*(option.opts[0] for option in options), *FORMATS):
        assert f"`{name}" in PAGE


def test_the_pages_examples_run():
    write(Path("access.log"), [access(0, 429)] * 2)
    write(Path("access.log.2.gz"), [access(-9)])
    write(Path("error.log"), [error(0)])
    write(Path("app.json"), [json.dumps({"at": START, "peer": {"ip": IP}, "http": {"url": "/", "code": 429}})])
    examples = re.findall(r"^throttlewatch (.+)", PAGE.replace("/var/log/nginx/", ""), re.MULTILINE)
    assert len(examples) >= 5
    for arguments in map(shlex.split, examples):
        if "--follow" in arguments:
            with Process([*THROTTLEWATCH, *arguments], "follow.out") as follower:
                wait_for(lambda: "Following access.log, error.log" in follower.output(), "the follower to start")
                assert follower.stop() == 0
        else:
            assert "refused" in command(*arguments).stdout
    assert sql("SELECT sum(requests), sum(rejected) FROM traffic") == [[4, 3]]


@pytest.mark.long
@pytest.mark.parametrize("last_second", [*long(40_000), 0], ids=["in order", "far out of order"])
def test_a_long_log_that_is_read_ahead_gives_what_a_whole_sort_does(monkeypatch, last_second):
    lines = [access(n // 4 - n % 3, ip=f"192.0.2.{n % 20}") for n in range(8, ordering.SLACK_ENTRIES + 20_000)]
    write(Path("long.log"), [*lines, "nonsense", access(last_second)])
    results = []
    for least_bytes in (2**40, 0):
        monkeypatch.setattr(read_ahead, "LEAST_BYTES", least_bytes)
        result = command("replay", "long.log", "--policy", "limits.yaml")
        assert f"line {len(lines) + 1}: expected ADDRESS" in result.stderr
        assert sql("SELECT sum(requests) FROM traffic") == [[len(lines) + 1]]
        results.append([result.stdout.splitlines()[:2], sql("SELECT count(), sum(cityHash64(ts, ip)) FROM rejections")])
    assert "It replaces an earlier replay" in result.stdout
    assert results[0] == results[1]
    assert results[0][1][0][0] > 1000


def test_sigterm_undoes_a_replay(monkeypatch):
    def simulate_until_terminated(batches, config, sink, source, plans):
        simulate(batches, config, sink, source)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(replay_store, "simulate", simulate_until_terminated)
    command("replay", write(Path("a.log"), [access()] * 20), "--policy", "limits.yaml", status=1)
    assert sql("SELECT (SELECT count() FROM rejections), (SELECT count() FROM snapshots)") == [[0, 0]]


@pytest.mark.parametrize("arguments", [["sql", "SELECT count() FROM rejections"], ["alerts", "backtest"], ["advise"]])
def test_reading_where_there_is_no_store_says_so_and_creates_none(arguments):
    assert "there is no store in typo" in command(*arguments, "--data", "typo").stderr
    assert not Path("typo").exists()
