"""WorkerTuner."""

import logging
from collections import deque
from functools import partial
from typing import Any

from lightning_dataperf.callbacks.base import RunCallback, never_fatal
from lightning_dataperf.compat import lightning
from lightning_dataperf.loader.feed import Feed
from lightning_dataperf.loader.session import manage
from lightning_dataperf.loader.stream import Stream
from lightning_dataperf.loader.tuned_loader import ManagedLoader
from lightning_dataperf.loader.tuning.model import Setting
from lightning_dataperf.loader.tuning.steering import MAX_DECISIONS, Steering
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.report.schema import Decision
from lightning_dataperf.util import arguments
from lightning_dataperf.util.log import say

STATE_FORMAT = 1


class WorkerTuner(RunCallback):
    """Sets the worker count and prefetch depth of every loader while the job runs.

    Example::

        tuner = WorkerTuner()
        Trainer(callbacks=[tuner]).fit(model, loader)
        for decision in tuner.decisions:
            print(decision.step, decision.workers, decision.reason)

    Args:
        min_workers: Never use fewer workers for a loader than this, unless workers would change the data.
        max_workers: Never use more. By default the limit is this rank's share of the machine.
        seed: For random augmentation. By default the seed of `seed_everything`, else 0.
    """

    _LIVE = ("_run",)

    def __init__(self, min_workers: int = 0, max_workers: int | None = None, seed: int | None = None) -> None:
        super().__init__()
        self.min_workers, self.max_workers = arguments.worker_range(min_workers, max_workers)
        self.seed = arguments.optional_whole_number("seed", seed)
        self._decisions: deque[Decision] = deque(maxlen=MAX_DECISIONS)
        self._learned: dict[str, Setting] = {}
        self._trainer_token: str | None = None
        self._last_place: dict[str, tuple[tuple[object, ...], int]] = {}
        self._run: _Run | None = None

    @property
    def decisions(self) -> list[Decision]:
        """Each change of settings on this rank, with its `.step`, `.workers`, `.reason` and `.loader`."""
        return list(self._decisions)

    def state_dict(self) -> dict[str, Any]:
        learned = self._learned | (self._run.learned() if self._run else {})
        loaders = {name: {"workers": known.workers, "prefetch": known.prefetch} for name, known in learned.items()}
        return {"format": STATE_FORMAT, "loaders": loaders}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        try:
            if state_dict["format"] != STATE_FORMAT:
                raise ValueError(f"its format is {state_dict['format']}, and this release reads {STATE_FORMAT}")
            self._learned = {
                name: Setting(
                    arguments.whole_number("workers", known["workers"]),
                    arguments.whole_number("prefetch", known["prefetch"], 1),
                )
                for name, known in state_dict["loaders"].items()
            }
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            say(f"WorkerTuner cannot use its state in the checkpoint, and tunes afresh: {error}", 0, logging.WARNING)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.note_validation()

    def _attach(self, trainer: Any, patches: Patches) -> None:
        if trainer.state.fn == "fit":
            self._learned = {}  # Lightning restores a checkpoint after `setup`.
        if self._trainer_token != (token := lightning.identity(trainer)):
            self._trainer_token, self._last_place = token, {}
        lightning.training_batches(trainer)  # Falling back needs it too, so its absence must show now.
        self._run = _Run(self, trainer)
        lightning.wrap_loaders(patches, trainer, self._manage, outermost=False)

    @never_fatal
    def _manage(self, loop: str, index: int, loader: Any) -> ManagedLoader | None:
        return self._run.manage(loop, index, loader) if self._run else None

    def _detach(self, trainer: Any, status: str) -> None:
        run, self._run = self._run, None
        if run is not None:
            self._learned |= run.learned()
            run.close()

    def _results(self) -> dict[str, Any]:
        return {"_decisions": self._decisions, "_learned": self._learned}


class _Run:
    """The loaders of one `fit`, `validate`, `test` or `predict` call."""

    def __init__(self, tuner: WorkerTuner, trainer: Any) -> None:
        self._tuner, self._trainer = tuner, trainer
        self._steerings: dict[str, Steering] = {}
        self._loaders: dict[str, ManagedLoader] = {}

    def manage(self, loop: str, index: int, loader: Any) -> ManagedLoader | None:
        name = lightning.loader_name(loop, index)
        previous = self._loaders.get(name)
        if isinstance(loader, ManagedLoader):  # The user's own TunedLoader, or ours again.
            return None
        if previous is not None:
            if previous.loader is loader:
                return previous
            self._loaders.pop(name).close()
        if (session := manage(loader, self._steering(name))) is None:
            return None
        self._loaders[name] = ManagedLoader(loader, session, partial(self._place, loop, index, name))
        return self._loaders[name]

    def note_validation(self) -> None:
        for steering in self._steerings.values():
            steering.pauses += 1

    def learned(self) -> dict[str, Setting]:
        return {name: steering.policy.settled for name, steering in self._steerings.items() if steering.policy}

    def close(self) -> None:
        for name, loader in self._loaders.items():
            loader.close()
            self._steerings[name].conclude(loader)
        lightning.restore_loaders(self._trainer, ManagedLoader)

    def _steering(self, name: str) -> Steering:
        if name not in self._steerings:
            tuner, trainer = self._tuner, self._trainer
            steering = Steering(name, tuner.min_workers, tuner.max_workers, tuner._decisions.append)
            steering.rank, steering.local_ranks = trainer.global_rank, lightning.local_ranks(trainer)
            if trainer.state.fn == "fit":
                steering.step = partial(lightning.training_batches, trainer)
            steering.remembered = tuner._learned.get(name)
            self._steerings[name] = steering
        return self._steerings[name]

    def _place(self, loop: str, index: int, name: str, feed: Feed) -> Stream:
        """A pass's place in the run, in terms that a resumed run arrives at too."""
        trainer = self._trainer
        moment = "sanity" if trainer.sanity_checking else 0 if loop == "train" else lightning.training_batches(trainer)
        place = (arguments.resolve_seed(self._tuner.seed), trainer.global_rank, name, trainer.current_epoch, moment)
        last, repeats = self._tuner._last_place.get(name, (None, 0))
        repeats = repeats + 1 if place == last else 0  # A shorter loader cycles, or `predict` is called again.
        self._tuner._last_place[name] = (place, repeats)
        offset = lightning.batches_into_epoch(trainer) if loop == "train" else 0
        horizon = lightning.batch_limit(loop, lightning.loops(trainer)[loop], index)
        return Stream(feed, (*place, repeats), offset, horizon)
