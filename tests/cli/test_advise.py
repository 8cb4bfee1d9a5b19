import json

import pytest

from tests.support.logs import access, text
from tests.support.pipeline import run


@pytest.mark.long
def test_the_drafted_policy_refuses_the_password_guessers_and_few_others(access_log, tmp_path):
    policy = tmp_path / "limits.yaml"
    policy.write_text(run("advise", "-", input=access_log.read_text(), cwd=tmp_path).stdout)
    assert list(tmp_path.iterdir()) == [policy]
    run("replay", access_log, "--policy", policy, cwd=tmp_path)

    query = (
        "SELECT uniqExact(ip) AS addresses, countIf(path LIKE '%xmlrpc.php') AS guesses FROM rejections WHERE enforced"
    )
    [refused] = json.loads(run("sql", query, "--format", "json", cwd=tmp_path).stdout)
    assert 0 < refused["addresses"] <= 881 // 100
    assert refused["guesses"] > 1000

    assert "Left out: " in run("advise", cwd=tmp_path).stdout
    report = json.loads(run("advise", "--json", "--policy", "everyone", cwd=tmp_path).stdout)
    assert [(advice["keys"], advice["verdict"]) for advice in report["policies"]] == [(881, "fits")]


def test_too_little_data_is_said(tmp_path):
    assert "Too little data" in run("advise", cwd=tmp_path).stdout
    (tmp_path / "log").write_text('192.0.2.1 - - [01/Jun/2026:12:00:00 +0000] "GET / HTTP/1.1" 200 5\n')
    assert "Too little data: 1 request" in run("advise", "log", status=1, cwd=tmp_path).stderr


def test_a_log_from_a_pipe_is_drafted_like_a_file(tmp_path):
    log = text([access(10 * n, ip=f"192.0.2.{n % 20}") for n in range(300)])
    (tmp_path / "log").write_text(log)
    assert run("advise", "/dev/stdin", input=log, cwd=tmp_path).stdout == run("advise", "log", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--from", "1h", "--to", "2h"], 2, "--from must be before --to"),
        (["--to", "0001-01-02"], 2, "is not a time"),
        (["-", "--service", "x" * 257], 2, "1 to 256 printable characters"),
        (["-"], 1, "standard input has no readable line"),
        (["--policy", "logn", "--to", "2026-06-08"], 0, "demand for logn from 2026-06-01 00:00 to 2026-06-08 00:00"),
    ],
)
def test_a_mistake_in_the_question_is_named(tmp_path, arguments, status, message):
    done = run("advise", *arguments, status=status, input="", cwd=tmp_path)
    assert message in done.stdout + done.stderr
