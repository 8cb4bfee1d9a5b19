import sys


def run() -> None:
    # These come with chDB, and Arrow loads them if it can. We use neither, and they take half a second.
    sys.modules.update(dict.fromkeys(["numpy", "pandas"]))  # type: ignore[arg-type]
    from throttlewatch.cli.main import main

    main(prog_name="throttlewatch")


if __name__ == "__main__":
    run()
