"""A stand-in for Windows: Python without `fcntl` and the POSIX parts of `os`."""

import os
import subprocess
import sys

from tests.support.limiter import Collector
from tests.support.services import ROOT

WITHOUT_FCNTL = """
import os, sys, warnings
warnings.filterwarnings("ignore", "only soft file lock")
sys.modules["fcntl"] = None
for name in ("fork", "register_at_fork", "O_DIRECTORY"):
    delattr(os, name)
from throttlewatch.limiter import Limiter, RateLimitMiddleware
with Limiter({"events": "events.jsonl", "policies": {"p": {"limit": "3/hour"}}}) as limiter:
    print(sum(limiter.hit("p", "k").allowed for _ in range(5)))
"""


def test_the_limiter_and_its_spool_work_where_there_is_no_fcntl(tmp_path):
    env = {**os.environ, "PYTHONPATH": str(ROOT), "THROTTLEWATCH_SPOOL_DIR": str(tmp_path / "spool")}
    run = subprocess.run([sys.executable, "-c", WITHOUT_FCNTL], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("3\n", "")
    assert len(Collector(tmp_path / "events.jsonl").rejections) == 2
    assert not list((tmp_path / "spool").rglob("*.zst*"))
