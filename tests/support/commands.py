"""Commands run in the test's own process, which is quicker than `pipeline.run`."""

from click.testing import CliRunner

from throttlewatch.cli.main import main


def invoke(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def command(*arguments, status=0, **options):
    """Also checks the exit status."""
    result = invoke(*arguments, **options)
    assert result.exit_code == status, result.output
    return result
