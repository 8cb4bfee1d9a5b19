import gzip
import json
import time
from datetime import UTC

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.logs import (
    CLOUDFRONT,
    IP,
    START,
    access,
    alb,
    caddy,
    envoy,
    envoy_json,
    error,
    haproxy,
    nginx_json,
    pleasanter,
    records_of,
    text,
    traefik,
    write,
)
from throttlewatch.ingest.logs import ordering
from throttlewatch.ingest.logs.entries import Entry, LogError, Totals
from throttlewatch.ingest.logs.formats import FORMATS
from throttlewatch.ingest.logs.reader import LogReader
from throttlewatch.ingest.logs.times import TimeParser, time_zone

SAMPLES = {
    "combined": access(status=429),
    "nginx-error": error(),
    "envoy": envoy(),
    "caddy": caddy(),
    "traefik": traefik(),
    "pleasanter": pleasanter(),
    "haproxy": haproxy(),
    "nginx-json": nginx_json(),
    "envoy-json": envoy_json(),
    "alb": alb(),
    "cloudfront": "\t".join(CLOUDFRONT.values()),
}


def read(line):
    reader = LogReader("log", zone=UTC)
    records = records_of(reader, [line])
    assert reader.unreadable.first == []
    return records[0] if records else None


def requests(path, **options):
    reader = LogReader(path, **options)
    return reader, [entry for batch in reader.requests() for entry in batch]


def combined(request_line, rest='"-" "curl"'):
    return f'{IP} - - [02/Mar/2026:10:00:00 +0000] "{request_line}" 400 0 {rest}'.rstrip()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "prefix", ["", "Mar  2 10:00:00 web1 nginx[9]: ", "<187>1 2026-03-02T10:00:00Z web1 nginx 9 - - ", "  "]
)
def test_each_format_is_recognised_with_or_without_a_syslog_prefix(name, prefix):
    reader = LogReader("log", zone=UTC)
    [entry] = records_of(reader, ["a title", "", prefix + SAMPLES[name]])
    assert (reader.format.name, int(entry.epoch_seconds), entry.ip or entry.user) in (
        (name, START, IP),
        (name, START, "ann"),
    )
    assert [number for number, _ in reader.unreadable.first] == [1]


@pytest.mark.parametrize(
    ("request_line", "method", "path"),
    [
        ("GET /a?token=secret HTTP/1.1", "GET", "/a"),
        ("GET /caf%C3%A9/%6cogin HTTP/1.1", "GET", "/café/login"),
        (r"GET /caf\xC3\xA9 HTTP/1.1", "GET", "/café"),
        (r"GET /a\x22b HTTP/1.1", "GET", '/a"b'),
        (r"GET /a\" 429 0 \"b HTTP/1.1", "GET", '/a" 429 0 "b'),
        ("GET http://ann:secret@a.example/x?y HTTP/1.1", "GET", "/x"),
        ("GET http://a.example HTTP/1.1", "GET", "/"),
        ("GET /a#secret HTTP/1.1", "GET", "/a"),
        ("GET /old", "GET", "/old"),
        ("OPTIONS * HTTP/1.0", "OPTIONS", "*"),
        (r"\x16\x03\x01", "", ""),
        ("-", "", ""),
        ("", "", ""),
    ],
)
def test_any_request_line_is_a_request(request_line, method, path):
    entry = read(combined(request_line))
    assert (entry.method, entry.path, entry.status) == (method, path, 400)


def test_the_load_balancers_lines():
    entry = read(alb())
    assert (entry.epoch_seconds, entry.method, entry.path, entry.status) == (START + 0.25, "GET", "/api/7", 429)
    assert (entry.user_agent, entry.request_id) == ('curl/8.5 "x"', "Root=1-5-3")
    assert read(alb("2001:db8::1:443")).ip == read(alb("[2001:db8::1]:443")).ip == "2001:db8::1"
    assert read(alb(statuses="403 -")).status == 403
    assert read(alb(statuses="- -")).lacks_status
    assert read(alb(statuses="400 -", request="- http://shop.elb.example:80- -")).path == ""
    assert read(alb(statuses="200 200", request=r"GET http://a:80/\" 429 429 1 1 \"GET / HTTP/1.1")).status == 200


