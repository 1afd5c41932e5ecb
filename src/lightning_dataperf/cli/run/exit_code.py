"""Learning the script's exit code, which Python gives to no exit handler."""

import ctypes
import gc
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from lightning_dataperf.process.patches import Patches


class ExitCode:
    """Replaces the attribute `SystemExit.code`, and notes the value that the interpreter itself reads from it.

    `sys.exit`, `exit` and `raise SystemExit` all end in that read, and an exit that the script catches never gets
    there. Running the script inside a `try` would not reach the ranks that a launcher such as torchrun starts.
    """

    def __init__(self, patches: Patches) -> None:
        """It works until `patches` are removed."""
        self.failed = False
        self._stock = vars(SystemExit)["code"]
        _set_code_attribute(self)
        patches.on_remove(lambda: _set_code_attribute(self._stock))
        if sys.version_info < (3, 12):
            patches.wrap(sys, "exit", _exit_with_an_instance)

    def __get__(self, error: SystemExit | None, owner: type | None = None) -> Any:
        code = self._stock.__get__(error, owner)
        if sys._getframe().f_back is None:  # No Python code is calling, so it is the interpreter.
            self.failed = code is not None and not (isinstance(code, int) and code == 0)
        return code

    def __set__(self, error: SystemExit, code: Any) -> None:
        self._stock.__set__(error, code)

    def __delete__(self, error: SystemExit) -> None:
        self._stock.__delete__(error)


def _exit_with_an_instance(inner: Callable[..., NoReturn], *code: Any) -> NoReturn:
    """Before Python 3.12, `sys.exit` makes no `SystemExit` object, and so no attribute, until something catches it."""
    try:
        inner(*code)
    except SystemExit:
        raise


def _set_code_attribute(descriptor: Any) -> None:
    """`setattr` refuses a built-in class, so this writes to the dict behind its read-only view."""
    gc.get_referents(vars(SystemExit))[0]["code"] = descriptor
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
