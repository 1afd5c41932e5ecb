"""From one pass's events to each stage's ops. Every event's self time goes to exactly one op of one stage."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_dataperf.stages import rows
from lightning_dataperf.stages.rows import OUTSIDE, Op, is_matmul_conv

FORWARD, BACKWARD, STAGE = "dataperf forward", "dataperf backward", "dataperf stage "
"""The names of our marks. A stage's own name follows `STAGE`."""
BETWEEN_OPS, COMPILED = "(between ops)", "(compiled code)"

_AUTOGRAD = "autograd::engine::evaluate_function"
_NO_OP = re.compile(r"dataperf |autograd::engine|torch::autograd::|profiler::|\w+Backward\d+$|\[pl\]")
_COMPILED = re.compile(r"Torch-Compiled Region|## Call Compiled|CompiledFunction|TorchDynamo|Pregraph|AOTDispatcher")
_COPIES = ("aten::to", "aten::contiguous", "aten::clone")


class ProfilerEvent(NamedTuple):
    """One op or marked range from `torch.profiler`, as plain data."""

    name: str
    thread: int
    start_ns: int
    end_ns: int
    device_ns: int | None = None
    """The time of the kernels that it launched itself. `None` when profiling a CPU."""
    node: tuple[int, int] = (0, -1)
    """The thread and number of the autograd node that it makes or runs."""
    shapes: str = ""
    dtype: str = ""


@dataclass
class _OpenEvent:
    """An event on a thread's call stack, with the phase and stage that it belongs to."""

    event: ProfilerEvent
    phase: str | None
    stage: str
    entry: "_OpTotal"


@dataclass
class _OpTotal:
    """A row of the op table. An op that torch only dispatches to is added to its caller's row."""

    op: str
    shapes: str = ""
    dtype: str = ""
    is_op: bool = False
    matmul_conv: bool = False
    time_ns: int = 0
    holds_matmul_conv: bool = False
    inner: list["_OpTotal"] = field(default_factory=list)


def attribute(events: Iterable[ProfilerEvent]) -> dict[tuple[str, str], list[Op]]:
    """The ops of each phase and stage. Events outside the marks of both phases are left out."""
    open_calls: dict[int, list[_OpenEvent]] = defaultdict(list)
    node_stages: dict[tuple[int, int], str] = {}
    latest: dict[int, str] = {}
    entries: dict[tuple[str, str], list[_OpTotal]] = defaultdict(list)
    for event in sorted(events, key=lambda event: (event.start_ns, -event.end_ns)):
        stack = open_calls[event.thread]
        while stack and (stack[-1].event.end_ns <= event.start_ns or stack[-1].event.end_ns < event.end_ns):
            stack.pop()
        caller = stack[-1] if stack else None
        phase, stage = (caller.phase, caller.stage) if caller else (None, OUTSIDE)
        if event.name in (FORWARD, BACKWARD):
            phase = event.name.removeprefix("dataperf ")
        elif event.name.startswith(STAGE):
            stage = event.name.removeprefix(STAGE)
        elif event.name.startswith("Optimizer."):  # Manual optimisation, inside the training step.
            phase = None
        elif event.name.startswith(_AUTOGRAD):
            # A weight's gradient has no number, and is stored right after the node that computed it.
            known = node_stages.get(event.node, stage) if event.node[1] >= 0 else latest.get(event.thread, stage)
            phase, stage = "backward", known
            latest[event.thread] = stage
        elif event.node[1] >= 0 and event.node[0] == event.thread and not (caller and caller.event.node == event.node):
            node_stages[event.node] = (
                stage  # Ops that make no node carry the next node's number, so the last one counts.
            )

        call = _OpenEvent(event, phase, stage, _entry(event))
        call.entry.time_ns = event.end_ns - event.start_ns if event.device_ns is None else event.device_ns
        if caller and event.device_ns is None:
            caller.entry.time_ns -= call.entry.time_ns
        if caller and caller.entry.is_op and call.entry.is_op:
            caller.entry.inner.append(call.entry)
        elif phase is not None:
            entries[phase, stage].append(call.entry)
        for outer in stack if call.entry.matmul_conv else ():
            outer.entry.holds_matmul_conv = True
        stack.append(call)
    return {key: rows.merged(op for entry in found for op in _ops(entry)) for key, found in entries.items()}


def _entry(event: ProfilerEvent) -> _OpTotal:
    if _NO_OP.match(event.name):
        return _OpTotal(BETWEEN_OPS)
    if _COMPILED.match(event.name):
        return _OpTotal(COMPILED)
    is_op = "::" in event.name or event.name.startswith("triton_")
    return _OpTotal(event.name, event.shapes, event.dtype, is_op, is_op and is_matmul_conv(event.name))


def _ops(entry: _OpTotal) -> list[Op]:
    """The entry's own line, then those of the inner ops that are work of another kind."""
    time_ns, apart, waiting = entry.time_ns, [], list(entry.inner)
    while waiting:
        inner = waiting.pop()
        if inner.op in _COPIES if entry.matmul_conv else entry.holds_matmul_conv:
            apart += _ops(inner)
        else:
            time_ns += inner.time_ns
            waiting += inner.inner
    calls = float(entry.op not in (BETWEEN_OPS, COMPILED))
    own = Op(entry.op, entry.matmul_conv, entry.shapes, entry.dtype, calls, max(time_ns, 0) / 1e9)
    return [own, *apart] if own.time_s else apart
