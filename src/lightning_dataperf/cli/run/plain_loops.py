"""Timing the loaders of a script that has no Trainer. Their classes are patched, so its objects stay as they are."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lightning_dataperf.cli.run.exit_code import ExitCode
from lightning_dataperf.cli.run.settings import Settings
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.sampling.startup import process
from lightning_dataperf.util.log import say, warn_fallback

if TYPE_CHECKING:
    from lightning_dataperf.cli.run.plain_run import PlainRun

_LAUNCHER = "torch.distributed.launcher.api"


class PlainLoops:
    def __init__(self, told: Settings) -> None:
        self._told = told
        self._run: PlainRun | None = None
        self._inside, self._over = False, False
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._exit_code = ExitCode()
        process.on_claim = self._give_way
        self._tuned_classes: list[type] = []
        labels.on_tuned_loader.append(self._patch_tuned)

    def patches(self) -> dict[str, Callable[[ModuleType], None]]:
        """What to do to each of these modules once it is imported."""
        return {
            "torch.utils.data.dataloader": lambda module: self._patch(module.DataLoader, module._BaseDataLoaderIter),
            "torchdata.stateful_dataloader.stateful_dataloader": lambda module: self._patch(module.StatefulDataLoader),
        }

    def conclude(self) -> None:
        if self._over or os.getpid() != self._pid:
            return
        error = getattr(sys, "last_value", None)
        failed = error is not None or self._exit_code.failed
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed" if failed else "finished"
        own_process = self._pid == self._told.pid
        if self._run is not None or (status == "interrupted" and own_process and "torch" in sys.modules):
            self._ours("conclude", status)  # Ctrl-C in a long start-up still says what that was doing.
            if status == "interrupted":
                # Any `exec`, as in importing a data class, makes Python forget that it must exit by SIGINT.
                with contextlib.suppress(KeyboardInterrupt):
                    exec("raise KeyboardInterrupt")
        elif status == "finished" and own_process and not (process.has_trainer or _LAUNCHER in sys.modules):
            say("this process has no report of its own: it made no Trainer, and its main thread used no DataLoader.")

    def _give_way(self) -> None:
        """A Trainer begins. What came before it is part of its start-up."""
        run, self._run, self._over = self._run, None, True
        self._exit_code.remove()
        if run is not None and os.getpid() == self._pid:
            run.discard()

    def _patch_tuned(self, loader_class: type) -> None:
        from lightning_dataperf.measure.loop import TimedPass

        self._tuned_classes.append(loader_class)
        self._patch(loader_class, TimedPass)

    def _patch(self, loader_class: Any, iterator_class: Any = None) -> None:
        for name in ("__iter__", "_get_iterator"):  # A subclass with its own `__iter__` may call only the second.
            if hasattr(loader_class, name):
                setattr(loader_class, name, self._timed(getattr(loader_class, name), "begin_pass", "pass_begun"))
        if iterator_class is not None:
            iterator_class.__next__ = self._timed(iterator_class.__next__, "begin_fetch", "fetched")

    def _timed(self, inner: Callable[[Any], Any], before: str, after: str) -> Callable[[Any], Any]:
        @functools.wraps(inner)
        @labels.plain_loop
        def timed(subject: Any) -> Any:
            if not (self._applies() and self._ours(before, subject)):
                return inner(subject)
            self._inside = True
            try:
                result = inner(subject)
            except BaseException:
                self._ours("give_up")
                raise
            finally:
                self._inside = False
            self._ours(after, result)
            return result

        return timed

    def _applies(self) -> bool:
        """Not in a worker, a prefetching thread or another loader: it is not there that the loop waits."""
        if self._inside or self._over or threading.get_ident() != self._thread or os.getpid() != self._pid:
            return False
        return sys.modules["torch.utils.data"].get_worker_info() is None

    def _ours(self, method: str, *arguments: Any) -> Any:
        if self._over:
            return None
        try:
            if self._run is None:
                from lightning_dataperf.cli.run.plain_run import PlainRun

                self._run = PlainRun(self._told, self._tuned_classes)
            return getattr(self._run, method)(*arguments)
        except Exception as error:
            self._over = True
            warn_fallback("timing the script's loaders failed, and it goes on untimed", error)
            return None
