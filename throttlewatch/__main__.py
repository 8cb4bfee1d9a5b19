import gc
import os

from throttlewatch.workarounds import hide_numpy


def run() -> None:
    os.umask(0o077)  # What we and the engine write holds callers' names.
    hide_numpy()
    # Batches hold many objects and few cycles, and by default a tenth of the time goes to looking for those.
    gc.set_threshold(100_000)
    from throttlewatch.cli.main import main

    main(prog_name="throttlewatch")


if __name__ == "__main__":
    run()
