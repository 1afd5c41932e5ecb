"""Acting on a module as soon as the user's code has imported it, without importing it ourselves."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from lightning_dataperf.process.patches import Patches


def when_imported(
    patches: Patches, name: str, action: Callable[[ModuleType], None], fail: Callable[[Exception], None]
) -> None:
    """Calls `action` now if the module is loaded, and else once it is, unless `patches` have been removed by then."""

    def guarded(module: ModuleType) -> None:
        try:
            action(module)
        except Exception as error:
            fail(error)

    if (module := sys.modules.get(name)) is not None:
        guarded(module)
    else:
        finder = _AfterImport(name, guarded)
        sys.meta_path.insert(0, finder)
        patches.on_remove(lambda: sys.meta_path.remove(finder) if finder in sys.meta_path else None)


class _AfterImport(importlib.abc.MetaPathFinder):
    """An import hook for one module. It stays until that has run, since a library may only ask whether it exists."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action
        self._searching = self._started = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching or self._started:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        patches = Patches()

        def exec_module(inner: Callable[[ModuleType], None], module: ModuleType) -> None:
            patches.remove()
            self._started = True  # OpenCV imports its own name again as it loads.
            try:
                inner(module)
            except BaseException:
                self._started = False
                raise
            if self in sys.meta_path:
                self._action(sys.modules.get(name, module))

        patches.wrap(spec.loader, "exec_module", exec_module)
        return spec
