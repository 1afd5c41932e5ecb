"""Taking the fit loop back to where a checkpoint's run would have gone on from."""

import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lightning_dataperf.callbacks.resume.attributes import Saved
from lightning_dataperf.callbacks.resume.hooks import set_training_flags
from lightning_dataperf.callbacks.resume.recorder import Next, Recorder
from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.loader.resume import random_state
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.util.log import listing, say


class Replay:
    """Repeats the beginning of the interrupted epoch with the random state that each part of it had.

    Those parts are `train_dataloader()`, the `on_train_epoch_start` hooks, and each loader's pass. The methods that
    take `inner` wrap the fit loop's first calls, outside the recorder's wrappers.
    """

    def __init__(self, recorder: Recorder, state: Mapping[str, Any], foreign: bool, world_size: int) -> None:
        """A `foreign` state is another rank's. `world_size` is the checkpoint's."""
        self._recorder, self._loop, self._trainer = recorder, recorder.loop, recorder.trainer
        self._state, self._foreign, self._progress = state, foreign, state["progress"]
        self._next = Next(state["next"])
        self._within = self._next not in (Next.AFTER_EPOCH, Next.EPOCH)
        self._changes = ["the number of ranks"] if world_size != self._trainer.world_size else []
        self._patches, self._has_set_up = Patches(), False

    def attach(self, patches: Patches, guard: Callable[..., Any]) -> None:
        """`guard(wrapper, inner)` keeps a failure of `wrapper` from ending the run."""
        self._guard = guard
        patches.on_remove(self._patches.remove)
        for hook in ("set_up_data", "begin_epoch", "begin_steps"):
            self._loop.wrap(self._patches, hook, getattr(self, hook))

    def set_up_data(self, inner: Callable[[], None]) -> None:
        recorder, loop, request = self._recorder, self._loop, self._state["request"]
        if recorder.train and not loop.will_request_loader:  # A hook that runs again may ask for new loaders.
            inner()
            return
        is_first, self._has_set_up = not self._has_set_up, True
        loop.set_epoch(request["epoch"])
        self._set_random(request["random"])
        recorder.hold_loaders = True
        with recorder.hooks.going_back(request.get("attributes", {}), self._attributes()):
            inner()
        recorder.hold_loaders = False
        loop.end_restart(self._progress)
        if is_first:
            self._look_for_changes()
        if self._progress["epoch"] == 0 and recorder.train:  # Lightning starts that epoch's loaders before its hooks.
            self._start_loaders()

    def begin_epoch(self, inner: Callable[[], None]) -> None:
        loop, state = self._loop, self._state
        self._set_up_loop()
        self._say_what_is_lost()
        if self._within:
            self._guard(self._repeat_hooks, inner)
            return
        self._patches.remove()
        self._recorder.hooks.load(self._attributes())
        self._load_loaders()
        self._load_validation_loaders()
        if self._next is Next.AFTER_EPOCH and self._progress["last_batch"]:
            loop.set_batches_done(self._progress)
            loop.step_plateau_schedulers()
        self._set_random(state["random"])
        inner()
        self._say_what_hooks_lost()

    def begin_steps(self, inner: Callable[[Any], None], fetcher: Any) -> None:
        recorder, loop, progress = self._recorder, self._loop, self._progress
        self._patches.remove()
        if not self._changes:
            loop.set_batches_done(progress)
        if progress["epoch"]:
            self._load_loaders()
            self._set_random(self._state["fetch_random"])
        self._say_what_hooks_lost()
        inner(fetcher)  # It starts the loaders of any later epoch.
        self._load_validation_loaders()
        self._set_random(self._state["random"])
        recorder.next = Next.STEP
        if self._changes:
            return
        for name, resumable in () if loop.has_fetched_ahead else recorder.train.items():
            resumable.restore_generators(self._state["train"][name])  # The hooks may have drawn from them.
        loop.set_cycles(progress)
        if not self._foreign:
            recorder.epoch_metrics.restore(self._state["epoch_metrics"])
        if progress["batches"] and loop.is_accumulating:
            self._not_exact("it was saved between two optimiser steps, and lacks the gradients accumulated so far")
        if self._next is not Next.STEP:
            recorder.next = self._next
            with Patches() as patches:
                loop.finish_step(patches, validate=self._next is Next.VALIDATION)

    def _repeat_hooks(self, inner: Callable[[], None]) -> None:
        recorder = self._recorder
        with recorder.hooks.repeating(self._state.get("before_hooks", {}), self._attributes()):
            self._set_random(self._state["epoch_random"])
            recorder.hold_loaders = True  # A finder among the hooks then runs on loaders of its own.
            inner()
            recorder.hold_loaders = False
            if not recorder.train:  # Some releases' finders leave theirs in the loop.
                self._loop.request_loaders()
        self._loop.end_restart(self._progress)  # A finder ends with a restart of its own.
        self._loop.set_epoch_begun()
        self._set_up_loop()

    def _set_up_loop(self) -> None:
        self._loop.set_metrics(self._state["metrics"])
        self._loop.set_up_validation(self._progress)
        set_training_flags(self._trainer.lightning_module, self._state.get("flags", {}))

    def _attributes(self) -> Saved:
        """With other data, or another rank's, only a number or a text is sure to fit."""
        saved = self._state.get("attributes", {})
        return {key: each for key, each in saved.items() if each["scalar"] or not (self._changes or self._foreign)}

    def _say_what_hooks_lost(self) -> None:
        """Through the loaders, so that they do not go on to blame a sampler."""
        if lost := self._recorder.hooks.lost(self._attributes()):
            for resumable in self._recorder.train.values():
                resumable.warn_inexact(
                    f"`on_train_epoch_start` had set {listing(lost)}, which is too large to save or is no plain "
                    "data, and now differs. Keep it in a buffer, or save it yourself"
                )

    def _say_what_is_lost(self) -> None:
        if self._state.get("changes_weights_again"):
            self._not_exact(
                "it was saved within a step or a validation that had written to weights or buffers, such as batch "
                "norm's statistics, and that runs again"
            )
        layers = (each for each in self._trainer.lightning_module.modules() if isinstance(each, torch.nn.RNNBase))
        if cuda_api.cuda(self._trainer.strategy.root_device) and any(x.dropout and x.num_layers > 1 for x in layers):
            self._not_exact("cuDNN keeps the random state of a recurrent layer's `dropout` where we cannot save it")

    def _not_exact(self, reason: str) -> None:
        if not self._trainer.global_rank:
            say(f"the resume is not exact: {reason}.", 0, logging.WARNING)

    def _look_for_changes(self) -> None:
        train, saved, changes = self._recorder.train, self._state["train"], self._changes
        if train.keys() != saved.keys():
            changes.append("the number of training loaders")
        elif all(each.parts.own_state for each in train.values()) and train:
            self._foreign |= bool(changes)  # Such loaders decide for themselves what a change means.
            changes.clear()
        elif not changes:  # With other ranks, their shares of the data differ anyway.
            changes += dict.fromkeys(words for name, each in train.items() for words in each.changes(saved[name]))
        if self._trainer.strategy.reduce_boolean_decision(bool(changes), all=False):
            changes[:] = changes or ["another rank's data"]
            self._give_up_the_position()

    def _give_up_the_position(self) -> None:
        if self._within and self._progress["last_batch"]:
            self._within, self._next = False, Next.EPOCH
            self._progress = {**self._progress, "epoch": self._progress["epoch"] + 1}
            self._loop.end_restart(self._progress)
        instead = "starts again from its first batch" if self._within else "begins as a new run's would"
        if not self._trainer.global_rank:
            warnings.warn(
                f"ExactResume: {' and '.join(self._changes)} changed since the checkpoint was saved, so the resume is "
                f"not exact. The step count goes on, and epoch {self._progress['epoch']} {instead}.",
                stacklevel=2,
            )

    def _start_loaders(self) -> None:
        self._load_loaders()
        self._set_random(self._state["fetch_random"])
        self._recorder.mark_fetch()
        self._loop.start_loaders()

    def _load_loaders(self) -> None:
        epoch_is_over = self._within and self._progress["last_batch"] and not self._changes
        for name, resumable in self._recorder.train.items():
            resumable.empty = False
            if not self._changes:
                resumable.load(state := self._state["train"][name], self._foreign)
                if epoch_is_over and state["pass"] is not None:
                    resumable.leave_pass()
                resumable.empty = epoch_is_over or (self._within and state["ended"])

    def _load_validation_loaders(self) -> None:
        for name, resumable in self._recorder.val.items():
            if (state := self._state["val"].get(name)) and not self._changes and not resumable.changes(state):
                resumable.load(state, self._foreign)

    def _set_random(self, texts: Mapping[str, str]) -> None:
        """With another rank's state, this rank would draw that rank's dropout."""
        if not self._foreign:
            random_state.restore(random_state.decoded(texts, self._recorder.generators))
