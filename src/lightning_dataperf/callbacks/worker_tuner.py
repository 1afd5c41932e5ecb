"""WorkerTuner.

Its state is `{"format": 1, "loaders": {"train": {"workers": 8, "prefetch": 2}, "val[1]": ...}}`. With no `seed` it also
saves each rank's seeds under `SEEDS_KEY`, as `loader/run_seeds.py` lays them out.
"""

import logging
from collections import deque
from functools import partial
from typing import Any

from lightning_dataperf.callbacks.base import RunCallback, never_fatal
from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.compat import lightning
from lightning_dataperf.loader import wrappers
from lightning_dataperf.loader.attach import AttachedLoader, Attachment
from lightning_dataperf.loader.managed import ManagedLoader, TrainerLoader, is_tuned
from lightning_dataperf.loader.run_seeds import RunSeeds
from lightning_dataperf.loader.seeds import EpochPosition
from lightning_dataperf.loader.tuning.model import Setting
from lightning_dataperf.loader.tuning.policy import Policy
from lightning_dataperf.loader.tuning.registry import MAX_DECISIONS, TunerRegistry
from lightning_dataperf.loader.tuning.tuner import MakePolicy, Tuner
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.report.schema import Decision, LoaderPlacement
from lightning_dataperf.util import arguments
from lightning_dataperf.util.log import say

STATE_FORMAT = 1
SEEDS_KEY = "lightning_dataperf.seeds"
"""In a checkpoint, beside the callbacks' states."""


class WorkerTuner(RunCallback):
    """Sets the worker count and prefetch depth of every loader while the job runs.

    Example::

        tuner = WorkerTuner()
        Trainer(callbacks=[tuner]).fit(model, loader)
        for decision in tuner.decisions:
            print(decision.step, decision.workers, decision.reason)

    Args:
        min_workers: Never use fewer workers than this, even if memory is short, unless workers would change the data.
        max_workers: Never use more. By default the limit is this rank's share of the machine.
        seed: For random augmentation. By default it follows the random state, as the stock loader's does.
        ray_address: "auto", or the "host:port" of a running Ray cluster, whose other nodes then load too whenever this
            one cannot keep up. The dataset and its code are sent there. `max_workers` counts only the local workers.
    """

    _LIVE = ("_run", "_seeds")
    _make_policy: MakePolicy = Policy

    def __init__(
        self,
        min_workers: int = 0,
        max_workers: int | None = None,
        seed: int | None = None,
        ray_address: str | None = None,
    ) -> None:
        super().__init__()
        self.min_workers, self.max_workers = arguments.worker_range(min_workers, max_workers)
        self.seed = arguments.optional_whole_number("seed", seed)
        self.ray_address = arguments.ray_address("ray_address", ray_address, max_workers)
        self._decisions: deque[Decision] = deque(maxlen=MAX_DECISIONS)
        self._learned: dict[str, Setting] = {}
        self._placed: dict[str, LoaderPlacement] = {}
        self._trainer_token: str | None = None
        self._seeds: RunSeeds | None = None
        self._run: _TunedRun | None = None

    @property
    def decisions(self) -> list[Decision]:
        """The latest changes: `.step`, `.workers`, `.remote_workers`, `.prefetch_factor`, `.reason`, `.loader`."""
        return list(self._decisions)

    @property
    def _placements(self) -> list[LoaderPlacement]:
        return list((self._placed | (self._run.tuners.placements() if self._run else {})).values())

    def state_dict(self) -> dict[str, Any]:
        learned = self._learned | (self._run.tuners.learned() if self._run else {})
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

    @never_fatal
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._seeds is not None and self.seed is None:
            checkpoint[SEEDS_KEY] = self._seeds.state()

    @never_fatal
    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._seeds is not None and self.seed is None and SEEDS_KEY in checkpoint and trainer.state.fn == "fit":
            self._seeds.load(checkpoint[SEEDS_KEY], quiet="ExactResume" in checkpoint.get("callbacks", ()))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.tuners.note_pause()

    def _attach(self, trainer: Any, patches: Patches) -> None:
        if trainer.state.fn == "fit":
            self._learned = {}  # Lightning restores a checkpoint after `setup`.
        if self._trainer_token != (token := lightning.identity(trainer)) or self._seeds is None:
            self._trainer_token, self._seeds = token, RunSeeds(self.seed, trainer.global_rank, trainer.world_size)
        self._seeds.begin_call(fit=trainer.state.fn == "fit")
        lightning.skip_worker_advice(patches, trainer, is_tuned)
        lightning.training_batches(trainer)  # Falling back needs it too, so its absence must show now.
        self._run = _TunedRun(self, trainer, self._seeds)
        lightning.wrap_loaders(patches, trainer, self._manage, outermost=False)

    @never_fatal
    def _manage(self, loop: str, index: int, loader: Any) -> ManagedLoader | None:
        return self._run.manage(loop, index, loader) if self._run else None

    def _detach(self, trainer: Any, status: str) -> None:
        run, self._run = self._run, None
        if run is not None:
            self._learned |= run.tuners.learned()
            self._placed |= run.tuners.placements()
            run.close()

    def _results(self) -> dict[str, Any]:
        return {"_decisions": self._decisions, "_learned": self._learned, "_placed": self._placed}


class _TunedRun:
    """The loaders of one `fit`, `validate`, `test` or `predict` call."""

    def __init__(self, callback: WorkerTuner, trainer: Any, seeds: RunSeeds) -> None:
        self._callback, self._trainer, self._seeds = callback, trainer, seeds
        worker_range = (callback.min_workers, callback.max_workers)
        self.tuners = TunerRegistry(
            worker_range, callback._make_policy, seeds.of, callback._decisions, self._set_up, callback.ray_address
        )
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

        def attach(number: int) -> Attachment:
            own = wrappers.inner_name(name, number)
            return Attachment(self.tuners.of(own), partial(self._position, loop, index, own))

        if not (attached := AttachedLoader(loader, attach)).holds_a_loader:
            return None
        self._loaders[name] = TrainerLoader(loader, attached)
        return self._loaders[name]

    def close(self) -> None:
        for loader in self._loaders.values():
            loader.close()
        self.tuners.conclude()
        lightning.restore_loaders(self._trainer, TrainerLoader)

    def _set_up(self, tuner: Tuner) -> None:
        trainer = self._trainer
        tuner.rank, tuner.local_ranks = trainer.global_rank, lightning.local_ranks(trainer)
        tuner.device = partial(cuda_api.cuda, trainer.strategy.root_device)
        tuner.counts_optimiser_steps = False  # Lightning takes one batch at a time, whatever it accumulates.
        if trainer.state.fn == "fit":
            tuner.step = partial(lightning.training_batches, trainer)
        tuner.remembered = self._callback._learned.get(tuner.name)

    def _position(self, loop: str, index: int, name: str) -> EpochPosition:
        trainer = self._trainer
        step = "sanity" if trainer.sanity_checking else 0 if loop == "train" else lightning.training_batches(trainer)
        key = (lightning.data_ranks(trainer)[0], name, trainer.current_epoch, step)
        offset = lightning.batches_into_epoch(trainer) if loop == "train" else 0
        horizon = lightning.batch_limit(loop, lightning.loops(trainer)[loop], index)
        return EpochPosition((*key, self._seeds.of(name).repeats(key)), offset, horizon)
