"""Java programs and libraries that tests use. Maven fetches their jars once, into `.cache/`."""

import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from tests.support.services import ROOT, require, unavailable

POM = """<project xmlns="http://maven.apache.org/POM/4.0.0">
<modelVersion>4.0.0</modelVersion><groupId>throttlewatch</groupId><artifactId>tests</artifactId><version>1</version>
<dependencies>{}</dependencies></project>"""
DEPENDENCY = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"


def jars(name, *artifacts):
    """The directory of these `group:artifact:version` and what they need. `name` must change with the versions."""
    directory = ROOT / ".cache" / name
    directory.parent.mkdir(exist_ok=True)
    with FileLock(f"{directory}.lock"):
        if not directory.exists():
            maven = require("mvn", "maven")
            with tempfile.TemporaryDirectory(dir=directory.parent) as scratch:
                dependencies = "".join(DEPENDENCY.format(*artifact.split(":")) for artifact in artifacts)
                Path(scratch, "pom.xml").write_text(POM.format(dependencies))
                command = [maven, "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
                result = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
                if result.returncode:
                    unavailable(f"needs {name}, which Maven could not fetch:\n{result.stdout[-1000:]}")
                Path(scratch, "jars").rename(directory)
    return directory


def java(name, *artifacts):
    """The start of a command line for a short run."""
    options = ["-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
    return [require("java", "default-jre-headless"), *options, "-cp", f"{jars(name, *artifacts)}/*"]
