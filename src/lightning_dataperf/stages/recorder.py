"""Recording an attempt, for both `profile_stages` and `StageProfiler`."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from lightning_dataperf.stages import attribution, events, reordering, rows, samples, selection
from lightning_dataperf.stages.marks import Call, StageMarks
from lightning_dataperf.stages.report import StageReport
from lightning_dataperf.stages.rows import COMMUNICATION, OUTSIDE, Op
from lightning_dataperf.stages.selection import StageChoice
from lightning_dataperf.util import batch
from lightning_dataperf.util.log import listing

_MOST_OF_THE_TIME = 0.5


class StageRecorder:
    """Profiles a model pass by pass, samples its inputs and outputs, and averages the passes into a report."""

    def __init__(
        self, model: torch.nn.Module, stages: StageChoice, on_cuda: bool, compiler: Callable[[Call], Call] | None = None
    ) -> None:
        self._model, self._stages = model, selection.select(model, stages)
        self.marks, self._on_cuda = StageMarks(self._stages, compiler), on_cuda
        self._session: events.ProfilerSession | None = None
        self._passes: list[dict[tuple[str, str], list[Op]]] = []
        self._sizes: list[int] = []
        self._turns = itertools.count()
        self._report = report = StageReport([], clock="cuda" if on_cuda else "cpu")
        if selection.is_compiled(model):
            report.notes.append("The model is compiled as a whole. Compile its stages one by one, to see them apart.")

    @property
    def passes(self) -> int:
        return len(self._passes)

    def keep_input(self, nested: Any) -> None:
        samples.extend(self._report.inputs, nested)

    def keep_output(self, stage: str, nested: Any) -> None:
        """This is slow, so call it in a pass that is not timed."""
        samples.extend(self._report.outputs.setdefault(stage, []), nested, next(self._turns))

    def begin_pass(self) -> None:
        self._session = self._session or events.ProfilerSession(self._on_cuda)

    @contextlib.contextmanager
    def phase(self, mark: str) -> Iterator[None]:
        with self.marks.installed(), events.mark(mark):
            yield

    def abandon_pass(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.stop()

    def end_pass(self, batch_size: int) -> None:
        if (session := self._session) is not None:
            self.abandon_pass()
            if not self._on_cuda:
                self._report.yardstick_s.append(_time_reference_work())
            seen = list(session.events())
            if not self._passes:
                self._report.after_selection = reordering.after_selection(seen)
            self._passes.append(attribution.attribute(seen))
            self._sizes.append(batch_size)

    def report(self) -> StageReport:
        """Call this once, after the last pass. Stages come in the order in which they first finish."""
        report = self._report
        stages = [stage for stage in dict.fromkeys([*report.outputs, *self._stages]) if stage != OUTSIDE]
        communicates = any(stage == COMMUNICATION for ops in self._passes for _, stage in ops)
        order = [*stages, *[COMMUNICATION] * communicates, OUTSIDE]
        forward, backward = ([self._averaged(phase, stage) for stage in order] for phase in ("forward", "backward"))
        report.rows, report.backward = forward, backward if any(row.ops for row in backward) else []
        report.threads = torch.get_num_threads()
        if idle := [row.stage for row in forward[: len(stages)] if not row.ops and row.stage not in report.outputs]:
            report.notes.append(
                f"Never called, or only inside compiled code or one of torch's fused layers: {listing(idle)}."
            )
        report.hint = self._hint(forward[: len(stages)], report.total.time_s)
        _drop_unneeded_rows(report)
        return report

    def _averaged(self, phase: str, stage: str) -> rows.StageRow:
        row = rows.averaged(stage, [ops.get((phase, stage), []) for ops in self._passes], self._sizes)
        return replace(row, module=selection.class_names(self._stages.get(stage, [])))

    def _hint(self, stages: list[rows.StageRow], total_s: float) -> str:
        for row in stages:
            if row.time_s > _MOST_OF_THE_TIME * total_s and (
                choice := selection.opening(self._model, self._stages, row.stage)
            ):
                share, argument = row.time_s / total_s, json.dumps(choice, ensure_ascii=False)
                return f"{row.stage} is {share:.0%} of the time. To see its parts, pass stages={argument}"
        return ""


def _drop_unneeded_rows(report: StageReport) -> None:
    """Only outputs that come after a selection can have changed their order."""
    selecting = [row.stage for row in report.rows if reordering.selects(row)]
    first = min((each.turn for stage in selecting for each in report.outputs.get(stage, [])), default=None)
    for kept in report.outputs.values():
        kept[:] = [each if first is not None and each.turn >= first else replace(each, rows=None) for each in kept]


def frames(given: Any) -> int:
    """The number of frames in a batch or a call's arguments. Detectors take a list of pictures, one frame each."""
    first = given[0] if isinstance(given, (list, tuple)) and given else None
    pictures = first if isinstance(first, (list, tuple)) else ()
    if pictures and all(torch.is_tensor(each) and each.ndim == 3 and len(each) in (1, 3) for each in pictures):
        return len(pictures)
    return batch.batch_size(given) or 1


def _time_reference_work() -> float:
    """A few milliseconds of arithmetic on torch's threads. Autocast leaves doubles alone."""
    square, result = (torch.ones(192, 192, dtype=torch.float64, device="cpu") for _ in range(2))
    torch.mm(square, square, out=result)
    began = time.perf_counter()
    for _ in range(10):
        torch.mm(square, square, out=result)
    return time.perf_counter() - began
