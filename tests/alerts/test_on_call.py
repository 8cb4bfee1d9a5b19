"""The manual's commands, from an e-mail of a real `serve` to its acknowledgement and silence."""

import json
import os
import re
import shlex
import subprocess
from datetime import UTC, datetime

import msgspec

from tests.support.events import rejection
from tests.support.manual import ALERTS_PAGE, RULES_PAGE, blocks, page
from tests.support.pipeline import api, run
from tests.support.services import THROTTLEWATCH, Process, free_port, require, wait_for


def test_from_an_email_to_a_silence(inbox, tmp_path):
    port = free_port()
    how_to = page("how-to/get-paged.md")
    send_test, [backtest], [by_api] = blocks(how_to, "sh")[0], blocks(RULES_PAGE, "sh"), blocks(ALERTS_PAGE, "sh")
    (tmp_path / "throttlewatch.yaml").write_text(blocks(how_to, "yaml")[0].replace(":25?", f":{inbox.port}?"))
    (tmp_path / "candidate.yaml").write_text(blocks(RULES_PAGE, "yaml")[0].replace("500", "50"))

    def typed(line):
        return run(*shlex.split(line)[1:], cwd=tmp_path)

    typed(send_test)
    assert "throttlewatch-test" in inbox.pop()[1]["Subject"]
    with (
        Process([*THROTTLEWATCH, "serve", "--port", port], tmp_path / "serve.log", port=port, cwd=tmp_path) as server,
        api(f"http://127.0.0.1:{port}", wait_for(lambda: admin_token(server, tmp_path))) as client,
    ):
        events = [rejection(ts=datetime.now(UTC), ip="203.0.113.7") for _ in range(101)]
        client.post("/api/events", content=msgspec.json.Encoder().encode_lines(events)).raise_for_status()
        mail = wait_for(lambda: inbox)[0][1]
        assert mail["Subject"] == "FIRING (warning) one-caller: acme on shop/login"
        links = re.findall(r"http://\S+", mail.get_content())
        assert ["acme" in client.get(link).raise_for_status().text for link in links] == [True] * 3
        command = re.search(r"throttlewatch alerts acknowledge (\w+)", mail.get_content())
        assert "is acknowledged" in typed(command[0]).stdout
        require("curl")
        script = by_api.replace("8429", str(port)).replace("/ID/", f"/{command[1]}/").replace("curl", "curl -fsS")
        subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=os.environ | {"no_proxy": "*"}, check=True)
        [alert] = json.loads(typed("throttlewatch alerts list --format json").stdout)
        assert alert["silenced"]
        assert alert["acknowledged_at"]
        assert "client=acme" in typed(backtest).stdout


def admin_token(server, directory):
    return "Log in" in server.output() and (directory / "throttlewatch-data" / "admin.token").read_text().strip()
