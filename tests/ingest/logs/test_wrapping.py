import bz2
import gzip
import json
import lzma
import os
import shutil
from contextlib import closing
from datetime import UTC
from itertools import pairwise

import lz4.frame
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from tests.ingest.logs.test_follow import LIVE, Following, refusals
from tests.ingest.logs.test_formats import SAMPLES, requests
from tests.support.logs import IP, access, append, error, import_log, nginx_json, records_of, text, totals, write
from tests.support.variants import long
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import decoder
from throttlewatch.ingest.logs.destinations import RemoteDestination
from throttlewatch.ingest.logs.entries import MAX_REPEATS, LogError
from throttlewatch.ingest.logs.follow import FORMAT_CHANGED_AFTER_LINES
from throttlewatch.ingest.logs.pairing import MAX_LAG_SECONDS
from throttlewatch.ingest.logs.reader import LogReader

COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": zstandard.compress,
    ".lz4": lz4.frame.compress,
}
TIME = "2026-03-02T10:00:00.123456789Z"
PREFIXES = [
    "Mar  2 10:00:00 web1 nginx: ",
    "<134>Mar 12 10:00:00 nginx[9]: ",
    "Mar  2 10:00:00 192.0.2.9 local0.info nginx[9]: ",
    "2026-03-02T10:00:00+0000 web1 docker/4f2a[9]: ",
    '201 <134>1 2026-03-02T10:00:00Z web1 nginx 9 - [origin ip="192.0.2.9"][a b="{\\"]"] \ufeff',
    f"{TIME} stdout F ",
    f"{TIME} ",
    f"web-1  | {TIME} ",
    "[pod/web-1/nginx] ",
    f"Mar  2 10:00:00 node1 vector: {TIME} stderr F ",
]


def docker(line, stream="stdout", end="\n"):
    return json.dumps({"log": line + end, "stream": stream, "time": TIME}, separators=(",", ":"))


def cri(line, stream="stdout", end="\n"):
    return f"{TIME} {stream} {'F' if end else 'P'} {line}"


def read(lines):
    reader = LogReader("log", zone=UTC)
    return reader, records_of(reader, lines)


@pytest.mark.parametrize("wrap", [docker, *(prefix.__add__ for prefix in PREFIXES)], ids=["docker", *PREFIXES])
def test_every_format_reads_the_same_in_any_wrapping(wrap):
    for line in SAMPLES.values():
        [parsed], [plain] = (LogReader("log", zone=UTC).read([each]) for each in (wrap(line), line))
        assert (parsed.format, parsed.texts, parsed.records) == (plain.format, [line], plain.records)


@given(st.sampled_from([docker, cri]), st.sets(st.integers(1, 80), max_size=4), st.integers(0, 9))
def test_a_line_that_the_runtime_split_is_joined_past_the_other_stream(wrap, cuts, block_end):
    line, edges = access(0, 429), [0, *sorted(cuts), None]
    parts = [wrap(line[start:end], end="" if end else "\n") for start, end in pairwise(edges)]
    lines = [*parts[:-1], wrap(access(1), "stderr"), parts[-1]]
    reader = LogReader("log")
    records = records_of(reader, lines[:block_end]) + records_of(reader, lines[block_end:])
    assert (records, reader.unreadable.count) == (read([access(1), line])[1], 0)


@pytest.mark.parametrize("line", [access(0, 429), *long(nginx_json(), error())])
@pytest.mark.parametrize(
    "repeat",
    ["web1 nginx: message repeated 149 times: [ {}]", "web1 last message repeated 149 times"],
)
def test_a_repeated_line_counts_as_often_as_it_came(store, tmp_path, line, repeat):
    log = write(tmp_path / "log", [f"Mar  2 10:00:00 web1 nginx: {line}", f"Mar  2 10:00:01 {repeat.format(line)}"])
    for _ in range(2):
        import_log(store, log)
    assert totals(store)[1] == 150


