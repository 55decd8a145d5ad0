"""Registers the commands, and reports their errors."""

import sys
from typing import Annotated

import typer

from feedline.errors import FeedlineError
from feedline_server.cli import (
    datasets,
    export,
    migrate,
    profile,
    provenance,
    reload,
    report,
    serve,
    snapshots,
    stats,
    top,
)
from feedline_server.common.terminal import escape_control_characters

app = typer.Typer(
    help="A data service for model training, with exact resume.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
for command in (datasets.ls, datasets.describe, datasets.create, datasets.repin, datasets.rm, datasets.head):
    app.command()(command)
for command in (migrate.migrate, export.export, profile.profile, top.top, report.report):
    app.command()(command)
for command in (provenance.trace, provenance.progress, stats.stats, reload.reload):
    app.command()(command)
app.add_typer(snapshots.app, name="snapshots")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print("feedline", version("feedline"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print Feedline's version and exit.", callback=_print_version)
    ] = False,
) -> None:
    pass


def run() -> None:
    try:
        app(prog_name="feedline")
    except FeedlineError as error:
        lines = map(escape_control_characters, str(error).splitlines())
        sys.exit(f"feedline: {error.code.name}: " + "\n  ".join(lines))
