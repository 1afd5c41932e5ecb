"""An exception from the user's code, on its way from a worker to the main process."""

import contextlib
import pickle
import traceback
import types
from typing import Any, NamedTuple

from lightning_dataperf.util.log import describe


class WorkerTraceback(Exception):
    """Shown as the cause of the user's exception, which loses its own traceback on the way."""


class Failure(NamedTuple):
    """The exception itself if it pickles, and else its text."""

    pickled: bytes | None
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        pickled = None
        with contextlib.suppress(Exception):
            # Pickle would call the user's `__init__` with `error.args`, which are often not its arguments.
            custom = isinstance(type(error).__init__, types.FunctionType)
            candidate = pickle.dumps(_WithoutInit(error) if custom else error)
            pickle.loads(candidate)
            pickled = candidate
        return cls(pickled, describe(error), "".join(traceback.format_exception(error)))

    def exception(self) -> Exception:
        error: Exception = pickle.loads(self.pickled) if self.pickled else RuntimeError(self.summary)
        error.__cause__ = WorkerTraceback(f"\n{self.traceback}")
        return error


class _WithoutInit:
    """Pickles as the exception, without calling its `__init__` again."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _exception, (type(self._error), self._error.args), vars(self._error)


def _exception(kind: type[Exception], args: tuple[Any, ...]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    return error
