"""`forget` and `restore`, against those of the last release on the same rows.

The release fills a store, adds two days of demand reports and backs it up. Each is a whole command, timed from start to
exit: `restore` into a new directory, and `forget` in a copy of the store. One client has a hundredth of the rejections,
so every part is rewritten. The other is in no table. Both releases must print the same counts.
"""

import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import release
from benchmarks.table import Row

_ADD_DEMAND = """
import sys
from pathlib import Path
from benchmarks.timings.__main__ import DEMAND, EventStore
with EventStore(Path(sys.argv[1])) as store:
    store.command(DEMAND, {"minutes": 2 * 1440, "clients": int(sys.argv[2]), "listed": 500})
"""


def prepare(directory: Path, rejections: int) -> None:
    for tree, data in zip(release.trees(), release.stores(rejections, directory), strict=True):
        release.python(tree, _ADD_DEMAND, data, release.clients(rejections))
    release.command(release.checkout(), "backup", directory / "backup.zip", "--data", directory / "release")


def compare(directory: Path, rejections: int) -> Iterator[Row]:
    for what, arguments, target in (
        ("`restore`", ["restore", directory / "backup.zip"], 2),
        ("`forget`, a busy client", ["forget", "--client", "client-9"], 5),
        ("`forget`, an unknown name", ["forget", "--client", "nobody@example.org"], 5),
    ):
        seconds, counts, data = [], [], directory / "data"
        for tree, store in zip(release.trees(), ("upgraded", "release"), strict=True):
            if arguments[0] == "forget":
                shutil.copytree(directory / store, data, symlinks=True)
            took, printed = release.command(tree, *arguments, "--data", data)
            seconds.append(took)
            counts.append(set(re.findall(r"(\w+) +([1-9]\d*)", printed)))
            shutil.rmtree(data)
        assert counts[0] == counts[1], counts
        yield Row(f"{what}, {rejections / 1e6:g}M rejections", *seconds, "s", release.NAME, target)


def run(quick: bool) -> Iterator[Row]:
    rejections = 500_000 if quick else 3_000_000
    with tempfile.TemporaryDirectory() as scratch:
        prepare(Path(scratch), rejections)
        yield from compare(Path(scratch), rejections)
