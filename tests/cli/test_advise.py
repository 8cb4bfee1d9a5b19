import json

from tests.support.pipeline import run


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
