"""The first thing that runs in the script's process: it starts timing start-up, and patches the loader classes.

Nothing here imports torch, since the script may set environment variables that torch reads as it loads.
"""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from lightning_dataperf.cli.run import settings
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.sampling.startup import process
from lightning_dataperf.process.imports import when_imported
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.util.log import logger, say, warn_fallback

if TYPE_CHECKING:
    from lightning_dataperf.cli.run.plain_run import OnResult, PlainRun

_T = TypeVar("_T")
_LAUNCHER = "torch.distributed.launcher.api"
exit_code: object = None
"""What the command's own script gave to `sys.exit`. Any other process knows only of an uncaught exception."""


def boot() -> None:
    options = settings.current()
    if options is None:
        return
    logger.propagate = False  # Hydra and others send the root logger to standard output, which is the script's.
    try:
        # A spawned worker has no start-up of its own to report, and a spawned rank inherits its launcher's.
        # Both get the decode cache and fast loading from the process that starts them.
        if not any(word.startswith("from multiprocessing") for word in sys.orig_argv[1:]):
            process.sample_from_now(_failed)
            if options.cache_dir is not None:
                _start_decode_cache(Path(options.cache_dir), options.cache_bytes, options.pid == os.getpid())
            if options.fast:
                _start_fast_loading(options.pid == os.getpid())
        atexit.register(_ScriptHooks(options).at_exit)
    except Exception as error:
        _failed(error)


def _start_decode_cache(root: Path, max_bytes: int | None, own_process: bool) -> None:
    """Every Python program that the script starts comes here, so those that decode nothing say nothing."""
    from lightning_dataperf.cache.decoders.job import DecodeJob
    from lightning_dataperf.cache.decoders.session import Session

    session = Session(DecodeJob(root, max_bytes), os.getpid())
    session.start(quiet=not own_process)

    def stop() -> None:
        stats = session.stats()
        if session.is_on:
            session.end_job(quiet=not (stats.hits or stats.misses or (own_process and _LAUNCHER not in sys.modules)))

    atexit.register(stop)


def _start_fast_loading(own_process: bool) -> None:
    from lightning_dataperf.fast import session as fast

    session, pid = fast.start(quiet=not own_process), os.getpid()

    @atexit.register
    def say_what_ran() -> None:
        if os.getpid() == pid and (session.stats().ran or (own_process and _LAUNCHER not in sys.modules)):
            session.say_what_ran()


def _failed(error: Exception) -> None:
    warn_fallback("`dataperf run` could not watch all of this script, which goes on as it is", error)


