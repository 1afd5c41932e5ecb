"""The first thing that runs in the script's process: start the clock, and lie in wait for its loaders."""

import atexit
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lightning_dataperf.cli.run import plain_loops, settings
from lightning_dataperf.measure.sampling.startup import process
from lightning_dataperf.util.log import warn_fallback


def boot() -> None:
    told = settings.current()
    if told is None:
        return
    try:
        # A spawned worker has no start-up of its own to report, and a spawned rank inherits its launcher's.
        if not any(word.startswith("from multiprocessing") for word in sys.orig_argv[1:]):
            process.watch_from_the_start(_failed)
        loops = plain_loops.PlainLoops(told)
        sys.meta_path.insert(0, _AfterImport(loops.patches()))
        atexit.register(loops.conclude)
    except Exception as error:
        _failed(error)


def _failed(error: Exception) -> None:
    warn_fallback("`dataperf run` could not watch all of this script, which goes on as it is", error)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Acts on a module once the script has imported it. Importing torch first would defeat its settings."""

    def __init__(self, actions: dict[str, Callable[[ModuleType], None]]) -> None:
        self._actions = actions

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        action = self._actions.pop(name, None)
        spec = importlib.util.find_spec(name) if action else None
        if action is None or spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            try:
                action(module)
            except Exception as error:
                _failed(error)

        loader.exec_module = exec_module
        return spec
