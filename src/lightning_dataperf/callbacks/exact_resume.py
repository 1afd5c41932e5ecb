"""ExactResume.

Its state is `{"format": 1, "global_step": 500, "world_size": 2, "ranks": {"0": ..., "1": ...}}`, where each rank has
what `Recorder.offers` gave for that position.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_dataperf.callbacks.base import RunCallback, never_fatal
from lightning_dataperf.callbacks.resume import ranks
from lightning_dataperf.callbacks.resume.hooks import training_flags
from lightning_dataperf.callbacks.resume.recorder import Recorder
from lightning_dataperf.callbacks.resume.replay import Replay
from lightning_dataperf.compat import lightning
from lightning_dataperf.compat.fit_loop import FitLoop
from lightning_dataperf.loader.managed import TrainerLoader
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.util.log import say

STATE_FORMAT = 1
_RECORDED = (
    *("set_up_data", "begin_epoch", "begin_steps", "step"),
    *("after_step", "validate", "end_validation", "end_epoch"),
)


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
        self._ranks, self._patience_s = ranks.RankStates(0, 1), ranks.PATIENCE_S
        self._state: dict[str, Any] = {}
        """The checkpoint's until the run is under way, and its own once it has ended."""

    def state_dict(self) -> dict[str, Any]:
        return self._current_state(self._patience_s) or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict
        if self._recorder is not None:
            self._recorder.hold_loaders = True

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._recorder is not None:
            states = {key: state for key, state in checkpoint.get("callbacks", {}).items() if key != self.state_key}
            states["datamodule"] = checkpoint.get(type(trainer.datamodule).__qualname__)
            self._recorder.hooks.loaded_states = states

    def _attach(self, trainer: Any, patches: Patches) -> None:
        if trainer.state.fn != "fit":
            return
        self._state = {}  # Lightning restores a checkpoint after `setup`.
        recorder = Recorder(trainer, loop := FitLoop(trainer, self))
        for hook in _RECORDED:
            loop.wrap(patches, hook, partial(self._record, getattr(recorder, hook)))
        loop.wrap(patches, "restore", partial(self._record, recorder.hooks.restore))
        loop.wrap(patches, "restore_for_finder", self._restore_for_finder)
        loop.wrap(patches, "requeue", self._requeue)
        loop.wrap(patches, "sanity_check", self._sanity_check)
        loop.wrap(patches, "run", self._run, for_finder=self._run_finder)
        lightning.wrap_loaders(patches, trainer, self._adopt, outermost=True)
        self._recorder, self._ranks = recorder, ranks.RankStates(trainer.global_rank, trainer.world_size)

    @never_fatal
    def _adopt(self, loop: str, index: int, loader: Any) -> Any:
        recorder = self._recorder
        return recorder.adopt(loop, index, loader) if recorder and not recorder.loop.in_finder else None

    def _requeue(self, inner: Callable[..., None], *args: Any) -> None:
        """SLURM ends the job soon, and a rank that is blocked in a collective cannot run this handler."""
        self._patience_s = ranks.PATIENCE_AFTER_FAILURE_S
        inner(*args)

    def _run_finder(self, inner: Callable[[], None]) -> None:
        if self._recorder is not None and self._recorder.hold_loaders:
            self._recorder.drop_early_loaders()
            self._recorder.hold_loaders = True
        inner()

    def _restore_for_finder(self, inner: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """That checkpoint undoes the finder's steps, and is none to resume from."""
        assert self._recorder is not None
        recorder, self._recorder, state = self._recorder, None, self._state
        try:
            with recorder.loop.keeping_the_checkpoint():
                inner(*args, **kwargs)
        finally:
            self._recorder, self._state = recorder, state

    def _record(self, wrapper: Callable[..., Any], inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Whatever fails in `wrapper`, Lightning's `inner` runs once, and its own errors pass through."""
        results: list[Any] = []
        running = False

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal running
            running = True
            results.append(inner(*args, **kwargs))
            running = False
            return results[0]

        try:
            return wrapper(call, *args, **kwargs)
        except Exception as error:
            if running:
                raise
            self._fail(error)
        return results[0] if results else inner(*args, **kwargs)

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
        self._recorder.first_flags = training_flags(trainer.lightning_module)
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
            replay = Replay(self._recorder, own or state["ranks"]["0"], own is None, state["world_size"])
            replay.attach(self._patches, self._record)
            return
        self._state = {}
        if problem and not trainer.global_rank:
            say(f"the resume is not exact, and goes as Lightning's own does: {problem}.", 0, logging.WARNING)

    @never_fatal
    def _current_state(self, patience_s: float) -> dict[str, Any]:
        recorder = self._recorder
        if recorder is None or not (
            states := self._ranks.gather({} if self._failed else recorder.offers(), patience_s)
        ):
            return {} if self._failed else self._state
        step, world_size = recorder.trainer.global_step, recorder.trainer.world_size
        return {"format": STATE_FORMAT, "global_step": step, "world_size": world_size, "ranks": states}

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
