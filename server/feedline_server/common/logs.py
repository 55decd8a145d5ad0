"""The server's log on standard error, as text or as JSON lines. Its fields contain neither tokens nor row data."""

import json
import logging
import os
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from feedline.errors import InvalidArgumentError
from feedline_server.common.terminal import escape_control_characters

#: The level of infrequent events that are not errors, such as the progress of a long task.
NOTICE = 25
_LEVELS = {"info": logging.INFO, "notice": NOTICE, "warning": logging.WARNING, "error": logging.ERROR}

_get_dataset: Callable[[], str] = str


def set_dataset_getter(get_dataset: Callable[[], str]) -> None:
    """Sets the function that names the dataset of the current task, which every log record includes."""
    global _get_dataset
    _get_dataset = get_dataset


def log_event(log: logging.Logger, name: str, level: int = logging.INFO, **fields: Any) -> None:
    """Logs the event `name`. Fields that are None or empty are omitted."""
    if log.isEnabledFor(level):
        present_fields = {key: value for key, value in fields.items() if value not in (None, "")}
        log.log(level, name.replace("_", " "), extra={"fields": {"event": name, **present_fields}})


def _get_fields(record: logging.LogRecord) -> dict[str, Any]:
    return ({"dataset": name} if (name := _get_dataset()) else {}) | getattr(record, "fields", {})


class _TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f" {key}={value!r}" for key, value in _get_fields(record).items() if key != "event")
        return escape_control_characters(super().formatMessage(record) + "".join(fields))

    def formatException(self, ei: Any) -> str:
        return "\n".join(map(escape_control_characters, super().formatException(ei).split("\n")))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_get_fields(record),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


_FORMATS = {"text": _TextFormatter, "json": _JsonFormatter}


def configure_logging(format: str, level: str) -> None:
    """Installs the log handler, and exports `format` and `level` to the environment for worker processes."""
    level = level or ("info" if format == "json" else "notice")
    for flag, value, choices in (("--log-format", format, _FORMATS), ("--log-level", level, _LEVELS)):
        if value not in choices:
            raise InvalidArgumentError(f"{flag} is {value!r}; it must be one of {', '.join(choices)}")
    os.environ.update(FEEDLINE_LOG_FORMAT=format, FEEDLINE_LOG_LEVEL=level)
    handler = logging.StreamHandler()
    handler.setFormatter(_FORMATS[format]())
    logging.addLevelName(NOTICE, "NOTICE")
    # Libraries' info messages can contain URLs and headers, so only their warnings and errors are logged.
    logging.basicConfig(level=max(_LEVELS[level], logging.WARNING), handlers=[handler])
    logging.getLogger("feedline_server").setLevel(_LEVELS[level])
    logging.captureWarnings(True)


def configure_from_environment() -> None:
    configure_logging(os.environ.get("FEEDLINE_LOG_FORMAT", "text"), os.environ.get("FEEDLINE_LOG_LEVEL", ""))
