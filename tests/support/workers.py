"""Real servers with several workers, and the two runs that they must stand: a flood with kills, and a login soak."""

import http.client
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import yaml

from tests.support.services import ROOT, Process, free_port, require, unavailable, wait_for

APP = "tests.support.worker_app"
GUNICORN = f"-m gunicorn --bind 127.0.0.1:{{port}} --workers {{workers}} {APP}:wsgi"
UVICORN = f"-m uvicorn --port {{port}} --workers {{workers}} --no-access-log --lifespan off {APP}:asgi"
UWSGI = (
    f"uwsgi --http-socket 127.0.0.1:{{port}} --processes {{workers}} --module {APP}:wsgi --need-app --die-on-term -L"
)


def uwsgi():
    """It must be built for this Python, so it is looked for beside it."""
    path = Path(sys.executable).with_name("uwsgi")
    try:
        subprocess.run([path, "--version"], check=True, capture_output=True)
    except FileNotFoundError:
        unavailable("needs uWSGI: pip install uwsgi")
    return path


class Server(Process):
    """Runs `worker_app` in `directory`, with these keys in its policy file."""

    def __init__(self, command, directory, *, workers=4, env=None, **settings):
        self.directory, port = Path(directory), free_port()
        self.directory.mkdir(exist_ok=True)
        self.configure(**settings)
        first, *rest = command.format(port=port, workers=workers).split()
        program = [uwsgi()] if first == "uwsgi" else [sys.executable, first]
        home = {name: str(directory) for name in ("HOME", "XDG_RUNTIME_DIR")}
        env = {"PYTHONPATH": str(ROOT), **home, **(env or {})}
        super().__init__([*program, *rest], self.directory / "server.log", port=port, env=env, cwd=directory)

    def configure(self, **settings):
        (self.directory / "limits.yaml").write_text(yaml.safe_dump(settings))

    def get(self, path):
        """The status, and the worker that answered. Each call has a new connection, so any worker may."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request("GET", path, headers={"connection": "close"})
            response = connection.getresponse()
            return response.status, int(response.read())
        finally:
            connection.close()

    def answers(self, path):
        """`get`, or two Nones if the worker went away meanwhile."""
        try:
            return self.get(path)
        except (OSError, http.client.HTTPException):
            return None, None

    def workers(self, count):
        """The ids of that many workers, once each has answered."""
        seen = set()
        with ThreadPoolExecutor(8) as pool:
            wait_for(lambda: seen.update(pid for _, pid in pool.map(self.get, ["/pid"] * 32)) or len(seen) >= count)
        return seen

    def statuses(self, path, workers):
        """Ask until that many workers have answered, and at least 40 times."""
        replies = []
        with ThreadPoolExecutor(8) as pool:
            wait_for(lambda: replies.extend(pool.map(self.get, [path] * 40)) or len({p for _, p in replies}) >= workers)
        return Counter(status for status, _ in replies)

    def admitted(self):
        """What remained, and the worker, for each request that reached a handler."""
        return [tuple(map(int, line.split())) for line in (self.directory / "admitted").read_text().split("\n")[:-1]]

    def counters_directory(self):
        (path,) = Path("/dev/shm").glob(f"throttlewatch-counters-*-{self.popen.pid}")
        return path


def flood(directory, limit, *, kills, at_any_moment, options=""):
    """wrk against four gunicorn workers with no `store`, which are recycled and killed until the limit is spent.

    Workers kill themselves in a handler, unless `at_any_moment`: then a worker may die between charge and handler.
    """
    command = f"{GUNICORN} --max-requests {limit // 12} --max-requests-jitter {limit // 48} {options}"
    env = {} if at_any_moment else {"DIE_EVERY": str(limit // kills)}
    with Server(command, directory, env=env, policies={"p": {"limit": f"{limit}/day"}}) as server:
        url, chance = f"http://127.0.0.1:{server.port}/hit/p/everyone", random.Random(1)
        wrk = subprocess.Popen([require("wrk"), "-t1", "-c16", "-d1h", url], stdout=subprocess.DEVNULL)
        try:
            wait_for((server.directory / "admitted").exists)
            for number in range(1, kills + 1) if at_any_moment else ():
                wait_for(lambda due=limit * number // (kills + 1): len(server.admitted()) >= due, timeout=200)
                children = Path(f"/proc/{server.popen.pid}/task/{server.popen.pid}/children").read_text().split()
                with suppress(ProcessLookupError, IndexError):  # It was recycled just now.
                    os.kill(int(chance.choice(children)), signal.SIGKILL)
            wait_for(lambda: min(server.admitted(), default=(1,))[0] == 0, "the limit to be spent", timeout=200)
            time.sleep(0.5)  # Time for any worker that would admit more to do so.
        finally:
            wrk.kill()
            wrk.wait()
        admitted = server.admitted()
        return SimpleNamespace(
            admitted=len(admitted),
            spent_twice=len(admitted) - len({remaining for remaining, _ in admitted}),
            workers=len({pid for _, pid in admitted}),
            killed=server.output().count("SIGKILL"),
            recycled=server.output().count("Autorestarting"),
        )


def login_soak(directory, group, command, *, rounds=1, fault_seconds=1.0, service="soak"):
    """Four customers log in and attackers guess, while `group`'s primary is paused, filled and at last killed.

    One account is locked before the first fault, and one more comes under attack during each. Returns the statuses by
    account, and the server's log.
    """
    policies = {"account": {"limit": "5/15m", "key": "target", "count": "failures"}}
    statuses, victims, stop = defaultdict(Counter), ["victim-before"], threading.Event()

    def keep_trying(account, password):
        while not stop.is_set():
            name = account()
            status = server.get(f"/login/{name}/{password}")[0]
            with counting:
                statuses[name][status] += 1

    def every_victim_is_locked():
        since = {name: statuses[name][429] for name in victims}
        wait_for(lambda: all(statuses[name][429] > count + 20 for name, count in since.items()), "refusals")

    def shares_again(node):
        def is_used():
            server.get(f"/login/probe-{(number := time.monotonic_ns())}/wrong")
            return node.client.keys(f"*probe-{number}")

        wait_for(is_used, "Redis to be used again")
        wait_for(lambda: server.output().count("Redis is back") >= server.output().count("Redis is unavailable"))

    @contextmanager
    def killed():
        group.primary.kill()
        yield

    counting = threading.Lock()
    with (
        Server(command, directory, service=service, store=group.url, policies=policies) as server,
        ThreadPoolExecutor(7) as pool,
    ):
        server.workers(4)
        clients = [pool.submit(keep_trying, lambda n=n: f"customer-{n}", "right") for n in range(4)]
        clients += [pool.submit(keep_trying, lambda: random.choice(victims), "wrong") for _ in range(3)]
        try:
            every_victim_is_locked()
            for number, fault in enumerate([group.primary.paused, group.primary.full] * rounds + [killed]):
                with fault():
                    victims.append(f"victim-{number}-{fault.__name__}")
                    time.sleep(fault_seconds)
                    every_victim_is_locked()
                shares_again(group.replica if fault is killed else group.primary)
                every_victim_is_locked()
        finally:
            stop.set()
        for client in clients:
            client.result()
        return statuses, server.output()
