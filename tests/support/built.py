"""Programs from npm, Go and Debian. Each is fetched once into `.cache/`, and again when its pins change."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from tests.support.services import ROOT, require, unavailable


def _built(name, pins, *commands, copy=None, env=None):
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in pins)).hexdigest()[:8]
    directory = ROOT / ".cache" / (f"{name}-{digest}" if pins else name)
    directory.parent.mkdir(exist_ok=True)
    with FileLock(f"{directory}.lock"):
        if not directory.exists():
            with tempfile.TemporaryDirectory(dir=directory.parent) as scratch:
                work = Path(scratch, name)
                shutil.copytree(copy, work) if copy else work.mkdir()
                for program, *arguments in commands:
                    done = subprocess.run([require(program), *arguments], cwd=work, env=env, capture_output=True)
                    if done.returncode:
                        unavailable(f"needs {name}, which {program} could not fetch:\n{done.stderr.decode()[-1000:]}")
                work.rename(directory)
    return directory


def npm_packages(source):
    """A directory with the `node_modules` of the lock file in `source`."""
    install = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
    return _built(source.name, [source / "package-lock.json"], install, copy=source)


def go_program(name):
    """Built from the directory of that name beside this file. Optimizing it would take a third longer."""
    source, build = Path(__file__).with_name(name), ["go", "build", "-gcflags=all=-N -l", "-o", "program"]
    return _built(name, sorted(source.iterdir()), build, copy=source, env=os.environ | {"CGO_ENABLED": "0"}) / "program"


def debian_program(package):
    """Unpacked and not installed, so that no service starts and none of the package's scripts runs."""
    unpack = ["sh", "-c", "dpkg-deb --extract *.deb . && rm *.deb"]
    return _built(f"debian-{package}", [], ["apt-get", "download", package], unpack) / "usr/bin" / package
