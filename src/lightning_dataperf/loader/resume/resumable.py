"""Recording each pass over a loader, so that another process can take it up at the same batch.

Python cannot save a running sampler or worker, so we save how the pass began. A resume begins it again in the same way,
and passes over its first batches: by their indices where that is exact, and else by loading them.
"""

import copy
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from lightning_dataperf.compat import streams
from lightning_dataperf.compat import torch as torch_api
from lightning_dataperf.loader.attach import AttachedLoader
from lightning_dataperf.loader.resume import doubts, random_state
from lightning_dataperf.loader.resume.parts import LoaderParts, encoded_attributes
from lightning_dataperf.loader.resume.passes import PassRecord, RecordedPass, ResumedPass, digest
from lightning_dataperf.loader.resume.random_state import GLOBAL, DrawLog, Named, Snapshot
from lightning_dataperf.loader.seeds import PassSeeds
from lightning_dataperf.loader.sources.indices import Pace
from lightning_dataperf.process import host
from lightning_dataperf.util.log import say, warn_fallback

_ITER = -1
"""The position of `iter()` in a `DrawLog`."""


class LoaderMark(NamedTuple):
    """A point between two batches. Taking one is cheap, and `Resumable.state` does the rest if it is needed."""

    current: PassRecord | None
    random: Snapshot
    own_state: Any = None


