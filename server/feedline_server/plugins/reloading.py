"""Loads new versions of the plugins into a running server."""

import threading

from feedline.errors import FailedPreconditionError
from feedline_server.plugins import loading
from feedline_server.plugins.loading import PluginFunction
from feedline_server.plugins.module_sources import read_current_sources, replace_modules
from feedline_server.runtime.environment import RuntimeEnvironment

_lock = threading.Lock()


def reload_plugins(environment: RuntimeEnvironment) -> dict[str, str]:
    """Replaces the functions that new datasets call, and returns their versions. An error changes nothing."""
    with _lock:
        old_functions: dict[str, PluginFunction] = {**environment.functions}
        sources = {name: source for function in old_functions.values() for name, source in function.sources.items()}
        loading.list_entry_points.cache_clear()
        with replace_modules(read_current_sources(sources)):
            origins = loading.list_origins(environment.settings.plugin)
            functions = loading.index_by_name(map(loading.import_functions, origins))
            retired = [old for name, old in old_functions.items() if not old.is_same_version(functions.get(name))]
            for function in retired:
                if function.deferred_import:
                    raise FailedPreconditionError(
                        f"function {function.spec.name!r} has changed, but it imports {function.deferred_import} "
                        "inside a function, so its running streams could mix old and new code; restart the server, "
                        "and move that import to the top of its module"
                    )
        # An unchanged function stays as it is, so that whatever its module has loaded is not held twice.
        functions |= {name: old for name, old in old_functions.items() if old.is_same_version(functions.get(name))}
        for function in functions.values():
            loading.register_function(function)
        environment.retired_functions = [*retired, *environment.retired_functions]
        environment.functions = functions
        return {name: function.spec.version for name, function in functions.items()}
