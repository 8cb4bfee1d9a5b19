"""`throttlewatch sql`"""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from throttlewatch import ThrottlewatchError
from throttlewatch.cli.options import record_command, with_settings

if TYPE_CHECKING:
    from throttlewatch.server.settings import Settings

MAX_ROWS = 1_000_000
MAX_SECONDS = 300


@click.command()
@click.argument("query")
@click.option("--format", "form", type=click.Choice(["table", "csv", "json"], case_sensitive=False), default="table")
@with_settings
def sql(settings: "Settings", query: str, form: str) -> None:
    """Run one read-only SQL query. With - as QUERY, it is read from standard input."""
    from throttlewatch.analytics.user_sql.errors import place_of
    from throttlewatch.analytics.user_sql.export import to_csv
    from throttlewatch.analytics.user_sql.guard import MAX_QUERY_BYTES, QueryRefused, run_query, tables_for
    from throttlewatch.analytics.user_sql.sandbox.pool import start_sandbox
    from throttlewatch.cli.output import print_json, print_table
    from throttlewatch.state.people_records import local_actor

    if query == "-":
        query = sys.stdin.buffer.read(MAX_QUERY_BYTES + 1).decode(errors="surrogateescape")
    with settings.read_store() as store:
        if not store.url:
            start_sandbox()
        if settings.has_store:
            with settings.open_state() as state:
                record_command(state, "query", "ran a query", query)
                if store.url or "audit" in query:  # No server may be running on this state, to copy it.
                    from throttlewatch.analytics.admin.audit_copy import copy_audit

                    with suppress(ThrottlewatchError):
                        copy_audit(state, store)
        try:
            result = run_query(store, query, tables=tables_for(local_actor()), max_rows=MAX_ROWS, seconds=MAX_SECONDS)
        except QueryRefused as error:
            if place := place_of(error, query):
                raise ThrottlewatchError(f"line {place.line}, column {place.column}: {error}") from None
            raise
    if form == "json":
        print_json([dict(zip(result.columns, row, strict=True)) for row in result.rows])
    elif form == "csv":
        click.echo(to_csv(result.columns, result.rows).encode(), nl=False)
    else:
        print_table(result.columns, result.rows)
    if result.truncated:
        raise ThrottlewatchError(f"only the first {MAX_ROWS:,} rows are shown; narrow the query")
