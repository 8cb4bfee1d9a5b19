"""The `throttlewatch` command. A subcommand's module is imported only when it runs, so `--help` is quick."""

import importlib

import click

from throttlewatch import ThrottlewatchError

# name: (module in this package and its attribute, summary)
COMMANDS = {
    "demo": ("demo:demo", "Run a sample application and the whole pipeline."),
    "serve": ("serve:serve", "Run ingest, alerts and the dashboard."),
    "gate": ("gate:gate", "Apply a policy file for proxies and other languages."),
    "sql": ("sql:sql", "Run a read-only SQL query."),
    "import": ("logs:import_", "Store event files and other limiters' logs."),
    "replay": ("logs:replay", "Run an access log through a policy file."),
    "advise": ("advise:advise", "Recommend limits from measured demand, or from an access log."),
    "alerts": ("alerts:alerts", "Backtest, test, silence and acknowledge alerts."),
    "reports": ("reports:reports", "Preview a scheduled report, or send it now."),
    "overrides": ("overrides:overrides", "Block a caller, change its limit, or unlock it."),
    "mark": ("mark:mark", "Note a deploy or any other change on the charts."),
    "login": ("people:login", "Print a short-lived link that logs you in."),
    "tokens": ("people:tokens", "Create, list and revoke named tokens."),
    "audit": ("people:audit", "Show who did what."),
    "check": ("check:check", "Validate a policy, settings, rules or rule-test file."),
    "forget": ("maintenance:forget", "Erase one client's or one address's rows."),
    "backup": ("maintenance:backup", "Copy the store to a file."),
    "restore": ("maintenance:restore", "Load a backup into a store."),
    "move-state": ("move_state:move_state", "Move the state from SQLite to PostgreSQL."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, _, attribute = COMMANDS[cmd_name][0].partition(":")
        command: click.Command = getattr(importlib.import_module(f"{__package__}.{module}"), attribute)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except ThrottlewatchError as error:
            raise click.ClickException(str(error)) from None
        except ModuleNotFoundError as error:
            if (error.name or "").startswith("throttlewatch"):
                raise
            extra = "gate" if ctx.invoked_subcommand == "gate" else "server"
            raise click.ClickException(
                f"this command needs the {extra} extra ({error.name} is missing): pip install '.[{extra}]'"
            ) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="throttlewatch")
def main() -> None:
    """Exact observability and alerting for rate limits."""
