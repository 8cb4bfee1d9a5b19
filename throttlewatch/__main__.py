import gc
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class _FinderWithoutNumpy(PathFinder):
    """NumPy and pandas come with chDB, and Arrow loads them if it can. We use neither, and they take half a second.

    They must seem not to be installed: psycopg takes a None in `sys.modules` for the module.
    """

    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return None if fullname in ("numpy", "pandas") else super().find_spec(fullname, path, target)


def run() -> None:
    os.umask(0o077)  # What we and the engine write holds callers' names.
    sys.meta_path[:] = [_FinderWithoutNumpy if finder is PathFinder else finder for finder in sys.meta_path]
    # Batches hold many objects and few cycles, and by default a tenth of the time goes to looking for those.
    gc.set_threshold(100_000)
    from throttlewatch.cli.main import main

    main(prog_name="throttlewatch")


if __name__ == "__main__":
    run()
