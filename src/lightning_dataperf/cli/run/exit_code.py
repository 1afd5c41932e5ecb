"""Learning the script's exit code, which Python gives to no exit handler."""

import ctypes
import functools
import gc
import sys
from collections.abc import Callable
from typing import Any, NoReturn


class ExitCode:
    """Stands in for the attribute `SystemExit.code`, and notes the value that the interpreter itself reads from it.

    `sys.exit`, `exit` and `raise SystemExit` all end in that read, and an exit that the script catches never gets
    there. Running the script inside a `try` would not reach the ranks that a launcher such as torchrun starts.
    """

    def __init__(self) -> None:
        self.failed = False
        self._stock, self._stock_exit = vars(SystemExit)["code"], sys.exit
        _set_code_attribute(self)
        if sys.version_info < (3, 12):
            sys.exit = _with_an_instance(sys.exit)

    def remove(self) -> None:
        if getattr(sys.exit, "__wrapped__", None) is self._stock_exit:
            sys.exit = self._stock_exit
        _set_code_attribute(self._stock)

    def __get__(self, error: SystemExit | None, owner: type | None = None) -> Any:
        code = self._stock.__get__(error, owner)
        if sys._getframe().f_back is None:  # No Python code is left to ask.
            self.failed = code is not None and not (isinstance(code, int) and code == 0)
        return code

    def __set__(self, error: SystemExit, code: Any) -> None:
        self._stock.__set__(error, code)

    def __delete__(self, error: SystemExit) -> None:
        self._stock.__delete__(error)


def _with_an_instance(inner: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    """Before Python 3.12, `sys.exit` makes no `SystemExit` object, and so no attribute, until something catches it."""

    @functools.wraps(inner)
    def exit_(*code: Any) -> NoReturn:
        try:
            inner(*code)
        except SystemExit:
            raise

    return exit_


def _set_code_attribute(descriptor: Any) -> None:
    """`setattr` refuses a built-in class, so this writes to the dict behind its read-only view."""
    gc.get_referents(vars(SystemExit))[0]["code"] = descriptor
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
