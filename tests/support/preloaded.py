"""`python -m tests.support.preloaded MODULE ...` is `python -m MODULE ...`, by way of the fork server."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv, sys.path[0] = sys.argv[1:], ""
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