def test_only_syslog_can_say_that_a_line_was_repeated_and_only_so_often():
    forged = access(0, 429, user="message repeated 9 times: [ x") + "]"
    flood = f"Mar  2 10:00:00 web1 nginx: message repeated {MAX_REPEATS + 1} times: [ {access()}]"
    reader, [entry] = read([PREFIXES[0] + forged, flood])
    assert (entry.repeats, reader.unreadable.first) == (1, [(2, "repeated 200,001 times, and the most is 200,000")])


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
def test_a_compressed_log_is_read_whole_or_said_to_be_cut_off(tmp_path, compress):
    data = b"".join(compress(text(refusals(start, start + 50)).encode()) for start in (0, 50))
    (tmp_path / "log").write_bytes(data)
    assert len(requests(tmp_path / "log")[1]) == 100
    (tmp_path / "log").write_bytes(data[:-9])
    with pytest.raises(LogError, match="damaged or unfinished"):
        requests(tmp_path / "log")


@pytest.mark.parametrize(
    "name", ["access-2026-03-02T10-00-00.000-size.log.gz", *long(*(f"access.log.1{each}" for each in COMPRESSORS))]
)
def test_a_follower_catches_up_through_a_link_any_compressor_and_the_wrapping(store, tmp_path, name):
    (tmp_path / "pods").mkdir()
    log, link = write(tmp_path / "pods/access.log", map(docker, refusals(0, 2))), tmp_path / "web.log"
    link.symlink_to(log)
    with Following(store, link):
        append(log, map(docker, refusals(2, 4)))
    copy = log.with_name(name)
    copy.write_bytes(COMPRESSORS[copy.suffix](log.read_bytes()))
    shutil.copystat(log, copy)
    write(log, map(docker, refusals(4, 5)))
    with Following(store, link):
        assert (totals(store), totals(store, LIVE)) == ((5, 5), (3, 3))


def test_a_follower_says_that_it_cannot_read_a_rotated_copy(store, tmp_path, capsys):
    log = write(tmp_path / "access.log", [])
    with Following(store, log) as following:
        pass
    (copy := tmp_path / "access.log.1.Z").write_bytes(b"\x1f\x9d\x90compressed")
    os.utime(copy, (following.now + 9,) * 2)
    with Following(store, log):
        assert "access.log.1.Z has no readable line" in capsys.readouterr().err


@pytest.mark.parametrize(("remote", "streams"), [(False, 1), (True, 2), *long((False, 2), (True, 1))])
def test_a_followed_refusal_waits_for_its_caller_but_not_for_ever(store, tmp_path, remote, streams):
    logs = [write(tmp_path / f"{number}.log", []) for number in range(streams)]
    sent = RemoteDestination(str(tmp_path / "sent")) if remote else None

    def log(which, line):
        append(logs[which], [cri(line)])

    options = {"destination": sent, "trusted_proxies": ["192.0.2.0/24"]}
    with Following(store, *logs, **options) as following:
        log(0, access())
        log(-1, error(1, "192.0.2.1"))
        log(-1, error(1, "192.0.2.1", "/unlogged"))
        following.poll()
        log(0, f'{access(2, 503, "192.0.2.1")} "{IP}"')
        following.poll()
        assert remote or store.query("SELECT client FROM rejections") == [(IP,)]
        following.poll(after=MAX_LAG_SECONDS + 1)
        assert remote or store.value("SELECT count() FROM rejections") == 2
    if sent:
        sent.close()
        EventWriter(store).write_events(map(decoder.decode, (tmp_path / "sent").read_bytes().splitlines()), "live")
    assert store.query("SELECT path, client, policy, user_agent, origin FROM rejections ORDER BY path") == [
        ("/login", IP, "login", "curl/8.5", "live"),
        ("/unlogged", "192.0.2.1", "login", "", "live"),
    ]
    assert store.query("SELECT sum(requests), sum(rejected) FROM traffic") == [(2, 1)]


def test_a_refusal_that_was_waiting_outlasts_a_kill(store, tmp_path):
    log = write(tmp_path / "log", [access()])
    killed = Following(store, log).__enter__()
    append(log, [error(1)])
    killed.poll()
    assert store.value("SELECT count() FROM rejections") == 0
    with closing(killed.follower), Following(store, log) as following:
        following.poll(after=MAX_LAG_SECONDS + 1)
        assert store.query("SELECT client, policy FROM rejections") == [(IP, "login")]


