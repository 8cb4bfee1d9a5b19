"""A running `throttlewatch serve`, its commands, and a webhook for it to call."""

import json
import os
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from tempfile import TemporaryFile

import httpx

from tests.support import forking
from tests.support.services import THROTTLEWATCH

TOKENS = {f"THROTTLEWATCH_{role.upper()}_TOKEN": f"{role}-token-for-tests" for role in ("ingest", "viewer", "admin")}


def run(*arguments, status=0, input="", env=None, cwd=None, timeout=None):
    """Run a command as a user would, and check its exit status."""
    with TemporaryFile("w+") as stdin, TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        stdin.write(input)
        stdin.seek(0)
        child = forking.start([*THROTTLEWATCH, *map(str, arguments)], [stdin, stdout, stderr], env or os.environ, cwd)
        try:
            child.wait(timeout)
        finally:
            child.kill()
        stdout.seek(0)
        stderr.seek(0)
        done = subprocess.CompletedProcess(arguments, child.returncode, stdout.read(), stderr.read())
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def api(url, token=TOKENS["THROTTLEWATCH_VIEWER_TOKEN"], **options):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False, **options)


def rows(client, sql):
    return client.post("/api/sql", content=sql).raise_for_status().json()["rows"]


@contextmanager
def webhook():
    """Yields its URL and the list to which it adds each alert that it receives."""
    alerts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            alerts.extend(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"])
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook", alerts
        server.shutdown()
