"""AutoPinMemory."""

from functools import partial
from typing import Any

from lightning_dataperf.callbacks.base import RunCallback, never_fatal
from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.compat import lightning
from lightning_dataperf.compat.cuda import Cuda
from lightning_dataperf.loader.managed import ManagedLoader, TrainerLoader, use_pinner
from lightning_dataperf.loader.pinning import Mode, Pinner
from lightning_dataperf.loader.tuning.pin_trial import PinTrial, Verdict
from lightning_dataperf.measure.clock import StepClock
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.util.log import duration, say


class AutoPinMemory(RunCallback):
    """On CUDA, pins batches and overlaps their copy with the step, and keeps each only if it measures faster.

    Example::

        Trainer(accelerator="cuda", callbacks=[AutoPinMemory()]).fit(model, loader)
    """

    _LIVE = ("_choosers",)

    def __init__(self) -> None:
        super().__init__()
        self._choosers: dict[str, _Chooser] | None = None
        self._said_idle = False

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        for chooser in (self._choosers or {}).values():
            chooser.pause()

    def _attach(self, trainer: Any, patches: Patches) -> None:
        root = trainer.strategy.root_device
        cuda = cuda_api.cuda(root)
        if cuda is None:
            if not self._said_idle:
                self._said_idle = True
                reason = f"pinned memory needs a CUDA accelerator, and this run is on {root.type}"
                say(f"AutoPinMemory has nothing to do: {reason}.", trainer.global_rank)
            return
        self._choosers = {}
        lightning.wrap_loaders(patches, trainer, partial(self._wrap, trainer, cuda), outermost=True)

    @never_fatal
    def _wrap(self, trainer: Any, cuda: Cuda, loop: str, index: int, loader: Any) -> Any:
        if self._choosers is None:
            return None
        name = lightning.loader_name(loop, index)
        managed = isinstance(loader, ManagedLoader)
        if name not in self._choosers:
            # A stock loader sees to its own `pin_memory`. For one of ours that is the pinner's job.
            modes = [Mode.PINNED] if managed and getattr(loader, "pin_memory", False) else [Mode.PLAIN, Mode.PINNED]
            # The user's transfer hooks expect a batch that is still on the host.
            if lightning.transfer_is_plain(trainer) and not lightning.step_fetches_for_itself(trainer, loop):
                modes.append(Mode.OVERLAPPED)
            self._choosers[name] = _Chooser(name, trainer.global_rank, cuda, modes)
        proxy = loader if managed else TrainerLoader(loader)
        self._choosers[name].adopt(proxy)
        return proxy

    def _detach(self, trainer: Any, status: str) -> None:
        choosers, self._choosers = self._choosers or {}, None
        for chooser in choosers.values():
            chooser.close()
        if choosers:
            lightning.restore_loaders(trainer, TrainerLoader)

    def _results(self) -> dict[str, Any]:
        return {"_said_idle": self._said_idle}


class _Chooser:
    """Times one loader's steps on the device, and picks its mode."""

    def __init__(self, name: str, rank: int, cuda: Cuda, modes: list[Mode]) -> None:
        self.pinner = Pinner(cuda, self._choose, as_stock=modes[0] is Mode.PINNED)
        self._name, self._rank, self._modes = name, rank, modes
        self._trial = PinTrial(list(modes))
        self._clock = StepClock(self._record, cuda)
        self._timing: int | None = None
        self._managed: ManagedLoader | None = None
        self._said: int | None = None

    def adopt(self, loader: ManagedLoader) -> None:
        self._managed = loader
        use_pinner(loader, self.pinner)

    def pause(self) -> None:
        self._timing = None
        self._clock.abandon_step()

    def close(self) -> None:
        self.pinner.close()
        self._clock.close()
        if self._managed is not None:
            use_pinner(self._managed, None)
        if self._said is None and self._name == "train" and not self.pinner.failed:
            say("train: the run was too short to measure pinning.", self._rank)

    def _choose(self, starts_pass: bool) -> Mode:
        if starts_pass:
            self.pause()
        if self._timing is not None:
            self._clock.end_step(self._timing)
        mode, timed = self._trial.next_step()
        self._timing = mode if timed else None
        if timed:
            self._clock.begin_step()
        return Mode(mode)

    def _record(self, data_s: float, step_s: float, mode: int) -> None:
        verdict = self._trial.record(mode, step_s)
        if verdict is not None and verdict.mode != self._said:
            self._said = verdict.mode
            say(f"{self._name}: {_explain(verdict, self._modes[0])}", self._rank)


def _explain(verdict: Verdict, users: Mode) -> str:
    times = ", ".join(f"{duration(step_s)} {Mode(mode).name.lower()}" for mode, step_s in verdict.step_s.items())
    if verdict.mode == users:
        return f"your wait is not in the copy to the device, so nothing changes (a step takes {times})."
    gain = 1 - verdict.step_s[verdict.mode] / verdict.step_s[users]
    what = "pinning" if verdict.mode == Mode.PINNED else "pinning, with the copy overlapped,"
    return f"{what} makes a step {gain:.0%} shorter, and stays on (a step takes {times})."
