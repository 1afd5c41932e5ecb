"""The datamodules' base class: both Lightning namespaces, the ranks, the seed, and resuming from a checkpoint."""

import logging
import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_dataperf.compat import lightning
from lightning_dataperf.datamodule import seeds
from lightning_dataperf.datamodule.resume import TrainingPlan, TrainingPosition
from lightning_dataperf.process import affinity, host
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.util import arguments, folders
from lightning_dataperf.util.log import logger, printable, say, warn_fallback

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule
else:
    LightningDataModule = type("LightningDataModule", lightning.bases("LightningDataModule"), {"__module__": __name__})

STATE_FORMAT = 1
_SPLITS = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class _DefaultHook:
    """Resolves to the default hook of the trainer's namespace. The other's would count as an override."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        return getattr(lightning.datamodule_base(module and module.trainer), self._name).__get__(module, owner)


class ResumableDataModule(LightningDataModule):
    """A datamodule that resumes at the exact batch. A subclass opens its splits and builds their loaders."""

    if not TYPE_CHECKING:
        prepare_data, transfer_batch_to_device = _DefaultHook(), _DefaultHook()
        on_before_batch_transfer, on_after_batch_transfer = _DefaultHook(), _DefaultHook()

    def __init__(
        self,
        noun: str,
        given: Mapping[str, Any],
        on_error: str,
        seed: int | None,
        cache_dir: str | os.PathLike[str] | None,
    ) -> None:
        super().__init__()
        self._noun, self._given = noun, dict(given)
        self._skips = arguments.choice("on_error", on_error, ("raise", "skip")) == "skip"
        self._given_seed = arguments.optional_whole_number("seed", seed)
        self._cache_root = folders.cache_root(cache_dir)
        self._opened: dict[str, Any] = {}
        self._position = TrainingPosition()
        self._skipped: dict[str, str] = {}
        self._loaded: dict[str, Any] | None = None
        self._restore_pending = self._seed_is_shared = False
        self._warned_fallbacks: set[str] = set()
        self._patches = Patches()
        self._trainer_token: str | None = None
        for split, value in given.items():
            method = f"{split}_dataloader"
            if value is None and getattr(type(self), method) is getattr(ResumableDataModule, method):
                setattr(self, method, _MissingLoaderHook(self, split))

    @property
    def skipped(self) -> dict[str, str]:
        """What `on_error="skip"` has left out on this rank so far, and why."""
        return dict(self._skipped)

    def setup(self, stage: str | None = None) -> None:
        if stage is not None and stage not in _SPLITS:
            raise ValueError(f"`stage` must be one of {', '.join(_SPLITS)}, or None; got {stage!r}.")
        affinity.post()
        for split in self._given if stage is None else _SPLITS[stage]:
            if self._given[split] is not None:
                self._split(split)
        if self.trainer is not None and lightning.is_running(self.trainer):
            self._patches.remove()
            if self.trainer.world_size > 1:
                self._try_lightning(
                    partial(lightning.keep_uneven_means_exact, self._patches), "synced means may be inexact"
                )
            if "train" in self._opened and lightning.is_fitting(self.trainer) and stage in ("fit", None):
                count_saved_step = partial(lightning.count_the_saved_step, self._patches)
                self._try_lightning(count_saved_step, "a resumed epoch may be a step longer")
                self._begin_fit(self.trainer, self._opened["train"])

    def teardown(self, stage: str | None = None) -> None:
        self._end_run()

    def on_exception(self, exception: BaseException) -> None:
        self._end_run()

    def train_dataloader(self) -> Any:
        plan = self._split("train")
        if self.trainer is None and self._ranks()[1] > 1 and not self._seed_is_shared:
            self._use_seed(plan, seeds.of_rank_zero(self._position.seed, plan.digests()))
        return self._loader("train", plan)

    def val_dataloader(self) -> Any:
        return self._loader("val", self._split("val"))

    def test_dataloader(self) -> Any:
        return self._loader("test", self._split("test"))

    def predict_dataloader(self) -> Any:
        return self._loader("predict", self._split("predict"))

    def state_dict(self) -> dict[str, Any]:
        """Format 1 has `seed`, `place`, digests in `terms`, and the plan's hints: `window` and `drawn`, or `epoch`.

        For speech, a place counts the batches of all ranks. For video it is `epoch * (clips + 1) + clips done`.
        """
        if (plan := self._opened.get("train")) is None:
            return dict(self._loaded or {})
        unfinished = self.trainer and self._try_lightning(
            lightning.step_is_unfinished, "a resumed run may be one batch ahead"
        )
        place = self._position.previous if unfinished else self._position.next
        state = {"format": STATE_FORMAT, "seed": self._position.seed, "place": place, "terms": plan.digests()}
        return {**state, **plan.seek_hints(place)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict:
            return
        name = type(self).__name__
        if state_dict.get("format") != STATE_FORMAT:
            raise ValueError(
                f"The checkpoint's state for {name} has format {state_dict.get('format')!r}, and this release reads "
                f"{STATE_FORMAT}. Upgrade lightning-dataperf."
            )
        for key in ("seed", "place"):
            arguments.whole_number(f"{name}'s saved {key}", state_dict.get(key))
        self._loaded, self._restore_pending = dict(state_dict), True
        if "train" in self._opened and (self.trainer is None or not lightning.is_evaluating(self.trainer)):
            self._restore()
        if self.trainer is None or not lightning.is_running(self.trainer):
            self._trainer_token = None  # The user loaded it, so it is meant for the next trainer.

    def _try_lightning(self, function: Callable[[Any], Any], consequence: str, default: Any = None) -> Any:
        """Call a `function` of the trainer that needs Lightning's private attributes. If they moved, warn once."""
        try:
            return function(self.trainer)
        except AttributeError as error:
            if consequence not in self._warned_fallbacks:
                self._warned_fallbacks.add(consequence)
                warn_fallback(f"{type(self).__name__} does not know this Lightning, so {consequence}", error)
            return default

    def _end_run(self) -> None:
        self._patches.remove()

    def _open(self, split: str, given: Any) -> Any:
        raise NotImplementedError

    def _loader(self, split: str, opened: Any) -> Any:
        raise NotImplementedError

    def _split(self, split: str) -> Any:
        if self._given[split] is None:
            raise ValueError(f"`{split}_dataloader()` needs `{split}_{self._noun}`, which was not given.")
        if split not in self._opened:
            if not self._opened:
                self._position.seed = arguments.resolve_seed(self._given_seed)
            self._opened[split] = self._open(split, self._given[split])
            if split == "train" and self._restore_pending:
                self._restore()
        return self._opened[split]

    def _ranks(self) -> tuple[int, int]:
        if self.trainer is None:
            return host.rank_and_world_size()
        return lightning.data_ranks(self.trainer)

    def _cores(self) -> float:
        return host.Host(lightning.local_ranks(self.trainer) if self.trainer else None).cores()

    def _begin_fit(self, trainer: Any, plan: Any) -> None:
        """A new trainer starts the stream at its beginning or at a loaded state, whatever was read before."""
        previous, self._trainer_token = self._trainer_token, lightning.identity(trainer)
        if previous != self._trainer_token:
            if previous is None and self._loaded is not None:
                self._restore()
            else:
                self._position.restart(arguments.resolve_seed(self._given_seed), 0)
        seed, digests = trainer.strategy.broadcast((self._position.seed, plan.digests()))
        self._use_seed(plan, seed)
        if differing := _differences(plan, digests):
            raise ValueError(
                f"Rank {trainer.global_rank} and rank 0 differ in {differing}. Give every rank the same, whole "
                f"`train_{self._noun}`: {type(self).__name__} shards it."
            )

    def _use_seed(self, plan: Any, seed: int) -> None:
        """Take rank 0's. Ranks often have different seeds, and would each take their share of a different order."""
        self._position.seed, self._seed_is_shared = seed, True
        self._given_seed = None if self._given_seed is None else seed
        plan.reseed(seed)

    def _restore(self) -> None:
        assert self._loaded is not None
        plan, state, self._restore_pending = self._opened["train"], self._loaded, False
        differing = _differences(plan, state.get("terms", {}))
        if self._given_seed not in (None, state["seed"]):
            differing = f"{differing} and the seed" if differing else "the seed"
        if differing:
            self._warn(
                f"Since the checkpoint was saved, {differing} changed. Training goes on with a new order, and not with "
                "the batch that would have come next."
            )
        seed = state["seed"] if self._given_seed is None else self._given_seed
        plan.reseed(seed)
        self._position.restart(seed, plan.seek(state, bool(differing)))

    def _warn(self, *messages: str) -> None:
        for message in messages if self._ranks()[0] == 0 else ():
            warnings.warn(printable(f"{type(self).__name__}: {message}"), stacklevel=3)

    def _show(self, lines: list[str]) -> None:
        if self._ranks()[0] == 0:
            logger.info("[dataperf] %s", "\n  ".join(map(printable, lines)))


