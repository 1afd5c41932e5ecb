"""Outputs that a model selects by score, as a detector does its proposals. Rounding changes their order."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lightning_dataperf.stages.attribution import STAGE, ProfilerEvent
from lightning_dataperf.stages.rows import StageRow

_SELECTING_OP = re.compile(r"::_?(topk|(arg|m)?sort|\w*nms\w*)$")
_TOLERANCE, _LEAST_SHARED = 0.01, 0.5  # Rounding moves a row by about 1%, and leaves most rows selected.


class SharedRows(NamedTuple):
    """The rows that two outputs have in common, in one order."""

    first: np.ndarray
    later: np.ndarray
    share: float


def after_selection(events: Iterable[ProfilerEvent]) -> list[str]:
    """The stages that start after a selecting op that is in no stage."""
    found, in_stage_until_ns, selected = [], 0, False
    for event in sorted(events, key=lambda event: (event.start_ns, -event.end_ns)):
        if event.name.startswith(STAGE):
            in_stage_until_ns = max(in_stage_until_ns, event.end_ns)
            found += [event.name.removeprefix(STAGE)] * selected
        elif event.start_ns >= in_stage_until_ns and _SELECTING_OP.search(event.name):
            selected = True
    return list(dict.fromkeys(found))


def selects(row: StageRow) -> bool:
    return any(_SELECTING_OP.search(op.op) for op in row.ops)


def shared_rows(first: np.ndarray | None, later: np.ndarray | None) -> SharedRows | None:
    """Pairs the rows that agree to within rounding. `None` unless most of them have a partner."""
    if first is None or later is None or first.shape[1] != later.shape[1] or min(len(first), len(later)) < 2:
        return None
    if not (np.isfinite(first).all() and np.isfinite(later).all()):
        return None
    scale = np.abs(first).max(0).clip(np.finfo(np.float32).tiny)
    distances = np.zeros((len(first), len(later)), np.float32)
    for one, other in zip((first / scale).T, (later / scale).T, strict=True):
        np.maximum(distances, np.abs(one[:, None] - other), out=distances)
    partners = distances.argmin(1)
    close = distances.min(1) <= _TOLERANCE
    # Counted on both sides, or an output that repeats a few rows would match.
    share = min(close.mean(), (distances.min(0) <= _TOLERANCE).mean())
    return SharedRows(first[close], later[partners[close]], float(share)) if share >= _LEAST_SHARED else None
