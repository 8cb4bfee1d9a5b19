"""What a visitor of the demo must find."""

import re
import shlex
import signal

import httpx

from tests.support.pipeline import api, rows, run
from tests.support.services import Process, wait_for


def settled_incidents(client):
    found = client.get("/api/incidents", params={"state": "firing", "range": "10m"}).raise_for_status().json()
    is_whole = sorted(one["cause"] for one in found) == ["attack", "limit-changed", "one-caller", "shared-address"]
    return is_whole and "logged in" in str(found) and {one["cause"]: one for one in found}


def check_demo(program, directory):
    temporary = directory / "tmp"
    temporary.mkdir()
    (directory / "throttlewatch.yaml").write_text("this file: is never read")
    environment = {"TMPDIR": str(temporary), "THROTTLEWATCH_DATA": str(directory / "real")}
    with Process([*program, "demo"], directory / "demo.log", env=environment, cwd=directory) as demo:
        wait_for(lambda: "Log in" in demo.output() or demo.popen.poll() is not None, "the greeting", timeout=120)
        [command] = re.findall(r"this prints: throttlewatch (.*)", demo.output())
        link = run(*shlex.split(command), cwd=directory).stdout
        [(url, secret)] = re.findall(r"(http://\S+?)/login\?next=%2F%3Frange%3D24h#token=(\w+)", link)
        assert httpx.post(f"{url}/login", data={"token": secret}, trust_env=False).status_code == 303
        [token] = [file.read_text().strip() for file in temporary.glob("*/admin.token")]
        assert not re.search("[0-9a-f]{48}", demo.output())
        with api(url, token) as client:
            firing = "SELECT DISTINCT rule FROM alerts WHERE state = 'firing'"
            wanted = {"sustained-429-rate", "client-throttles", "credential-stuffing", "password-spray"}
            wait_for(lambda: wanted <= {rule for [rule] in rows(client, firing)}, "the alerts")
            incidents = wait_for(lambda: settled_incidents(client), "one incident for each cause")
            assert "the attacker logged in to 1 account" in incidents["attack"]["summary"]
            for incident in incidents.values():
                wait_for(lambda one=incident: f"Incident: {url}/incidents/{one['id']}" in demo.output(), "its page")
            taken_over = "SELECT labels['target'] FROM alerts WHERE rule = 'login-after-attack'"
            assert wait_for(lambda: rows(client, taken_over), "the takeover") == [["customer-17"]]
            hours = dict(rows(client, "SELECT origin, dateDiff('hour', min(ts), max(ts)) FROM traffic GROUP BY 1"))
            assert hours.keys() == {"replay", "live"}
            assert hours["replay"] >= 23
            assert client.get("/api/panels/quotas").json()["plans"] == ["enterprise", "free", "pro"]
            assert client.get("/").raise_for_status().headers["content-type"].startswith("text/html")
        demo.popen.send_signal(signal.SIGINT)
        assert demo.popen.wait(60) == 0
        assert "Traceback" not in demo.output()
    assert not (directory / "real").exists()
    assert not list(temporary.glob("throttlewatch*"))
