"""Runs every `bench_*.py`, each in a process of its own, and prints one table of ratios."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

from benchmarks.table import print_table

SUITES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("--quick", action="store_true", help="small inputs only")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        for row in importlib.import_module(f"benchmarks.bench_{options.suites[0]}").run(options.quick):
            print(row, flush=True)
        return
    print_table([])
    sys.stdout.flush()
    command = [sys.executable, "-m", "benchmarks", "--child", *(["--quick"] if options.quick else [])]
    failed = [suite for suite in options.suites or SUITES if subprocess.run([*command, suite]).returncode]
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
