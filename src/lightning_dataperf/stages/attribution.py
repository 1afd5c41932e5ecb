"""From one pass's events to each stage's ops. Every event's self time goes to exactly one op of one stage."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_dataperf.stages import rows
from lightning_dataperf.stages.rows import COMMUNICATION, OUTSIDE, Op, is_matmul_conv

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
    communication_ns: int = 0
    """The time of the NCCL kernels that it launched itself, which is not in `device_ns`."""


@dataclass
class _Call:
    """An event in a thread's call tree. An op that torch only dispatches to is added to its caller's time."""

    event: ProfilerEvent
    phase: str | None
    stage: str
    self_ns: int
    holds_matmul_conv: bool = False
    inner: list["_Call"] = field(default_factory=list)

    def __post_init__(self) -> None:
        name = self.event.name
        self.overhead = BETWEEN_OPS if _NO_OP.match(name) else COMPILED if _COMPILED.match(name) else None
        """The row for an event that only spans other work."""
        self.is_op = not self.overhead and ("::" in name or name.startswith("triton_"))
        self.matmul_conv = self.is_op and is_matmul_conv(name)


def attribute(events: Iterable[ProfilerEvent]) -> dict[tuple[str, str], list[Op]]:
    """The ops of each phase and stage. Events outside the marks of both phases are left out."""
    open_calls: dict[int, list[_Call]] = defaultdict(list)
    node_stages: dict[tuple[int, int], str] = {}
    latest: dict[int, str] = {}
    outermost: dict[tuple[str, str], list[_Call]] = defaultdict(list)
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
            # Accumulating a weight's gradient has no node number. It runs right after the node that computed it.
            known = node_stages.get(event.node, stage) if event.node[1] >= 0 else latest.get(event.thread, stage)
            phase, stage = "backward", known
            latest[event.thread] = stage
        elif event.node[1] >= 0 and event.node[0] == event.thread and not (caller and caller.event.node == event.node):
            node_stages[event.node] = stage  # An op that makes no node has the next one's number, so the last wins.

        call = _Call(event, phase, stage, event.end_ns - event.start_ns if event.device_ns is None else event.device_ns)
        if caller and event.device_ns is None:
            caller.self_ns -= call.self_ns
        if caller and caller.is_op and call.is_op:
            caller.inner.append(call)
        elif phase is not None:
            outermost[phase, stage].append(call)
        if event.communication_ns and phase is not None:
            outermost[phase, COMMUNICATION].append(_Call(event, phase, COMMUNICATION, event.communication_ns))
        for outer in stack if call.matmul_conv else ():
            outer.holds_matmul_conv = True
        stack.append(call)
    return {key: rows.merged(op for call in calls for op in _ops(call)) for key, calls in outermost.items()}


def _ops(call: _Call) -> list[Op]:
    """The call's own row, then those of the inner ops that are work of another kind."""
    time_ns, apart, waiting = call.self_ns, [], list(call.inner)
    while waiting:
        inner = waiting.pop()
        if inner.event.name in _COPIES if call.matmul_conv else call.holds_matmul_conv:
            apart += _ops(inner)
        else:
            time_ns += inner.self_ns
            waiting += inner.inner
    event, time_s = call.event, max(time_ns, 0) / 1e9
    if call.overhead:
        own = Op(call.overhead, False, "", "", 0.0, time_s)
    else:
        own = Op(event.name, call.matmul_conv, event.shapes, event.dtype, 1.0, time_s)
    return [own, *apart] if time_s else apart
