"""The main module of the processes that render chat templates.

Jinja holds the GIL, and only a process can limit a template's memory. A new server's first batch waits for a worker to
start, so these modules import only Jinja and the standard library.
"""

import pickle
from collections.abc import Callable
from typing import Any

from feedline_server.operators.chat.errors import ConversationError, FatalTemplateError
from feedline_server.operators.chat.limits import TemplateLimits
from feedline_server.operators.chat.protocol import FormattedChat, RenderResult
from feedline_server.operators.chat.renderer import RowRenderer
from feedline_server.workers.task_loop import serve_tasks

_MAX_CACHED_RENDERERS = 32
_renderers: dict[str, RowRenderer] = {}


def run_task(settings_key: str, fetch_settings: Callable[[], bytes], task: bytes) -> bytes:
    """`task` holds each row's values by input name. Without rows, it only checks the template."""
    renderer = _renderers[settings_key] = (
        _renderers.pop(settings_key) if settings_key in _renderers else RowRenderer(pickle.loads(fetch_settings()))
    )
    if len(_renderers) > _MAX_CACHED_RENDERERS:
        del _renderers[next(iter(_renderers))]
    return pickle.dumps(_render_rows(renderer, pickle.loads(task), len(task)))


def _render_rows(renderer: RowRenderer, rows: list[dict[str, Any]], input_bytes: int) -> RenderResult:
    results: list[list[FormattedChat] | str] = []
    try:
        with TemplateLimits(renderer.settings.timeout_seconds, input_bytes) as limits:
            if not rows:
                renderer.check_template()
            for values in rows:
                limits.restart_timeout()
                try:
                    results.append(renderer.render_row(values))
                except ConversationError as error:
                    results.append(str(error))
    except (ConversationError, FatalTemplateError) as error:
        return RenderResult([""] * len(results), str(error))
    except MemoryError:
        return RenderResult([""] * len(results), "the chat template has exceeded its memory limit")
    return RenderResult(results)


if __name__ == "__main__":
    serve_tasks(run_task)