def test_cloudfronts_lines_follow_their_header_or_are_json():
    chosen = {"timestamp(ms)": f"{START:.0f}000"} | dict(reversed([*CLOUDFRONT.items()][2:]))
    lines = ["\t".join(CLOUDFRONT.values()), json.dumps(CLOUDFRONT), json.dumps(chosen | {"sc-status": 429})]
    for fields in (chosen, CLOUDFRONT):
        lines += ["#Version: 1.0", f"#Fields: {' '.join(fields)}", "\t".join(fields.values())]
    reader = LogReader("log")
    first, *others = records_of(reader, [*lines, lines[-1][:-30], "#Fields: date time", "2026-03-02\t10:00:00"])
    assert others == [first] * 4
    assert (first.epoch_seconds, first.ip, first.path, first.status) == (START, IP, "/café/7", 429)
    assert (first.user_agent, first.forwarded_for) == ('curl/8.5 "x"', "192.0.2.1, 192.0.2.2")
    assert reader.unreadable.first == [
        (10, "expected 23 fields, separated by tabs"),
        (12, "it has no field 'c-ip': add that to the distribution's log"),
    ]
    assert read(json.dumps(CLOUDFRONT | {"sc-status": "000"})).lacks_status


def test_the_variants_of_an_access_line():
    assert read(combined("GET / HTTP/1.1", "")).user_agent == ""
    assert read(combined("GET / HTTP/1.1", r'"-" "a \"b\" \\"')).user_agent == 'a "b" \\'
    assert read(combined("GET / HTTP/1.1", '"-" "a" "198.51.100.1"')).forwarded_for == "198.51.100.1"
    assert read(f"a.example:443 {access()}").ip == IP
    assert read(access(user="ann [x] lee")).user == "ann [x] lee"
    assert read(access(user="ann", status=401)).user == ""
    assert read(access().replace("10:00:00 +0000", "19:00:00 +0900")).epoch_seconds == START


@pytest.mark.parametrize(
    "address", ["::1", "2001:DB8::1", "fe80::1%eth0", "[2001:db8::1]:443", f"{IP}:5001", "db-1.example", "unix:"]
)
def test_an_address_may_be_written_in_any_of_the_servers_ways(address):
    assert read(access(ip=address)).ip == read(access(ip=f"192.0.2.9,{address}")).ip == address


@pytest.mark.parametrize(
    "line",
    [
        f"access.log:{access()}",
        access()[:-4] + access(1, 429),
        access().partition(' "-"')[0] + access(1, 429),
        traefik(level="info", time="2026-03-02T10:00:00Z").replace("DownstreamStatus", "Other"),
        nginx_json().replace("status", "other"),
    ],
)
def test_a_line_that_would_be_misread_is_counted_as_unreadable(line):
    reader = LogReader("log")
    assert (reader.read([line]), reader.unreadable.count) == ([], 1)


@pytest.mark.parametrize(
    ("what", "enforced"),
    [
        ("limiting requests, excess: 3.000", True),
        ("limiting requests, dry run, excess: 3.000", False),
        ("limiting connections", True),
        ("limiting connections, dry run,", False),
    ],
)
def test_nginx_refusals(what, enforced):
    entry = read(error(what=what, path='/x?a=", host: "b'))
    assert (entry.policy, entry.enforced, entry.ip, entry.method, entry.path) == ("login", enforced, IP, "POST", "/x")


def test_nginx_lines_that_are_no_refusal():
    assert read(error(what="delaying request, excess: 0.900,")) is None
    assert read(f'2026/03/02 10:00:00 [error] 9#9: *1 open() "/www/{error()}" failed') is None


