import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.logs import (
    IP,
    access,
    at,
    caddy,
    envoy,
    error,
    haproxy,
    import_log,
    nginx_json,
    pleasanter,
    text,
    totals,
    traefik,
    write,
)
from tests.support.variants import long
from throttlewatch.alerts.api import AlertApi
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.analytics.engine.store import StoreUnavailable
from throttlewatch.analytics.writing.log_ledger import LogLedger
from throttlewatch.ingest.logs.entries import LogError
from throttlewatch.limiter.policies.paths import MOST_ENDPOINTS

LINES = [access(number // 4, 429 if number % 3 == 0 else 200, path=f"/page{number % 5}") for number in range(60)]


def raised(store):
    return {alert.rule for alert in AlertApi(store, AlertSettings()).backtest()}


def test_an_access_log_gives_rejections_and_aligned_snapshots(store, tmp_path):
    lines = [
        access(3, path="/users/7?token=secret"),
        access(9, 429, "2001:db8::1", "/users/8?token=secret"),
        access(10),
    ]
    import_log(store, write(tmp_path / "log", lines), service="shop")
    assert store.query("SELECT ts, service, policy, endpoint, path, client, ip, status, origin FROM rejections") == [
        (at(9), "shop", "access-log", "/users/{id}", "/users/8", "2001:db8::/64", "2001:db8::1", 429, "import")
    ]
    assert store.query("SELECT ts, seconds, endpoint, requests, rejected FROM traffic ORDER BY ts") == [
        (at(0), 10, "/users/{id}", 2, 1),
        (at(10), 10, "/login", 1, 0),
    ]


@pytest.mark.parametrize(
    ("lines", "policy"),
    [
        ([envoy(), envoy(500, "RLSE"), envoy(429, "-")], "envoy"),
        ([caddy(), caddy(logger="http.handlers.rate_limit"), caddy(status=200), caddy(status=503)], "caddy"),
        ([traefik(), traefik(OriginStatus=429), traefik(DownstreamStatus=200, OriginStatus=200)], "api@docker"),
    ],
)
def test_a_gateways_log_gives_its_own_refusals(store, tmp_path, lines, policy):
    import_log(store, write(tmp_path / "log", lines))
    assert totals(store) == (3, 1)
    assert store.query("SELECT ts, policy, client, path FROM rejections") == [(at(0.25), policy, IP, "/api/7")]
    assert store.value("SELECT count() FROM rejections WHERE position(toString(tuple(*)), 'secret')") == 0


def test_pleasanters_totals_are_not_added_to_its_details(store, tmp_path):
    window = {"WindowStartedAt": "2026-03-02T10:00:00Z", "WindowEndedAt": "2026-03-02T10:01:00Z"}
    lines = [
        pleasanter(RequestPath="/items/3", Method="GET", RetryAfterSeconds=2),
        pleasanter("RateLimitRejectedSuppressed", SuppressedCount=4),
        pleasanter("RateLimitWouldHaveRejected"),
        pleasanter("RateLimitMetricsSnapshot", Counts={"General_user_On": 9, "General_ip_LogOnly": 3}, **window),
    ]
    import_log(store, write(tmp_path / "log", lines))
    assert store.query("SELECT client, enforced, count() FROM rejections GROUP BY ALL ORDER BY 2") == [
        ("ann", False, 1),
        ("ann", True, 5),
    ]
    assert store.query(
        "SELECT policy, any(seconds), sum(requests), sum(rejected), sum(would_reject) "
        "FROM snapshots GROUP BY 1 ORDER BY 1"
    ) == [("*", 60, None, 9, 3), ("General", 60, None, 9, 3)]


def test_a_forwarded_address_is_believed_only_from_a_trusted_proxy(store, tmp_path):
    lines = [f'{access(0, 429, peer)} "198.51.100.9, 198.51.100.1"' for peer in ("192.0.2.1", IP)]
    import_log(store, write(tmp_path / "log", lines), trusted_proxies=["192.0.2.0/24"])
    assert store.query("SELECT client FROM rejections ORDER BY seq") == [("198.51.100.1",), (IP,)]


def test_a_scanner_does_not_crowd_out_the_refused_endpoint(store, tmp_path):
    lines = [access(0, 404, path=f"/probe{number}") for number in range(2 * MOST_ENDPOINTS)] + [access(1, 429)]
    import_log(store, write(tmp_path / "log", lines))
    assert store.query("SELECT endpoint FROM traffic WHERE rejected") == [("/login",)]
    assert store.value("SELECT uniqExact(endpoint) FROM traffic") == MOST_ENDPOINTS + 1


def test_identical_lines_are_separate_events(store, tmp_path, small_pieces):
    for count in (70, 70, 100):
        import_log(store, write(tmp_path / "log", [access(0, 429)] * count))
        assert totals(store) == (count, count)


@pytest.mark.parametrize("seed", [0, *long(1, 2)])
def test_copies_of_any_length_name_and_form_add_only_what_is_new(store, tmp_path, small_pieces, seed):
    chance, longest = random.Random(seed), 0
    for _ in range(6):
        length = chance.randint(1, len(LINES))
        saved = text(LINES[:length]).replace("\n", chance.choice(["\n", "\r\n", "\n\nnoise\n"]))
        job = import_log(store, write(tmp_path / chance.choice(["log", "log.1", "log.2.gz"]), saved))
        assert (job.known, job.counts.requests) == (min(length, longest), max(0, length - longest))
        longest = max(longest, length)
    assert totals(store) == (longest, len(range(0, longest, 3)))


@pytest.mark.parametrize("whole_lines", [3, *long(0)])
@pytest.mark.parametrize("missing", [16, *long(1, 5, 21, 60)])
def test_a_line_that_was_half_written_counts_once(store, tmp_path, whole_lines, missing):
    half = text(LINES[: whole_lines + 1])[:-missing]
    if whole_lines or missing < 21:
        import_log(store, write(tmp_path / "log", half))
    import_log(store, write(tmp_path / "log", LINES[:6]))
    assert totals(store) == (6, 2)


def test_two_logs_with_the_same_first_line_do_not_collide(store, tmp_path):
    logs = [[access(0, 429), access(0, 429, ip)] for ip in ("192.0.2.1", "192.0.2.2")]
    for lines in (*logs, *logs, [*logs[0], access(1)], [*logs[1], access(1)]):
        import_log(store, write(tmp_path / "log", lines))
    assert totals(store) == (6, 4)


def test_logs_that_part_after_a_common_beginning_keep_their_own_lines(store, tmp_path):
    for more in ([], [access(20, 429, "192.0.2.1")], [access(20, 429, "192.0.2.2")]):
        import_log(store, write(tmp_path / "log", LINES[:3] + more))
    assert totals(store) == (5, 3)


def test_an_edited_copy_is_refused_until_it_replaces_the_original(store, tmp_path):
    import_log(store, write(tmp_path / "log", [*LINES[:30], "a damaged line", *LINES[31:]]))
    with pytest.raises(LogError, match="edited copy"):
        import_log(store, write(tmp_path / "log", LINES))
    assert import_log(store, tmp_path / "log", replace=True).replaced
    assert totals(store) == (60, 20)


def test_other_options_change_nothing_without_replace(store, tmp_path):
    log = write(tmp_path / "log", [access(0, 503), access()])
    assert import_log(store, log).counts.uncounted_503 == 1
    assert "--status 429" in import_log(store, log, statuses=(503,)).other_terms
    assert totals(store) == (2, 0)
    import_log(store, log, statuses=(503,), replace=True)
    assert totals(store) == (2, 1)


def test_an_import_cut_off_between_its_writes_is_finished_by_the_next(store, tmp_path, monkeypatch):
    def fail(*_):
        raise StoreUnavailable("away")

    with monkeypatch.context() as patch:
        patch.setattr(LogLedger, "add", fail)
        with pytest.raises(StoreUnavailable):
            import_log(store, write(tmp_path / "log", LINES[:10]))
    import_log(store, write(tmp_path / "log", LINES))
    assert totals(store) == (60, 20)


def test_imports_of_one_log_at_the_same_time_count_it_once(store, tmp_path, small_pieces):
    copies = [write(tmp_path / f"log{length}", LINES[:length]) for length in (60, 25, 60, 47)]
    with ThreadPoolExecutor(4) as executor:
        jobs = list(executor.map(lambda path: import_log(store, path), copies))
    assert (sum(job.counts.requests for job in jobs), totals(store)) == (60, (60, 20))


@pytest.mark.parametrize("status", [503, *long(429)])
@pytest.mark.parametrize("order", ["access error", *long("error access", "error access error access")])
def test_nginxs_two_logs_combine_in_either_order(store, tmp_path, status, order):
    seconds = range(0, 360, 3)
    # Some access lines come a second after their error lines, and so in the next interval.
    lines = [line for second in seconds for line in (access(second), access(second + (second % 10 == 9), status))]
    write(tmp_path / "access", [*lines, access(5, 429, path="/own"), access(5, 503, path="/down")])
    write(tmp_path / "error", [*map(error, seconds), error(3, what="limiting requests, dry run, excess: 1.0")])
    for name in order.split():
        import_log(store, tmp_path / name)
    assert totals(store) == (242, 121)
    assert store.query("SELECT policy, enforced, count() FROM rejections GROUP BY ALL ORDER BY ALL") == [
        ("access-log", True, 1),
        ("login", False, 1),
        ("login", True, 120),
    ]
    assert store.query("SELECT sum(rejected), sum(would_reject) FROM traffic WHERE requests IS NULL") == [(0, 1)]
    assert raised(store) == {"sustained-429-rate", "client-throttles"}


def test_an_error_log_alone_has_no_request_totals(store, tmp_path):
    import_log(store, write(tmp_path / "error", map(error, range(0, 360, 3))))
    assert (totals(store), store.value("SELECT sum(requests) FROM snapshots")) == ((0, 120), None)
    assert raised(store) == {"client-throttles"}


@pytest.mark.parametrize("seed", [0, *long(1, 2)])
def test_two_logs_that_grow_in_turns_end_exact(store, tmp_path, seed):
    chance = random.Random(seed)
    refusals = sorted((chance.randrange(25), chance.choice([IP, "192.0.2.1"])) for _ in range(24))
    logs = {
        "access": [access(second, chance.choice([429, 503]), ip) for second, ip in refusals],
        "error": [error(second, ip) for second, ip in refusals],
    }
    turns = [(chance.choice(list(logs)), chance.randint(1, 24)) for _ in range(5)]
    for name, length in [*turns, ("access", 24), ("error", 24)]:
        import_log(store, write(tmp_path / name, logs[name][:length]))
    assert totals(store) == (24, 24)


@pytest.mark.parametrize("status", [503, *long(429)])
@pytest.mark.parametrize("order", [["error", "access"], *long(["access", "error"])])
def test_either_log_can_be_replaced_after_they_were_combined(store, tmp_path, status, order):
    write(tmp_path / "access", [access(0), access(0, status), access(0, status)])
    write(tmp_path / "error", [error(0), error(0)])
    for name in order:
        import_log(store, tmp_path / name)
    for name in order:
        import_log(store, tmp_path / name, replace=True)
        assert totals(store) == (3, 2)


@pytest.mark.parametrize(
    "lines",
    [
        [f'{access(second, 429)} {second} "api@file" "-" 0ms' for second in range(9)],
        [haproxy(request=f"GET /{number} HTTP/1.1") for number in range(9)],
    ],
    ids=["traefik", "haproxy"],
)
@pytest.mark.parametrize("missing", [12, *long(2, 30)])
def test_a_proxys_line_that_was_half_written_counts_once(store, tmp_path, lines, missing):
    for saved in (text(lines[:8])[:-missing], lines):
        import_log(store, write(tmp_path / "log", saved))
    assert totals(store) == (9, 9)


@pytest.mark.parametrize("without", [{0, 7}, *long({19}, set(range(3, 15)))])
def test_a_log_whose_lines_with_no_status_were_once_passed_over_does_not_count_twice(store, tmp_path, without):
    lines = [nginx_json(request=f"GET /{n} HTTP/1.1", status=None if n in without else 429) for n in range(20)]
    import_log(store, write(tmp_path / "log", [line for n, line in enumerate(lines) if n not in without]))
    job = import_log(store, write(tmp_path / "log", [*lines, nginx_json(status=None), nginx_json()]))
    assert (job.counts.requests, totals(store)[1]) == (2 + (19 in without), 21 - len(without))