class _MissingLoaderHook:
    """Replaces `*_dataloader` for a split that was not given, so that Lightning sees it as not defined."""

    def __init__(self, module: ResumableDataModule, split: str) -> None:
        self._module, self._split = module, split

    @property
    def __wrapped__(self) -> Any:
        return getattr(lightning.datamodule_base(self._module.trainer), f"{self._split}_dataloader")

    def __call__(self) -> Any:
        return self._module._split(self._split)


def _differences(plan: TrainingPlan, digests: Mapping[str, str]) -> str:
    own = plan.digests()
    return " and ".join(words for words in {**own, **digests} if digests.get(words) != own.get(words))


def check_has_batches(batches: int, world_size: int) -> None:
    """Fail at the end of an evaluation pass that gave this rank no batch."""
    if not batches and world_size > 1:
        raise RuntimeError(
            "This rank has nothing readable to evaluate, and the others would wait for its metrics for ever. "
            "Fix the data, add more, or use fewer devices."
        )


def note_skipped(known: dict[str, str], faults: Mapping[str, str], rank: int, wording: str = "{name} {fault}") -> None:
    """Add `faults` to `known`, and log each one once, however many epochs meet it."""
    for name, fault in faults.items():
        if name not in known:
            known[name] = fault
            say(f"skipped: {wording.format(name=name, fault=fault)}.", rank, logging.WARNING)