@pytest.mark.parametrize(
    ("status", "flags", "refused"),
    [(429, "RL", True), (503, "UAEX,RL", True), (500, "RLSE", False), (429, "-", False), (0, "DC", False)],
)
@pytest.mark.parametrize("istio", ["", 'local_rate_limited - "-" '])
def test_envoy_refuses_with_the_flag_rl_alone(status, flags, refused, istio):
    entry = read(envoy(status, flags, f"192.0.2.9, {IP}", istio))
    assert (entry.refused, entry.status, entry.ip, entry.path, entry.request_id) == (
        (refused, status, IP, "/api/7", "req-1")
    )


@pytest.mark.parametrize(
    "line",
    [
        *(nginx_json(status=status) for status in (None, "", "-", "000", -1)),
        nginx_json().replace('"429"', "000"),
        envoy_json(response_code=None, response_flags="DC"),
        caddy(status=None),
        traefik(DownstreamStatus=None),
        access(status="-"),
        f'{access(status=0)} 1 "api@file" "-" 0ms',
    ],
)
def test_a_request_that_got_no_status_is_a_request(line):
    entry = read(line)
    assert (entry.ip, entry.status, bool(entry.refused)) == (IP, 0, False)


def test_a_nested_status_may_be_null_but_a_mistyped_key_is_named():
    reader = LogReader("log", fields={"status": "http.code"})
    lines = [nginx_json(http=http) for http in ({"code": None}, None, {"cdoe": 429}, "text")]
    assert [entry.status for entry in records_of(reader, lines)] == [0, 0]
    assert [cause for _, cause in reader.unreadable.first] == ["it has no key `http.code`"] * 2


def test_caddy_counts_only_access_lines():
    assert read(caddy()).ip == IP
    assert read(caddy(ts="2026-03-02T10:00:00Z")).epoch_seconds == read(caddy(ts=START * 1000)).epoch_seconds == START
    assert read(caddy(logger="http.log.error")) is None
    assert read(json.dumps({"ts": START, "logger": "http.handlers.rate_limit", "msg": "rate limit exceeded"})) is None


def test_traefik_leaves_out_what_a_backend_refused():
    assert [read(line).refused for line in (traefik(), traefik(OriginStatus=0), traefik(OriginStatus=429))] == [
        *(None, None, False)
    ]


def test_pleasanter_keys_suppressed_lines_and_totals():
    assert read(pleasanter(PartitionKey="ip:2001:db8::1")).ip == "2001:db8::1"
    assert read(pleasanter(PartitionKey="apikey:sha256:0a1b2c3d")).api_key == "sha256:0a1b2c3d"
    suppressed = read(pleasanter("RateLimitWouldHaveRejectedSuppressed", SuppressedCount=7))
    assert (suppressed.repeats, suppressed.enforced) == (7, False)
    assert read(pleasanter("RateLimitGlobalSuppressed", SuppressedCount=7)) is None
    line = pleasanter(
        "RateLimitMetricsSnapshot",
        WindowStartedAt="2026-03-02T10:00:00Z",
        WindowEndedAt="2026-03-02T10:01:00Z",
        Counts={"Public_Form_ip_On": 5, "Api_apikey_LogOnly": 2},
    )
    assert read(line) == Totals(START, 60, [("Public_Form", True, 5), ("Api", False, 2)])


@given(st.sampled_from(list(FORMATS)), st.integers(0, 300), st.integers(0, 20), st.text(max_size=8))
def test_a_damaged_line_is_read_or_counted(name, start, length, inserted):
    line = SAMPLES[name][:start] + inserted + SAMPLES[name][start + length :]
    reader = LogReader("log", name)
    reader.read([line])
    assert reader.records + reader.passed_over + reader.unreadable.count == 1