class _ScriptHooks:
    """Sends a script's calls of its loaders to a `PlainRun`, until a Trainer begins or the script exits.

    It patches the loaders' classes, so the script's own objects stay as they are.
    """

    def __init__(self, options: settings.RunSettings) -> None:
        self._options, self._patches = options, Patches()
        self._run: PlainRun | None = None
        self._inside: object = None
        """The loader or iterator that is being timed now."""
        self._stopped = False
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._tuned_classes: list[type] = []
        for module, patch in (
            ("torch", self._watch_optimisers),
            ("torch.utils.data.dataloader", self._patch_torch),
            ("torchdata.stateful_dataloader.stateful_dataloader", lambda m: self._patch(m.StatefulDataLoader)),
        ):
            when_imported(self._patches, module, patch, _failed)
        labels.on_tuned_loader.append(self._patch_tuned)
        labels.on_generator_loader.append(self._patch_generator)
        process.on_trainer_start = self._stop

    def at_exit(self) -> None:
        if self._stopped or os.getpid() != self._pid:
            return
        error = getattr(sys, "last_value", None)
        failed = error is not None or exit_code not in (None, 0)
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed" if failed else "finished"
        own_process, run = self._pid == self._options.pid, self._run
        if run is not None and not (own_process or run.has_steps or status != "finished"):
            self._stop()  # A helper of the training job, which only looked at a batch.
            return
        saw_a_loader = run is not None
        # With no step, the report still says what start-up was doing. A launcher's ranks have their own reports.
        only_started = own_process and not (process.has_trainer or _LAUNCHER in sys.modules)
        if saw_a_loader or ((only_started or (own_process and status == "interrupted")) and "torch" in sys.modules):
            self._guarded(lambda run: run.finish(status))
            if status == "interrupted":
                # Any `exec`, as in importing a data class, makes Python forget that it must exit by SIGINT.
                with contextlib.suppress(KeyboardInterrupt):
                    exec("raise KeyboardInterrupt")
        if status == "finished" and only_started and not saw_a_loader:
            say("this process made no Trainer, and its main thread used no DataLoader, so no step was timed.")
        self._patches.remove()

    def _stop(self) -> None:
        """Stop timing, and save no report. If a Trainer begins, the loops before it count as its start-up."""
        run, self._run, self._stopped = self._run, None, True
        self._patches.remove()
        if run is not None and os.getpid() == self._pid:
            run.discard()

    def _watch_optimisers(self, torch: Any) -> None:
        from lightning_dataperf.measure.optimiser import optimiser_steps

        (listeners := optimiser_steps().listeners).append(self._on_optimiser_step)
        self._patches.on_remove(partial(listeners.remove, self._on_optimiser_step))

    def _on_optimiser_step(self, optimiser: object) -> None:
        """An optimiser that steps within `backward` may do so on another thread."""
        if self._is_the_loop() or (self._run is not None and self._inside is None and os.getpid() == self._pid):
            self._guarded(lambda run: run.on_optimiser_step(optimiser))

    def _patch_torch(self, module: Any) -> None:
        if self._options.tune and not self._stopped:  # First, so that it lies beneath the timing.
            self._patches.wrap(module.DataLoader, "_get_iterator", self._tuned)
        self._patch(module.DataLoader, module._BaseDataLoaderIter)

    def _tuned(self, inner: Callable[[Any], _T], loader: Any) -> _T:
        """Only a loader that the loop itself starts, and none that a dataset starts as it loads."""
        starts = self._inside is loader and threading.get_ident() == self._thread and os.getpid() == self._pid
        make = self._guarded(lambda run: run.iterator_maker(loader)) if starts else None
        return inner(loader) if make is None else make(partial(inner, loader))

    def _next_of_ours(self, inner: Callable[[Any], _T], iterator: Any) -> _T:
        """A loader that a dataset runs inside itself, as TorchIO's `Queue` does, is left alone."""
        if self._run is not None and self._inside is not None and self._run.tunes(iterator):
            iterator.leave_to_the_stock_loader(None)
        return inner(iterator)

    def _patch_tuned(self, loader_class: type) -> None:
        from lightning_dataperf.measure.loop import TimedPass

        self._tuned_classes.append(loader_class)
        self._patch(loader_class, TimedPass)

    def _patch_generator(self, loader_class: type) -> None:
        if not self._stopped:
            self._patches.wrap(loader_class, "__iter__", self._each_timed)

    def _each_timed(self, inner: Callable[[Any], Any], loader: Any) -> Iterator[Any]:
        batches = self._timed(lambda run, it: run.begin_pass(it), inner, loader)
        with contextlib.closing(batches), contextlib.suppress(StopIteration):
            while True:
                yield self._timed(lambda run, it: run.begin_fetch(it), next, batches)

    def _patch(self, loader_class: type, iterator_class: type | None = None) -> None:
        if self._stopped:
            return
        for name in ("__iter__", "_get_iterator"):  # A subclass with its own `__iter__` may call only the second.
            if hasattr(loader_class, name):
                self._patches.wrap(loader_class, name, partial(self._timed, lambda run, it: run.begin_pass(it)))
        if iterator_class is not None:
            self._patch_iterator(iterator_class)

    def _patch_iterator(self, iterator_class: type) -> None:
        self._patches.wrap(iterator_class, "__next__", partial(self._timed, lambda run, it: run.begin_fetch(it)))

    @labels.plain_loop
    def _timed(self, begin: "Callable[[PlainRun, Any], OnResult | None]", inner: Callable[[Any], _T], it: Any) -> _T:
        """`it` is a loader or its iterator. Only our own calls are guarded, so the user's exceptions pass."""
        if not self._is_the_loop() or (on_result := self._guarded(lambda run: begin(run, it))) is None:
            return inner(it)
        self._inside = it
        try:
            result = inner(it)
        except BaseException:
            self._guarded(lambda run: run.abandon_step())
            raise
        finally:
            self._inside = None
        self._guarded(lambda run: on_result(result))
        return result

    def _is_the_loop(self) -> bool:
        """False in a worker, a prefetching thread or another loader, since the loop does not wait there."""
        if self._inside is not None or threading.get_ident() != self._thread or os.getpid() != self._pid:
            return False
        return sys.modules["torch.utils.data"].get_worker_info() is None

    def _guarded(self, action: "Callable[[PlainRun], _T]") -> _T | None:
        if self._stopped:
            return None
        try:
            if self._run is None:
                from lightning_dataperf.cli.run.plain_run import PlainRun

                self._run = PlainRun(self._options, self._tuned_classes, self._patches)
                if self._options.tune:
                    from lightning_dataperf.loader.attach import LoaderIterator

                    self._patch_iterator(LoaderIterator)
                    self._patches.wrap(LoaderIterator, "__next__", self._next_of_ours)
            return action(self._run)
        except Exception as error:
            with contextlib.suppress(Exception):
                self._stop()
            warn_fallback("timing the script's loaders failed, and it goes on untimed and untuned", error)
            return None
