import random

import pytest

from tests.support.logs import START, access, error, import_log, totals, write
from tests.support.variants import long
from throttlewatch.ingest.logs.entries import LogError
from throttlewatch.ingest.logs.overlaps import time_spans

ONE_CLIENT = [access(number, 429) for number in range(120)]
MANY_CLIENTS = [access(number // 40, 429, f"192.0.2.{number}") for number in range(120)]


def refused_after(store, tmp_path, *logs, **options):
    for lines in logs:
        import_log(store, write(tmp_path / "log", lines), **options)
    return totals(store)[1]


@pytest.mark.parametrize("lines", [ONE_CLIENT, *long(MANY_CLIENTS)], ids=["one client", "many clients"])
@pytest.mark.parametrize(
    "cuts",
    [
        [(0, 60), (40, 100), (58, 120)],
        *long([(0, 120), (100, 120), (30, 50)], [(50, 70), (0, 120)]),
        *long([(60, 120), (0, 70)], [(0, 60), (60, 120), (0, 120)]),
    ],
    ids=["sliding", "parts", "whole", "earlier", "joined"],
)
def test_overlapping_files_add_only_what_is_new(store, tmp_path, small_pieces, lines, cuts):
    assert refused_after(store, tmp_path, *(lines[start:end] for start, end in cuts)) == 120


@pytest.mark.parametrize("seed", long(*range(4)))
def test_any_parts_of_a_log_end_exact(store, tmp_path, small_pieces, seed):
    chance, seen = random.Random(seed), set()
    lines = [
        access(number // 3, 429, f"192.0.2.{number}") for number in range(120) for _ in range(1 + (number % 7 == 0))
    ]
    for _ in range(5):
        start, end = sorted(chance.sample(range(0, len(lines), 13), 2))
        seen.update(range(start, end))
        assert refused_after(store, tmp_path, lines[start:end]) == len(seen)


@pytest.mark.parametrize("lines", [MANY_CLIENTS, *long([error(n) for n in range(120)])], ids=["access", "error"])
@pytest.mark.parametrize("pieces", ["one", *long("many")])
def test_rotated_logs_joined_newest_first_add_only_what_is_new(store, tmp_path, request, lines, pieces):
    if pieces == "many":
        request.getfixturevalue("small_pieces")
    first, second, third = lines[:40], lines[40:80], lines[80:]
    days = second[:27] + first, second[:29] + first, third[:15] + second + first, third + second
    assert refused_after(store, tmp_path, *days, *days) == 120


@pytest.mark.parametrize("clients", [1, *long(10)])
def test_a_burst_across_a_rotation_is_no_overlap(store, tmp_path, clients):
    lines = [access(number // 60, 429, f"192.0.2.{number % clients}") for number in range(180)]
    assert refused_after(store, tmp_path, lines[:90], lines[90:]) == 180


def test_two_servers_may_log_the_same_health_checks(store, tmp_path, small_pieces):
    checks = [access(second, path="/healthz") for second in range(1, 50)]
    logs = [[access(0, 429, ip), *checks, access(50, 429, ip)] for ip in ("192.0.2.1", "192.0.2.2")]
    refused_after(store, tmp_path, *logs)
    assert totals(store) == (102, 4)


def test_a_log_that_repeats_itself_keeps_every_line(store, tmp_path, small_pieces):
    assert refused_after(store, tmp_path, MANY_CLIENTS[:30] * 3) == 90


def test_another_services_log_is_no_overlap(store, tmp_path):
    refused_after(store, tmp_path, MANY_CLIENTS[:60])
    assert refused_after(store, tmp_path, MANY_CLIENTS[30:90], service="other") == 120


@pytest.mark.long
@pytest.mark.parametrize("replaced", [0, *long(1)])
def test_either_of_two_overlapping_files_can_be_replaced(store, tmp_path, small_pieces, replaced):
    logs = MANY_CLIENTS[:80], MANY_CLIENTS[40:]
    refused_after(store, tmp_path, *logs)
    assert refused_after(store, tmp_path, logs[replaced], replace=True) == 120


def test_a_copy_with_a_changed_line_is_refused(store, tmp_path):
    with pytest.raises(LogError, match="edited copy"):
        refused_after(store, tmp_path, MANY_CLIENTS, [*MANY_CLIENTS[:60], access(1, 429), *MANY_CLIENTS[61:]])
    assert totals(store) == (120, 120)


def test_spans_leave_out_the_time_between_joined_logs():
    seconds = [*range(100), *range(86_400, 86_500)]
    spans = time_spans({int(START) + second for second in seconds})
    assert [second - START for start, end in spans for second in range(start, end + 1)] == seconds
