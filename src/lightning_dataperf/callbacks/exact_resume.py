"""ExactResume."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_dataperf.callbacks.base import RunCallback, never_fatal
from lightning_dataperf.callbacks.resume import ranks
from lightning_dataperf.callbacks.resume.recorder import Recorder
from lightning_dataperf.callbacks.resume.replay import Replay
from lightning_dataperf.compat import lightning
from lightning_dataperf.loader.managed import TrainerLoader
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.util.log import say

STATE_FORMAT = 1


class ExactResume(RunCallback):
    """Makes a run that resumes from a checkpoint see the batches and random numbers of the run that never stopped.

    Example::

        trainer = Trainer(callbacks=[ExactResume(), ModelCheckpoint(every_n_train_steps=500, save_last=True)])
        trainer.fit(model, loader, ckpt_path="last")

    It needs no edit to the loader, and changes nothing in a run that is not interrupted. Have it in both runs.
    """

    _LIVE = ("_recorder",)

    def __init__(self) -> None:
        super().__init__()
        self._recorder: Recorder | None = None
        self._state: dict[str, Any] = {}
        """The checkpoint's until the run is under way, and its own once it has ended."""

    def state_dict(self) -> dict[str, Any]:
        return self._current_state(ranks.PATIENCE_S) or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict
        if self._recorder is not None:
            self._recorder.hold_loaders = True

    def _attach(self, trainer: Any, patches: Patches) -> None:
        if trainer.state.fn != "fit":
            return
        self._state = {}  # Lightning restores a checkpoint after `setup`.
        recorder = Recorder(trainer)
        for hook in ("set_up_data", "begin_steps", "step", "after_step", "validate", "end_validation", "end_epoch"):
            recorder.loop.wrap(patches, hook, partial(self._record, getattr(recorder, hook)))
        recorder.loop.wrap(patches, "sanity_check", self._sanity_check)
        recorder.loop.wrap(patches, "run", self._run)
        lightning.wrap_loaders(patches, trainer, self._adopt, outermost=True)
        self._recorder = recorder

    @never_fatal
    def _adopt(self, loop: str, index: int, loader: Any) -> Any:
        return self._recorder.adopt(loop, index, loader) if self._recorder else None

    def _record(self, wrapper: Callable[..., Any], inner: Callable[..., Any], *args: Any) -> Any:
        """Whatever fails in `wrapper`, Lightning's `inner` runs once, and its own errors pass through."""
        results: list[Any] = []
        running = False

        def call(*args: Any) -> Any:
            nonlocal running
            running = True
            results.append(inner(*args))
            running = False
            return results[0]

        try:
            return wrapper(call, *args)
        except Exception as error:
            if running:
                raise
            self._fail(error)
        return results[0] if results else inner(*args)

    def _sanity_check(self, inner: Callable[[], None]) -> None:
        """Lightning leaves it out of a resume within an epoch, and would run it again at an epoch's end."""
        if self._state.get("format") != STATE_FORMAT:
            inner()

    def _run(self, inner: Callable[[], None]) -> None:
        self._prepare_replay()
        inner()
        self._keep_final_state(ranks.PATIENCE_S)

    @never_fatal
    def _prepare_replay(self) -> None:
        assert self._recorder is not None and self._patches is not None
        trainer, state = self._recorder.trainer, self._state
        if self._recorder.hold_loaders:
            self._recorder.drop_early_loaders()
        if not state:
            problem = (
                "the checkpoint has no state of ExactResume's" if trainer.ckpt_path and trainer.global_step else None
            )
        elif state.get("format") != STATE_FORMAT:
            problem = (
                f"the checkpoint's state has format {state.get('format')!r}, and this release reads {STATE_FORMAT}"
            )
        elif state["global_step"] != trainer.global_step:
            problem = f"the checkpoint's state is that of step {state['global_step']}"
        else:
            own = state["ranks"].get(str(trainer.global_rank))
            Replay(self._recorder, own or state["ranks"]["0"], own is None, state["world_size"]).attach(self._patches)
            return
        self._state = {}
        if problem and not trainer.global_rank:
            say(f"the resume is not exact, and goes as Lightning's own does: {problem}.", 0, logging.WARNING)

    @never_fatal
    def _current_state(self, patience_s: float) -> dict[str, Any]:
        recorder = self._recorder
        if recorder is None or self._failed or (own := recorder.state()) is None:
            return {} if self._failed else self._state
        trainer = recorder.trainer
        moment = (own["progress"]["total_batches"], own["progress"]["epoch"], own["next"])
        return {
            "format": STATE_FORMAT,
            "global_step": trainer.global_step,
            "world_size": trainer.world_size,
            "ranks": ranks.gather(own, moment, trainer.global_rank, trainer.world_size, patience_s),
        }

    def _fail(self, error: Exception) -> None:
        super()._fail(error)
        if self._recorder is not None and self._recorder.hold_loaders:
            self._recorder.drop_early_loaders()

    def _keep_final_state(self, patience_s: float) -> None:
        """For a checkpoint that is saved after `fit`, or for an exception."""
        self._state = self._current_state(patience_s) or {}
        self._recorder = None

    def _detach(self, trainer: Any, status: str) -> None:
        if self._recorder is not None:
            self._keep_final_state(ranks.PATIENCE_AFTER_FAILURE_S)
        if trainer.state.fn == "fit":
            lightning.restore_loaders(trainer, TrainerLoader)

    def _results(self) -> dict[str, Any]:
        return {"_state": self._state}
