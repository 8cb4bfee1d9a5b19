import gc
import os
import sys


def run() -> None:
    os.umask(0o077)  # What we and the engine write holds callers' names.
    # These come with chDB, and Arrow loads them if it can. We use neither, and they take half a second.
    sys.modules.update(dict.fromkeys(["numpy", "pandas"]))  # type: ignore[arg-type]
    # Batches hold many objects and few cycles, and by default a tenth of the time goes to looking for those.
    gc.set_threshold(100_000)
    from throttlewatch.cli.main import main

    main(prog_name="throttlewatch")


if __name__ == "__main__":
    run()
