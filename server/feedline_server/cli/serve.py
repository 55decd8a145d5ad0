"""feedline serve. Its flags are the fields of Settings."""

import asyncio
import dataclasses
import inspect
import os
import re
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from feedline_server.cli.options import create_option, create_parameter, set_parameters
from feedline_server.common import logs
from feedline_server.common.parent_process import call_on_parent_exit
from feedline_server.common.settings import Settings, Size, format_size
from feedline_server.common.terminal import escape_control_characters

_UNITS = {"": 1} | {prefix: 1000**power for power, prefix in enumerate("kmgt", 1)}
_UNITS |= {prefix + "i": 1024**power for power, prefix in enumerate("kmgt", 1)}
_STARTUP_NOTICE_DELAY_SECONDS = 3
_STARTUP_NOTICE = "Still starting. The first start after an install compiles kernels, which are then cached."


def serve(specs: list[Path] | None, parent: int | None, **flags: Any) -> None:
    """Start a server for the stored datasets. Each spec file adds a dataset that is named after the file."""
    notice_timer = threading.Timer(_STARTUP_NOTICE_DELAY_SECONDS, print, [_STARTUP_NOTICE], {"file": sys.stderr})
    if sys.stderr.isatty():
        notice_timer.daemon = True
        notice_timer.start()
    from feedline_server.service import server

    settings = Settings(**{name: value for name, value in flags.items() if value is not None})
    logs.configure_logging(settings.log_format, settings.log_level)
    if parent:
        call_on_parent_exit(parent, lambda: os.kill(os.getpid(), signal.SIGTERM))

    def print_ready_line(ready: server.ServerInfo) -> None:
        notice_timer.cancel()
        addresses, probe_address, names = ready
        datasets = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "") or "none yet"
        probes = f"probes: {probe_address}; " if probe_address else ""
        print(
            escape_control_characters(
                f"Serving on {' '.join(addresses)} ({probes}store: {settings.store}; datasets: {datasets})"
            ),
            flush=True,
        )
        os.dup2(2, 1)  # Plugins may print, and this pipe may have no reader.

    asyncio.run(server.serve(settings, specs or [], print_ready_line))
    sys.stderr.flush()
    os._exit(0)  # The store is closed. A normal exit would wait for threads that are still filling caches.


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"((?:\d+|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?) ?((?:[kmgt]i?)?)b?", text.strip().lower())
    size = int(float(match[1].replace(",", "")) * _UNITS[match[2]]) if match else 0
    if size < 1:
        raise typer.BadParameter(f"{text!r} is not a size; write one like 1048576, 512MiB or 2GB")
    return size


def _create_setting_parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    value_type: Any
    default: Any = field.default
    typer_options: dict[str, Any] = {}
    if field.type is Size:
        value_type, default, typer_options = (
            int | None,
            None,
            {"parser": _parse_size, "metavar": "SIZE", "show_default": format_size(default)},
        )
    elif field.type == Sequence[str]:
        value_type, default, typer_options = list[str] | None, None, {"show_default": " ".join(default) or False}
    elif default is True:
        name = field.name.replace("_", "-")
        return create_parameter(field.name, bool, create_option(name, field.metadata["help"], is_negatable=True), True)
    else:
        value_type = field.type
        typer_options = {int: {"min": 1}, float: {"min": 0}}.get(value_type, {})
    return create_parameter(
        field.name,
        value_type,
        create_option(field.name.replace("_", "-"), field.metadata["help"], **typer_options),
        default,
    )


set_parameters(
    serve,
    [
        create_parameter(
            "specs", list[Path] | None, typer.Argument(help="YAML or JSON spec files, or directories of them.")
        ),
        *map(_create_setting_parameter, dataclasses.fields(Settings)),
        create_parameter(
            "parent", int | None, create_option("parent", "Stop when this parent process ends.", hidden=True)
        ),
    ],
)
