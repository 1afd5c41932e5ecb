"""Timing the waits and steps of one pass, for the tuner."""

import time

import torch

from lightning_dataperf.loader.tuning.device_times import DeviceTimes
from lightning_dataperf.loader.tuning.model import Observation
from lightning_dataperf.loader.tuning.tuner import Tuner
from lightning_dataperf.measure.load_cost import LoadCost
from lightning_dataperf.measure.optimiser import OptimiserSteps, optimiser_steps

_MAX_BATCHES_IN_A_STEP = 256


class StepTimer:
    """Tells the tuner of whole optimiser steps. Some loops take all of a step's batches at once, and then compute."""

    def __init__(self, tuner: Tuner) -> None:
        self._tuner = tuner
        self._asked = (0.0, 0.0)
        self._returned: tuple[float, float, int] | None = None
        self._on_device: DeviceTimes | None = None
        self._start: tuple[float, float] | None = None
        """While the pass is starting: its length, and what starting has cost so far."""
        self._optimiser_steps = OptimiserSteps()
        self._steps_seen = 0
        self._in_this_step: list[Observation] = []

    def start_pass(self, length: float, overhead_s: float) -> None:
        tuner = self._tuner
        self._start = (length, overhead_s)
        tuner.passes += 1
        if tuner.counts_optimiser_steps and torch.is_grad_enabled():
            self._optimiser_steps = optimiser_steps()
            self._steps_seen = self._optimiser_steps.count
        if device := tuner.device():
            self._on_device = DeviceTimes(device)
            self._on_device.begin_fetch()

    def begin_fetch(self) -> None:
        self._asked = (time.perf_counter(), time.process_time())
        if self._on_device:
            self._on_device.begin_fetch()

    def end_fetch(self, cost: LoadCost, workers: int | None, remote: int, into_new_memory: bool) -> None:
        """`workers` were loading, beside `remote` ones. With `None`, it says nothing about the tuner's setting."""
        tuner, (asked, asked_cpu), returned = self._tuner, self._asked, self._returned
        seen = Observation(time.perf_counter() - asked, cost, None)
        if returned is not None and returned[2] == tuner.pauses:
            seen = Observation(seen.wait_s, cost, asked - returned[0], asked_cpu - returned[1])
        if self._on_device:
            seen = self._on_device.end_fetch(seen, tuner.setting)
        if into_new_memory and tuner.passes == 1 and tuner.policy:
            tuner.policy.disregard(2)
        if workers != tuner.setting.workers:
            seen = seen._replace(steady=False)
        if self._start is not None:  # A loader with no workers may load a batch or two before they start.
            self._start = (self._start[0], self._start[1] + seen.wait_s)
            if seen.steady:
                seen, self._start = seen._replace(wait_s=self._start[1], step_s=None, pass_length=self._start[0]), None
        self._observe(seen._replace(remote=remote))
        self._returned = (time.perf_counter(), time.process_time(), tuner.pauses)

    def _observe(self, seen: Observation) -> None:
        tuner, step = self._tuner, self._in_this_step
        steps_before, self._steps_seen = self._steps_seen, self._optimiser_steps.count
        stepped = self._steps_seen != steps_before
        if seen.step_s is None or not seen.steady or not tuner.has_seen_a_step or (stepped and not step):
            tuner.has_seen_a_step |= stepped
            step.clear()
            tuner.observe(seen)
            return
        step.append(seen)
        if stepped or len(step) == _MAX_BATCHES_IN_A_STEP:
            tuner.has_seen_a_step, setting = stepped, tuner.setting
            for each in _evened_out(step):
                if tuner.setting == setting:
                    tuner.observe(each)
            step.clear()


def _evened_out(step: list[Observation]) -> list[Observation]:
    """Each batch with an equal share of the step's times."""
    gaps = [each.step_s or 0.0 for each in step]
    means = {
        "wait_s": sum(each.wait_s for each in step) / len(step),
        "step_s": sum(gaps) / len(step),
        "step_cpu_s": sum(each.step_cpu_s for each in step) / len(step),
    }
    burst = len(step) if max(gaps) > 0.75 * sum(gaps) else 1
    return [each._replace(burst=burst, **means) for each in step]  # type: ignore[arg-type]
