"""Turning fast loading on and off, in this process and in the workers that it starts.

`FastLoading` and `dataperf run --fast` both come here. It imports nothing heavy, since the command comes before the
script's own imports.
"""

import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from lightning_dataperf.kernels.replacement import Kernels
from lightning_dataperf.kernels.status import Status
from lightning_dataperf.measure.records import KernelStats
from lightning_dataperf.process import host
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.util.log import say, warn_fallback

_NO_NUMBA = (
    "Numba is missing, so no kernel speeds up Pillow's and torchvision's transforms. "
    "In your clone of lightning-dataperf, run: pip install '.[fast]'"
)
_lock = threading.RLock()
_current: "FastSession | None" = None


class FastSession:
    """A process has one at a time, which lasts until each `start` has had its `stop`."""

    def __init__(self, status: Status | None = None) -> None:
        """A spawned worker passes its parent's `status`. It only takes part, and never ends the session."""
        self._owner = None if status else os.getpid()
        self._status, self._patches, self._starts = status or Status(), Patches(), 0
        self._kernels: Kernels | None = None
        self._has_transport = os.name == "posix"

    def __reduce__(self) -> tuple[Any, ...]:
        return _join, (self._status,)

    def stats(self) -> KernelStats:
        return self._status.stats()

    def stop(self) -> None:
        global _current
        with _lock:
            self._starts -= 1
            if self._starts:
                return
            _current = None
            self._patches.remove()
        if os.getpid() == self._owner:
            self._status.ended[0] = True  # For workers that live on.
            self.say_what_ran()

    def say_what_ran(self) -> None:
        if ran := self.stats().ran:
            say(f"these kernels ran, with the libraries' exact results: {', '.join(ran)}.", host.local_rank())
        elif self._kernels is not None:
            say("no kernel ran. They cover RGB pictures, in workers that start while they are on.", host.local_rank())

    def _install(self, quiet: bool) -> None:
        """Each part of fast loading starts here, and ends as `_patches` are removed."""
        self._patches.wrap(BaseProcess, "start", self._start_process, outermost=True)
        if importlib.util.find_spec("numba") is not None:
            self._kernels = Kernels(self._patches, self._status)
        elif not quiet:
            say(_NO_NUMBA, host.local_rank())

    def _start_process(self, inner: Callable[[Any], None], process: Any) -> None:
        """`spawn` and `forkserver` pickle the process object, and with it this session, which then joins in."""
        if self._kernels is not None:
            self._kernels.load()
        rings = self._equip(process)
        process.__dict__ = {"_dataperf_fast": self, **vars(process)}
        try:
            return inner(process)
        finally:
            del process._dataperf_fast
            if rings is not None:
                process._dataperf_rings = rings

    def _equip(self, process: Any) -> object:
        if self._has_transport and "torch.utils.data" in sys.modules:
            try:
                from lightning_dataperf.fast import workers

                return workers.equip(process, self._status)
            except Exception as error:
                self._has_transport = False
                warn_fallback("workers keep the stock transport", error)
        return None


def start(quiet: bool = False, status: Status | None = None) -> FastSession:
    global _current
    with _lock:
        if _current is None:
            _current = FastSession(status)
            try:
                _current._install(quiet)
            except Exception as error:
                _current._patches.remove()
                warn_fallback("fast loading could not start, and the run goes on without it", error)
        _current._starts += 1
        return _current


def current() -> FastSession | None:
    return _current


def _join(status: Status) -> FastSession:
    return start(quiet=True, status=status)