@pytest.mark.parametrize("status", [503, *long(429)])
def test_a_long_stream_of_both_logs_ends_exact(store, tmp_path, small_pieces, status):
    lines = [line for second in range(40) for line in (access(second), error(second), access(second, status))]
    job = import_log(store, write(tmp_path / "log", map(docker, lines)))
    assert (job.counts.requests, job.counts.refused) == totals(store) == (80, 40)
    assert store.query("SELECT DISTINCT policy, user_agent, status FROM rejections") == [("login", "curl/8.5", status)]


def test_an_import_that_read_mostly_nothing_fails_and_keeps_what_it_read(store, tmp_path):
    log = write(tmp_path / "log", [access(0, 429), "noise", "more noise"])
    with pytest.raises(LogError, match="mostly unreadable: 2 of 3 lines; line 2: expected ADDRESS"):
        import_log(store, log)
    with pytest.raises(LogError, match="mostly unreadable"):
        requests(log)
    assert (import_log(store, log, ignore_unreadable=True).known, totals(store)) == (1, (1, 1))


def test_a_servers_own_messages_are_not_held_against_its_log(store, tmp_path):
    messages = [
        'I0302 10:00:00.000001       7 main.go:205] "Creating API client"',
        "/docker-entrypoint.sh: Configuration complete; ready for start up",
        "[2026-03-02 10:00:00.001][1][info][main] [source/server/server.cc:1] starting",
        "2026-03-02T10:00:00.000001Z\tinfo\tEnvoy proxy is ready",
        "2026-03-02T10:00:00Z INF Starting provider",
    ]
    assert import_log(store, write(tmp_path / "log", map(cri, [*messages, access()]))).reader.unreadable.count == 0


def test_no_heartbeat_is_sent_for_a_log_that_has_become_unreadable(store, tmp_path, capsys):
    def beats_after(lines):
        store.command("TRUNCATE TABLE heartbeats")
        append(log, lines)
        following.poll(after=10)
        return store.value("SELECT count() FROM heartbeats")

    with Following(store, log := write(tmp_path / "log", [access()])) as following:
        assert [beats_after(["another format"] * FORMAT_CHANGED_AFTER_LINES), beats_after([access(1)])] == [0, 1]
    assert "cannot be read, so no heartbeats are sent" in capsys.readouterr().err


@pytest.mark.parametrize("agent", [rb"a\x22b", b"a\xffb"])
def test_a_caller_cannot_make_nginxs_json_unreadable(tmp_path, agent):
    (tmp_path / "log").write_bytes(nginx_json(http_user_agent="AGENT").encode().replace(b"AGENT", agent))
    [entry] = requests(tmp_path / "log")[1]
    assert entry.user_agent in ('a"b', r"a\xffb")


def test_json_with_other_keys_says_which_to_name(tmp_path):
    log = write(tmp_path / "log", [nginx_json().replace("remote_addr", "who")])
    with pytest.raises(LogError, match="--field ip=KEY"):
        requests(log)
    with pytest.raises(LogError, match="no key `peer`"):
        requests(log, fields={"ip": "peer"})
    assert requests(log, fields={"ip": "who"})[1][0].ip == IP


def test_two_fields_that_could_be_the_forwarded_address_are_not_guessed_between(store, tmp_path):
    log = write(tmp_path / "log", [f'{access(0, 429, "192.0.2.1")} 0.1 "198.51.100.1" "{IP}"'])
    options = {"trusted_proxies": ["192.0.2.0/24"], "replace": True}
    assert import_log(store, log, **options).counts.from_proxies == 1
    import_log(store, log, fields={"forwarded_for": "3"}, **options)
    assert store.query("SELECT client FROM rejections") == [(IP,)]


def test_refusals_that_came_through_a_proxy_which_is_not_listed_are_pointed_out(store, tmp_path):
    log = write(tmp_path / "log", [f'{access(0, 429, peer)} "198.51.100.1"' for peer in ("10.0.0.1", IP)])
    assert import_log(store, log).counts.from_unlisted_proxies == 1
    assert import_log(store, log, replace=True, trusted_proxies=["10.0.0.0/8"]).counts.from_unlisted_proxies == 0
