"""What our datamodules share: both namespaces, the ranks, one seed, and a place in the stream that resumes."""

import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_dataperf.compat import lightning
from lightning_dataperf.datamodule.position import Position
from lightning_dataperf.process import host
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.util import arguments, folders
from lightning_dataperf.util.log import logger, printable, warn_fallback

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule
else:
    LightningDataModule = type("LightningDataModule", lightning.bases("LightningDataModule"), {"__module__": __name__})

STATE_FORMAT = 1
_SPLITS = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class _Inherited:
    """A hook as the trainer's own namespace defines it. The other's would count as ours, and silence the model's."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        return getattr(lightning.datamodule_base(module and module.trainer), self._name).__get__(module, owner)


class ResumableDataModule(LightningDataModule):
    """A subclass opens its splits, and says what its training stream depends on."""

    if not TYPE_CHECKING:
        prepare_data, transfer_batch_to_device = _Inherited(), _Inherited()
        on_before_batch_transfer, on_after_batch_transfer = _Inherited(), _Inherited()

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
        self._asked_seed = arguments.optional_whole_number("seed", seed)
        self._cache_root = folders.cache_root(cache_dir)
        self._opened: dict[str, Any] = {}
        self._position = Position()
        self._skipped: dict[str, str] = {}
        self._loaded: dict[str, Any] | None = None
        self._unapplied = False
        self._lacking: set[str] = set()
        self._patches = Patches()
        self._trainer_token: str | None = None
        for split, value in given.items():
            method = f"{split}_dataloader"
            if value is None and getattr(type(self), method) is getattr(ResumableDataModule, method):
                setattr(self, method, _Absent(self, split))

    @property
    def skipped(self) -> dict[str, str]:
        """What `on_error="skip"` has left out on this rank so far, and why."""
        return dict(self._skipped)

    def setup(self, stage: str | None = None) -> None:
        if stage is not None and stage not in _SPLITS:
            raise ValueError(f"`stage` must be one of {', '.join(_SPLITS)}, or None; got {stage!r}.")
        for split in self._given if stage is None else _SPLITS[stage]:
            if self._given[split] is not None:
                self._split(split)
        if self.trainer is not None and lightning.is_running(self.trainer):
            self._patches.remove()
            if self.trainer.world_size > 1:
                self._ask(partial(lightning.keep_uneven_means_exact, self._patches), "synced means may be inexact")
            if "train" in self._opened and lightning.is_fitting(self.trainer) and stage in ("fit", None):
                self._ask(
                    partial(lightning.count_the_saved_step, self._patches), "a resumed epoch may be a step longer"
                )
                self._begin_fit(self.trainer)

    def teardown(self, stage: str | None = None) -> None:
        self._end_run()

    def on_exception(self, exception: BaseException) -> None:
        self._end_run()

    def train_dataloader(self) -> Any:
        return self._loader("train", self._split("train"))

    def val_dataloader(self) -> Any:
        return self._loader("val", self._split("val"))

    def test_dataloader(self) -> Any:
        return self._loader("test", self._split("test"))

    def predict_dataloader(self) -> Any:
        return self._loader("predict", self._split("predict"))

    def state_dict(self) -> dict[str, Any]:
        if "train" not in self._opened:
            return dict(self._loaded or {})
        unfinished = self.trainer and self._ask(lightning.step_is_unfinished, "a resumed run may be one batch ahead")
        place = self._position.previous if unfinished else self._position.next
        state = {"format": STATE_FORMAT, "seed": self._position.seed, "place": place, "terms": self._terms()}
        return state | self._landmarks(place)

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
        self._loaded, self._unapplied = dict(state_dict), True
        if "train" in self._opened and (self.trainer is None or not lightning.is_evaluating(self.trainer)):
            self._restore()
        if self.trainer is None or not lightning.is_running(self.trainer):
            self._trainer_token = None  # By hand, so it is meant for the next trainer.

    def _ask(self, question: Callable[[Any], Any], consequence: str, otherwise: Any = None) -> Any:
        """For what rests on Lightning's private attributes, which a later release may move."""
        try:
            return question(self.trainer)
        except AttributeError as error:
            if consequence not in self._lacking:
                self._lacking.add(consequence)
                warn_fallback(f"{type(self).__name__} does not know this Lightning, so {consequence}", error)
            return otherwise

    def _end_run(self) -> None:
        self._patches.remove()

    def _open(self, split: str, given: Any) -> Any:
        raise NotImplementedError

    def _loader(self, split: str, opened: Any) -> Any:
        raise NotImplementedError

    def _terms(self) -> dict[str, str]:
        """A digest of each thing that the training stream depends on, by the words that tell the user it changed."""
        raise NotImplementedError

    def _landmarks(self, place: int) -> dict[str, Any]:
        """What makes it quick to find this place again."""
        return {}

    def _seek(self, state: Mapping[str, Any], changed: bool) -> int:
        """The place to go on from."""
        return 0 if changed else int(state["place"])

    def _split(self, split: str) -> Any:
        if self._given[split] is None:
            raise ValueError(f"`{split}_dataloader()` needs `{split}_{self._noun}`, which was not given.")
        if split not in self._opened:
            if not self._opened:
                self._position.seed = arguments.resolve_seed(self._asked_seed)
            self._opened[split] = self._open(split, self._given[split])
            if split == "train" and self._unapplied:
                self._restore()
        return self._opened[split]

    def _ranks(self) -> tuple[int, int]:
        if self.trainer is None:
            return host.rank_and_world_size()
        return lightning.data_ranks(self.trainer)

    def _cores(self) -> float:
        return host.Host(lightning.local_ranks(self.trainer) if self.trainer else None).cores()

    def _begin_fit(self, trainer: Any) -> None:
        """A new trainer starts the stream afresh, or where a loaded state says, whatever has been drawn from it."""
        previous, self._trainer_token = self._trainer_token, lightning.identity(trainer)
        if previous != self._trainer_token:
            if previous is None and self._loaded is not None:
                self._restore()
            else:
                self._position.restart(arguments.resolve_seed(self._asked_seed), 0)
        # Ranks are often seeded apart, and would then each take their part of another stream.
        self._position.seed, terms = trainer.strategy.broadcast((self._position.seed, self._terms()))
        if differing := self._differences(terms):
            raise ValueError(
                f"Rank {trainer.global_rank} and rank 0 differ in {differing}. Give every rank the same, whole "
                f"`train_{self._noun}`: {type(self).__name__} shares it out."
            )

    def _restore(self) -> None:
        assert self._loaded is not None
        state, self._unapplied = self._loaded, False
        differing = self._differences(state.get("terms", {}))
        if self._asked_seed not in (None, state["seed"]):
            differing = f"{differing} and the seed" if differing else "the seed"
        if differing:
            self._warn(
                f"Since the checkpoint was saved, {differing} changed. Training goes on with a new order, and not with "
                "the batch that would have come next."
            )
        self._position.seed = state["seed"] if self._asked_seed is None else self._asked_seed
        self._position.restart(self._position.seed, self._seek(state, bool(differing)))

    def _differences(self, terms: Mapping[str, str]) -> str:
        return " and ".join(words for words, digest in self._terms().items() if terms.get(words) != digest)

    def _warn(self, *messages: str) -> None:
        for message in messages if self._ranks()[0] == 0 else ():
            warnings.warn(printable(f"{type(self).__name__}: {message}"), stacklevel=3)

    def _show(self, lines: list[str]) -> None:
        if self._ranks()[0] == 0:
            logger.info("[dataperf] %s", "\n  ".join(map(printable, lines)))


class _Absent:
    """Stands in for the loader of a split that was not given. To Lightning, the method is then not defined."""

    def __init__(self, module: ResumableDataModule, split: str) -> None:
        self._module, self._split = module, split

    @property
    def __wrapped__(self) -> Any:
        return getattr(lightning.datamodule_base(self._module.trainer), f"{self._split}_dataloader")

    def __call__(self) -> Any:
        return self._module._split(self._split)


def check_not_idle(batches: int, world_size: int) -> None:
    """At the end of a rank's pass over an evaluation set."""
    if not batches and world_size > 1:
        raise RuntimeError(
            "This rank has nothing readable to evaluate, and the others would wait for its metrics for ever. "
            "Mend the data, add more, or use fewer devices."
        )
