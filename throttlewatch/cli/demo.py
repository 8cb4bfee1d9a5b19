"""`throttlewatch demo`"""

import click


@click.command()
@click.option("--port", type=click.IntRange(0, 65_535), default=0, help="The port to serve on.  [default: a free one]")
@click.option(
    "--app-only",
    is_flag=True,
    help="Run just the sample shop and its visitors, and send its events to THROTTLEWATCH_LIMITS__EVENTS.",
)
def demo(port: int, app_only: bool) -> None:
    """Run a sample shop, its visitors and the whole pipeline, in a temporary directory that is removed at the end."""
    from throttlewatch.demo import run

    if app_only:
        run.shop_alone(port)
    else:
        run.everything(port)