def test_a_time_with_no_zone_is_local(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        times = TimeParser()
        assert (times["2026/03/02 19:00:00"], times.assumed_zone) == (START, "local time (JST)")
    time.tzset()
    assert TimeParser(time_zone("-05:30"))["2026/03/02 04:30:00"] == START


def test_the_repeated_hour_at_the_end_of_summer_time_stays_in_order():
    times = TimeParser(time_zone("Europe/Berlin"))
    clocks = ["01:50", "02:10", "02:30", "02:50", "02:10", "02:30", "02:50", "03:10"]
    read_times = [times[f"2026/10/25 {clock}:00"] for clock in clocks]
    assert read_times == [read_times[0] + 1200 * step for step in range(8)]


def test_a_small_step_back_in_the_repeated_hour_shows_that_the_clock_was_changed():
    times = TimeParser(time_zone("Europe/Berlin"))
    earlier = times["2026/10/25 02:50:00"]
    assert (times["2026/10/25 02:49:59"], times.in_doubt) == (earlier - 1, True)
    assert (times["2026/10/25 02:40:00"], times.in_doubt) == (earlier + 3000, False)


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\n \n\n"),
        lambda data: data.rstrip(),
        lambda data: data.replace(b"Mar", b"MAR"),
        lambda data: b"\0" * 99 + data,
        lambda data: b"".join(b"\xef\xbb\xbf" + line for line in data.splitlines(keepends=True)),
        gzip.compress,
        lambda data: gzip.compress(data[:50]) + gzip.compress(data[50:]),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    lines = [access(1), access(0, 429)]
    (tmp_path / "saved").write_bytes(saved(text(lines).encode()))
    reader, entries = requests(tmp_path / "saved")
    assert (entries, reader.unreadable.count) == (requests(write(tmp_path / "clean", lines))[1], 0)


def test_unreadable_lines_are_counted_with_their_numbers(tmp_path):
    lines = [access(), "cut off", access().replace("2026", "1970"), "x" * 3_000_000, access().replace("Mar", "Mrz")]
    (tmp_path / "log").write_bytes(text(lines).encode() + text([access(path="/\xff")] * 3).encode("latin-1"))
    reader, entries = requests(tmp_path / "log")
    assert len(entries) == 4
    causes = dict(reader.unreadable.first)
    assert list(causes) == [2, 3, 4, 5]
    assert ("2000" in causes[3], "longer" in causes[4], "Mrz" in causes[5]) == (True, True, True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (b"\n\x00\xff\n", "line 2: not UTF-8 text in a known format"),
        (gzip.compress(text([access()] * 9).encode())[:-9], "damaged or unfinished"),
        (error().encode(), "holds only refusals"),
    ],
)
def test_a_log_that_cannot_be_replayed_says_why(tmp_path, data, message):
    (tmp_path / "log").write_bytes(data)
    with pytest.raises(LogError, match=message):
        requests(tmp_path / "log")


@given(st.lists(st.lists(st.integers(0, 6), max_size=15), max_size=8))
def test_ordering_is_a_stable_sort(blocks):
    numbers = iter(range(1000))
    blocks = [[Entry(second, "GET", f"/{next(numbers)}", IP, "", 200) for second in block] for block in blocks]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ordering, "RUN_ENTRIES", 8)
        patch.setattr(ordering, "FRAME_ENTRIES", 3)
        ordered = [entry for batch in ordering.in_time_order(blocks) for entry in batch]
        assert ordered == sorted((entry for block in blocks for entry in block), key=lambda entry: entry.epoch_seconds)
        patch.setattr(ordering, "SLACK_ENTRIES", 10)
        try:
            assert [entry for batch in ordering.in_time_order_as_read(blocks) for entry in batch] == ordered
        except ordering.OutOfOrder:
            assert len(ordered) > 11


@pytest.mark.parametrize("second_of", [lambda number: 0, lambda number: -number, lambda number: number % 5000])
def test_ordering_holds_a_few_frames_whatever_the_order(monkeypatch, second_of):
    monkeypatch.setattr(ordering, "RUN_ENTRIES", 5000)
    monkeypatch.setattr(ordering, "FRAME_ENTRIES", 100)
    entries = [Entry(second_of(number), "GET", "/", IP, "", 200) for number in range(20_000)]
    blocks = (entries[start : start + 500] for start in range(0, len(entries), 500))
    assert max(map(len, ordering.in_time_order(blocks))) <= 400
