"""What our callbacks share: both namespaces, patches that last for one run, and results from spawned ranks."""

import functools
import uuid
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from lightning_dataperf.compat import lightning
from lightning_dataperf.process import affinity
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.process.rank_result import RankResult
from lightning_dataperf.util.log import warn_fallback

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = type("Callback", lightning.bases("Callback"), {"__module__": __name__})

_T = TypeVar("_T")
_originals: "weakref.WeakValueDictionary[str, RunCallback]" = weakref.WeakValueDictionary()


def never_fatal(method: Callable[..., _T]) -> Callable[..., _T | None]:
    """For methods of a `RunCallback` that run none of the user's code: a failure in one switches the callback off."""

    @functools.wraps(method)
    def guarded(self: "RunCallback", *args: Any, **kwargs: Any) -> _T | None:
        try:
            return method(self, *args, **kwargs)
        except Exception as error:
            self._fail(error)
            return None

    return guarded


class RunCallback(Callback):
    """A callback that patches the trainer in `setup`, and removes its patches however the run ends."""

    _LIVE: tuple[str, ...] = ()
    """Attributes that belong to a running trainer, with `None` as their idle value. Copies do not get them."""

    def __init__(self) -> None:
        self._patches: Patches | None = None
        self._failed = False
        self._token = uuid.uuid4().hex
        _originals[self._token] = self

    @functools.cached_property
    def state_key(self) -> str:
        return type(self).__qualname__  # Lightning asks for this around every hook.

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), **dict.fromkeys(("_patches", *self._LIVE))}
        return {name: value for name, value in state.items() if name not in ("log", "log_dict")}

    @never_fatal
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end(trainer, "failed")  # A run that was cut off before its teardown.
        self._patches, self._failed = Patches(), False
        # Only in a spawned rank, and never removed: the launcher asks after teardown, and then this process ends.
        deliver = functools.partial(_deliver, self._token)
        lightning.send_to_launcher(Patches(), trainer, self._token, lambda: RankResult(deliver, self._results()))
        affinity.post()
        self._attach(trainer, self._patches)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end(trainer, "finished")

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(trainer, "interrupted" if isinstance(exception, (KeyboardInterrupt, SystemExit)) else "failed")

    @never_fatal
    def _end(self, trainer: Any, status: str) -> None:
        patches, self._patches = self._patches, None
        if patches is not None:
            patches.remove()
            self._detach(trainer, status)

    def _fail(self, error: Exception) -> None:
        if not self._failed:
            self._failed = True
            if self._patches is not None:
                self._patches.remove()
            warn_fallback(f"{type(self).__name__} failed, and the run goes on without it", error)

    def _attach(self, trainer: Any, patches: Patches) -> None:
        raise NotImplementedError

    def _detach(self, trainer: Any, status: str) -> None:
        raise NotImplementedError

    def _results(self) -> dict[str, Any]:
        """Attributes to set on the user's own instance, when this one is a copy in a spawned rank."""
        return {}


def _deliver(token: str, results: dict[str, Any]) -> None:
    if (original := _originals.get(token)) is not None:
        vars(original).update(results)
