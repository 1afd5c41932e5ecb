"""StageProfiler."""

import contextlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_dataperf.callbacks.base import RunCallback, never_fatal
from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.compat import lightning
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.stages import events, selection
from lightning_dataperf.stages.attribution import BACKWARD, FORWARD
from lightning_dataperf.stages.recorder import StageRecorder, frames
from lightning_dataperf.stages.report import StageReport
from lightning_dataperf.stages.rows import OUTSIDE
from lightning_dataperf.stages.selection import StageChoice
from lightning_dataperf.util import arguments
from lightning_dataperf.util.log import count, printable, say, warn_fallback


class StageProfiler(RunCallback):
    """FPS for each stage of the model, forward and backward, from a few real steps on rank 0. Then it detaches.

    Example::

        profiler = StageProfiler()
        Trainer(callbacks=[profiler]).fit(model, loader)
        profiler.report().rows

    Args:
        stages: Names or patterns such as "backbone.*", or `{label: names}` for groups. By default the model's children.
        dirpath: The folder in which a new one, `stages`, is made. By default the trainer's log folder.
        warmup: Steps before the profiled ones. The first gives the samples of each stage's output.
        steps: Profiled steps.
    """

    _LIVE = ("_recorder", "_until_teardown")

    def __init__(
        self, stages: StageChoice = None, dirpath: str | os.PathLike[str] | None = None, warmup: int = 3, steps: int = 8
    ) -> None:
        super().__init__()
        selection.check(stages)
        self.stages, self.dirpath = stages, arguments.optional_folder("dirpath", dirpath)
        self.warmup, self.steps = arguments.whole_number("warmup", warmup, 1), arguments.whole_number("steps", steps, 1)
        self._recorder: StageRecorder | None = None
        self._until_teardown: Patches | None = None
        self._report: StageReport | None = None
        self._folder, self._done, self._size = "", 0, 1

    def report(self) -> StageReport:
        if self._report is None:
            raise RuntimeError(
                f"StageProfiler has no report. It makes one on rank 0, in a run of over {count(self.warmup, 'step')}."
            )
        return self._report

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._folder = self.dirpath or trainer.log_dir or trainer.default_root_dir  # A collective.
        super().setup(trainer, pl_module, stage)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._restore_environment()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._restore_environment()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Not in `setup`, since a module may build its layers after that."""
        if self._patches is not None and self._recorder is None:
            selection.select(pl_module, self.stages)  # A wrong name must raise on every rank.
            self._begin(trainer, pl_module, self._patches)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if lightning.is_evaluating(trainer):
            self.on_train_start(trainer, pl_module)

    on_test_start = on_predict_start = on_validation_start

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._recorder is not None:
            self._end_step(trainer, self._recorder)

    def on_validation_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._recorder is not None and lightning.is_evaluating(trainer):
            self._end_step(trainer, self._recorder)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def _attach(self, trainer: Any, patches: Patches) -> None:
        self._done = 0

    @never_fatal
    def _begin(self, trainer: Any, pl_module: Any, patches: Patches) -> None:
        if not trainer.is_global_zero or self._failed:
            return
        if lightning.uses_torch_profiler(trainer):
            raise RuntimeError("The Trainer's `profiler` is torch's too, and there can be only one. Leave that out.")
        if (kind := trainer.strategy.root_device.type) not in ("cpu", "cuda"):
            raise RuntimeError(f"torch.profiler cannot time ops on {kind!r}. Use `StageReport.from_csv`.")
        self._recorder = StageRecorder(pl_module, self.stages, kind == "cuda")
        patches.wrap(trainer.strategy, lightning.step_name(next(iter(lightning.loops(trainer)))), self._forward)
        patches.wrap(trainer.strategy, "backward", self._backward)

    def _forward(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            self._enter(stack, args[0] if args else None)
            output = inner(*args, **kwargs)
        if not self._done:
            self._keep_output(OUTSIDE, output)
        return output

    def _backward(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._recorder is None or self._done < self.warmup:
            return inner(*args, **kwargs)
        with self._recorder.phase(BACKWARD):
            return inner(*args, **kwargs)

    @never_fatal
    def _enter(self, stack: contextlib.ExitStack, given: Any) -> None:
        assert self._recorder is not None
        if not self._done:
            self._recorder.keep_input(given)
            stack.enter_context(self._recorder.marks.installed(self._keep_output))
        elif self._done >= self.warmup:
            self._size = frames(given)
            self._recorder.begin_pass()
            stack.enter_context(self._recorder.phase(FORWARD))

    @never_fatal
    def _keep_output(self, stage: str, output: Any) -> None:
        if self._recorder is not None:
            self._recorder.keep_output(stage, output)

    @never_fatal
    def _end_step(self, trainer: Any, recorder: StageRecorder) -> None:
        self._done += 1
        if self._done == self.warmup + self.steps and cuda_api.cuda(trainer.strategy.root_device):
            self._until_teardown = Patches()  # The profiler reads the variable later too, on a thread of its own.
            events.detach_cupti_at_next_stop(self._until_teardown)
        recorder.end_pass(self._size)
        if recorder.passes >= self.steps:
            self._end(trainer, "finished")

    def _restore_environment(self) -> None:
        if self._until_teardown is not None:
            self._until_teardown.remove()

    def _fail(self, error: Exception) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            with contextlib.suppress(Exception):
                recorder.abandon_pass()
        super()._fail(error)

    def _detach(self, trainer: Any, status: str) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is None:
            return
        recorder.abandon_pass()
        if not recorder.passes:
            say(f"StageProfiler has no report: the run ended within its {count(self.warmup, 'step')} of `warmup`.")
            return
        self._report = recorder.report()
        lines = f"[dataperf] {self._report}"
        try:
            lines += "\n" + printable(f"Saved in {self._report.save(_new_folder(self._folder))}")
        except (OSError, ValueError) as error:
            warn_fallback("the stages' report could not be saved. Set `dirpath`", error)
        lightning.print_above_bar(trainer, lines)

    def _results(self) -> dict[str, Any]:
        return {"_report": self._report}


def _new_folder(parent: str) -> Path:
    """Makes `stages`, or the first free one of `stages-1`, `stages-2` and so on."""
    if "://" in parent:
        raise ValueError(f"{parent} is not on this machine")
    for number in itertools.count():
        folder = Path(parent, f"stages-{number}" if number else "stages").expanduser()
        folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