class Resumable:
    """Starts the passes over one loader, and gives and takes their state."""

    def __init__(self, loader: Any, attached: AttachedLoader | None) -> None:
        self.name, self.counters = "loader", dict[str, Any]()
        """`counters` are the owner's, and are saved with the rest."""
        self.loader, self._attached = loader, attached
        self._attachments = attached.attachments if attached else []
        self._seeds = [each.tuner.seeds for each in self._attachments]
        self.parts = LoaderParts(loader)
        self.recording, self.empty = True, False
        """While `empty`, a pass has no batches and leaves no trace."""
        self._held: Named = {}
        self._current: PassRecord | None = None
        self._passes = 0
        self._loaded: Mapping[str, Any] | None = None
        """A state from within a pass, until that pass begins again or is left."""
        self._unchecked: Mapping[str, Any] | None = None
        """A state from between passes, until the next pass has looked for doubts."""
        self._has_own_state = False
        """We have called the loader's own `load_state_dict`, and no new pass has begun since."""
        self._own_loaded: tuple[int, Any] | None = None
        """The batches of the pass that came before that state, and the state."""
        self._foreign = self._has_said = False

    @property
    def in_a_pass(self) -> bool:
        return self._current is not None and not self._current.ended

    def start(self) -> Iterator[Any]:
        if self.empty:
            return iter(())
        self._passes += 1
        saved, self._loaded = self._loaded, None
        if saved is not None and self._current is not None:
            return self._start_again(saved, self._current)
        saved, self._unchecked, self._own_loaded = self._unchecked, None, None
        for seeds in self._seeds:
            seeds.stop_repeating()
        begin, self._has_own_state = self._begin_after_load if self._has_own_state else self._begin, False
        try:
            self._current = self._new_pass() if self.recording else None
        except Exception as error:
            self._current, self.recording = None, False
            warn_fallback(
                f"the position of {self.name} cannot be recorded, so a resume will start its epoch anew", error
            )
        if self._current is None:
            return begin()
        return RecordedPass(self, self._current, self._current.draws.around(_ITER, begin), saved)

    def leave_pass(self) -> None:
        """The loop has ended its epoch. If a state was loaded, its next pass is a new one."""
        saved, self._loaded, self._current = self._loaded, None, None
        if saved is None:
            return
        self._unchecked = saved
        with random_state.borrowed({**GLOBAL, **self._held}, {}):
            if self.parts.own_state and "own" in saved:
                self._begin()  # Its next iterator takes up the loaded state, and we want the one after that.
            elif saved["passes"]:
                self._start_persistent_workers()
        self.parts.set_attributes(saved["attributes"])
        self.counters.update(saved["counters"])
        self._passes = saved["passes"]
        self._load_seeds(saved, [])

    def mark(self, with_own_state: bool = False) -> LoaderMark:
        own = self._own_state() if with_own_state and self.parts.own_state else None
        return LoaderMark(copy.copy(self._current), random_state.snapshot(self._held), own)

    def state(
        self, mark: LoaderMark | None = None, with_own_state: bool = False, rescan: bool = True
    ) -> dict[str, Any]:
        """As of `mark`, or of now. The global generators' present states are left to the caller."""
        if self._loaded is not None:
            return dict(self._loaded)
        self._find_generators(look_again=rescan)
        settings, mark, named = self.settings(), mark or self.mark(), {**GLOBAL, **self._held}
        if self._unchecked is not None:  # A loader is placed only as it starts.
            settings["seeded"] = self._unchecked["seeded"]
        state = {
            **settings,
            "terms": self.parts.terms(),
            "split": self.parts.split,
            "random": random_state.encoded(mark.random, named),
            "attributes": encoded_attributes(self.parts.changed_attributes()),
            "counters": dict(self.counters),
            "seeds": [seeds.state() for seeds in self._seeds],
            "pass": self._pass_state(mark.current, named) if mark.current and not mark.current.ended else None,
            "ended": self.empty or bool(mark.current.ended if mark.current else (self._unchecked or {}).get("ended")),
        }
        if with_own_state and self.parts.own_state:
            state["own"] = self._own_state() if mark.own_state is None else mark.own_state
        return state

    def changes(self, state: Mapping[str, Any]) -> list[str]:
        """What differs from the loader that `state` came from, so that its position means nothing here."""
        return [words for words, value in self.parts.terms().items() if state["terms"].get(words, value) != value]

    def load(self, state: Mapping[str, Any], foreign: bool = False) -> None:
        """A `foreign` state is another rank's, and gives only the position."""
        self._loaded, self._foreign, self._has_said = state, foreign, False
        if not foreign and state.get("split", self.parts.split) != self.parts.split:
            self.warn_inexact(
                "its `Subset` has other samples than the saved run's. Give `random_split` a seeded `generator`"
            )
        if "own" in state and self.parts.own_state:
            self._own_loaded = (state["pass"]["count"], copy.deepcopy(state["own"])) if state["pass"] else None
            self.loader.load_state_dict(state["own"])
            self._has_own_state = True
        if self._attached is not None and self._attached.is_bare and state["pace"] is not None:
            self._attachments[0].pace = Pace(*state["pace"])
        self.restore_generators(state)
        if (saved := state["pass"]) is None:
            self.leave_pass()
            return
        named, draws = {**GLOBAL, **self._held}, DrawLog({**GLOBAL, **self.parts.order_generators()})
        draws.entries = {position: random_state.decoded(texts, named) for position, texts in saved["draws"]}
        draws.complete, draws.last_draw = saved["draws_complete"], saved["last_draw"]
        random, attributes = random_state.decoded(saved["random"], named), saved["attributes"].copy
        self._current = PassRecord(random, attributes, saved["counters"], draws, [], saved["count"])
        if not foreign:
            self._current.seeds = [list(map(PassSeeds.stored, passes)) for passes in saved["seeds"]]
            self._current.indices_digest, self._current.first_batch = saved["indices"], saved["first_batch"]
        self.counters.update(saved["counters"])
        self._passes = state["passes"] - 1

    def restore_generators(self, state: Mapping[str, Any]) -> None:
        self._find_generators(look_again=True)
        if not self._foreign:
            random_state.restore(random_state.decoded(state["random"], self._held))

    def settings(self) -> dict[str, Any]:
        inner, first = next(iter(self.parts.inner), None), next(iter(self._attachments), None)
        placed = [each.is_elastic for each in self._attachments if each.is_elastic is not None]
        return {
            "passes": self._passes,
            "workers": inner.num_workers if inner is not None else 0,
            "pace": None if inner is None else list((first and first.pace) or Pace.of(inner)),
            "seeded": any(placed) if placed or first is None or inner is None else None,
            "stepped_down": bool(first and first.stepped_down),
        }

    def warn_inexact(self, reason: str | None) -> None:
        if reason and not self._has_said:
            self._has_said = True
            say(f"{self.name}: the resume is not exact: {reason}.", host.rank_and_world_size()[0], logging.WARNING)

    def find_doubts(self, saved: Mapping[str, Any], indices: Any) -> None:
        if self._foreign:
            self.warn_inexact("this rank has another rank's state, which gives its position and not its random numbers")
        if not self._has_said:
            tuner = self._attachments[0].tuner if self._attachments else None
            try:
                with random_state.borrowed({**GLOBAL, **self._held}, {}):
                    self.warn_inexact(doubts.find(self.loader, tuner, saved, self.settings(), indices))
            except Exception as error:
                warn_fallback(f"we could not check that {self.name} has resumed exactly", error)

    def _own_state(self) -> Any:
        """A loader is not asked between its `load_state_dict` and its next batch. LitData would lose its position."""
        if self._own_loaded is not None and (self._current.count if self._current else 0) == self._own_loaded[0]:
            return self._own_loaded[1]
        self._own_loaded = None
        return copy.deepcopy(self.loader.state_dict())

    def _begin(self) -> Iterator[Any]:
        return iter(self.loader) if self._attached is None else self._attached.start()

    def _begin_after_load(self) -> Iterator[Any]:
        streams.forget_loaded_state(self.loader)
        return self._again_if_empty(self._begin())

    def _again_if_empty(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A stream that takes up a loaded state only at its first sample is still at the last pass's end."""
        if not (first := list(itertools.islice(batches, 1))):
            with random_state.borrowed(GLOBAL, {}):
                batches = self._begin()
            if not (first := list(itertools.islice(batches, 1))):
                self.warn_inexact("it has been empty since its `load_state_dict`, which must hold for one pass alone")
        while first:
            yield first.pop()
        yield from batches

    def _find_generators(self, look_again: bool) -> Named:
        order = self.parts.order_generators()
        if look_again:
            self.parts.forget_dataset_generators()
        self._held = {**order, **self.parts.dataset_generators()}
        return order

    def _new_pass(self) -> PassRecord:
        draws = DrawLog({**GLOBAL, **self._find_generators(look_again=False)})
        attributes = partial(encoded_attributes, self.parts.changed_attributes())
        return PassRecord(
            random_state.snapshot({**GLOBAL, **self._held}), attributes, dict(self.counters), draws, self.log_seeds()
        )

    def log_seeds(self) -> list[list[PassSeeds]]:
        logs: list[list[PassSeeds]] = [[] for _ in self._seeds]
        for seeds, log in zip(self._seeds, logs, strict=True):
            seeds.passes = log
        return logs

    def _load_seeds(self, saved: Mapping[str, Any], passes: list[list[PassSeeds]]) -> None:
        for number, (seeds, state) in enumerate(zip(self._seeds, saved["seeds"], strict=False)):
            own = {**state, "early": []} if self._foreign else state  # Those keys are the other rank's.
            seeds.load(own, passes[number] if number < len(passes) else ())
            seeds.passes = None

    def _start_again(self, saved: Mapping[str, Any], current: PassRecord) -> Iterator[Any]:
        named = {**GLOBAL, **self._held}
        self._load_seeds(saved, current.seeds)
        with random_state.borrowed(named, {}):
            if self._passes > 1 and not self.parts.own_state:
                self._start_persistent_workers()
            self.parts.set_attributes(current.attributes())
            random_state.restore(current.random)
            for each in self._attachments:
                each.will_skip = bool(self._attached and self._attached.is_bare and not saved["stepped_down"])
            batches = self._begin()
            for each in self._attachments:
                each.will_skip = False
            after_iter = random_state.snapshot(named)
        return ResumedPass(self, current, batches, saved, after_iter)

    def _start_persistent_workers(self) -> None:
        """Such a loader draws a base seed in its first pass alone, and that pass came before the checkpoint."""
        if self._attached is not None:
            self._attached.skip_first_pass()
            return
        for each in self.parts.inner:
            if each.persistent_workers and not torch_api.has_persistent_iterator(each):
                DataLoader.__iter__(each)

    def _pass_state(self, current: PassRecord, named: Named) -> dict[str, Any]:
        entries = [(position, states) for position, states in current.draws.entries.items() if position < current.count]
        return {
            "count": current.count,
            "random": random_state.encoded(current.random, named),
            "attributes": dict(current.attributes()),
            "counters": current.counters,
            "draws": [[position, random_state.encoded(states, named)] for position, states in entries],
            "draws_complete": current.draws.complete,
            "last_draw": current.draws.last_draw,
            "seeds": [list(map(dataclasses.asdict, passes)) for passes in current.seeds],
            "indices": current.indices_digest if current.indices is None else digest(current.indices),
            "first_batch": current.first_batch,
        }
