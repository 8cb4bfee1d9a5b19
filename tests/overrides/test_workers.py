"""From the commands and the API to four real workers."""

import json
import time
from datetime import datetime

import pytest

from tests.support.pipeline import TOKENS, api, run
from tests.support.services import THROTTLEWATCH, Process, free_port, wait_for
from tests.support.variants import long
from tests.support.workers import GUNICORN, UVICORN, Server

POLICIES = {"p": {"limit": "9999/hour"}, "account": {"limit": "3/hour", "key": "target", "count": "failures"}}


@pytest.mark.parametrize("command", [f"{GUNICORN} --preload", *long(UVICORN)], ids=["gunicorn", "uvicorn"])
def test_a_block_and_a_reset_reach_every_worker_and_outlast_the_server(tmp_path, command):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    serve = Process([*THROTTLEWATCH, "serve", "--port", port], tmp_path / "log", port=port, env=TOKENS, cwd=tmp_path)
    shop = Server(command, tmp_path / "shop", env=TOKENS, events=url, policies=POLICIES)
    with serve, shop, api(url) as viewer, api(url, TOKENS["THROTTLEWATCH_ADMIN_TOKEN"]) as admin:

        def applied_by_all(override_id):
            listed = {each["id"]: each for each in viewer.get("/api/overrides").json()}
            return len(listed[override_id]["applied_by"]) == 4

        assert [shop.get("/login/ann/wrong")[0] for _ in range(5)] == [401, 401, 401, 429, 429]
        request = {"action": "block", "client": "mallory", "duration": "1h", "reason": "stuffing"}
        assert viewer.post("/api/overrides", json=request).status_code == 403
        block = admin.post("/api/overrides", json=request).raise_for_status().json()["id"]
        reset = run("overrides", "reset", "--target", "Ann", "--reason", "locked out", cwd=tmp_path).stdout.strip()
        wait_for(lambda: applied_by_all(block) and applied_by_all(reset), "four workers")
        assert {shop.get("/hit/p/mallory")[0] for _ in range(20)} == {403}
        assert [shop.get("/login/ann/wrong")[0] for _ in range(5)] == [401, 401, 401, 429, 429]
        assert "4 of 4" in run("overrides", "list", cwd=tmp_path).stdout
        blocked = "/api/panels/events?policy=blocked"
        wait_for(lambda: [row["status"] for row in viewer.get(blocked).json()["rows"]] == [403] * 20, "the refusals")
        assert "20 refusals" in run("overrides", "block", "--client", "mallory", "--preview", cwd=tmp_path).stdout

        serve.stop()
        shop.stop()
        assert shop.start().get("/hit/p/mallory")[0] == 403
        run("overrides", "end", block, cwd=tmp_path)
        serve.start()
        wait_for(lambda: {shop.get("/hit/p/mallory")[0] for _ in range(20)} == {200}, "the block to end")
        [past] = json.loads(run("overrides", "list", "--past", "--format", "json", cwd=tmp_path).stdout)
        assert (past["id"], past["state"], past["created_by"]) == (block, "ended", "admin")
        assert "Traceback" not in serve.output() + shop.output()


@pytest.mark.long
def test_a_shorter_block_ends_on_time_by_the_real_clock_with_the_server_gone(tmp_path):
    """`tests/limiter/test_overrides.py` has the same on an injected clock."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    serve = Process([*THROTTLEWATCH, "serve", "--port", port], tmp_path / "log", port=port, env=TOKENS, cwd=tmp_path)
    shop = Server(f"{GUNICORN} --preload", tmp_path / "shop", env=TOKENS, events=url, policies=POLICIES)
    with serve, shop, api(url, TOKENS["THROTTLEWATCH_ADMIN_TOKEN"]) as admin:
        shop.statuses("/hit/p/ann", 4)
        for duration in ("1h", "8s"):
            request = {"action": "block", "client": "mallory", "duration": duration, "reason": "stuffing"}
            made = admin.post("/api/overrides", json=request | {"replace": True}).json()
            wait_for(lambda: admin.get("/api/overrides").json()[0]["applied"] == 4, "four workers")
        serve.kill()
        ends_at = datetime.fromisoformat(made["expires_at"]).timestamp()
        while (asked_at := time.time()) < ends_at + 0.5:
            status = shop.get("/hit/p/mallory")[0]
            assert status == 403 if time.time() < ends_at else status == 200 or asked_at < ends_at
            time.sleep(0.1)
        assert shop.statuses("/hit/p/mallory", 4).keys() == {200}
