"""Every call to `torch.profiler`: marking ranges, and reading events back as plain data."""

import contextlib
import os
import re
from collections import Counter
from functools import partial
from typing import Any

import torch

from lightning_dataperf.process.patches import Patches
from lightning_dataperf.stages.attribution import ProfilerEvent

_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "long int": "int64", "int": "int32"}
_CUDA_RUNTIME = re.compile(r"(cu|cuda|hip)[A-Z]")
_QUIET, _TEARDOWN = "KINETO_LOG_LEVEL", "TEARDOWN_CUPTI"
_NO_TENSOR = ("", "Scalar", "ScalarList", "TensorList", "GenericList")


def mark(name: str) -> contextlib.AbstractContextManager[Any]:
    quick = getattr(torch._C._profiler, "_RecordFunctionFast", None)  # The public one costs ten times as much.
    marked: contextlib.AbstractContextManager[Any] = (quick or torch.profiler.record_function)(name)
    return marked


def detach_cupti_at_next_stop(patches: Patches) -> None:
    """Left attached, CUPTI slows training by 10 to 20%. The caller must start no other session soon: that can deadlock.

    Before CUDA 12.6, detaching it can crash a job that uses CUDA graphs.
    """
    version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    if version >= (12, 6) and _TEARDOWN not in os.environ:
        os.environ[_TEARDOWN] = "1"
        patches.on_remove(partial(os.environ.pop, _TEARDOWN, None))


class ProfilerSession:
    """Runs `torch.profiler` from construction until `stop`."""

    def __init__(self, on_cuda: bool) -> None:
        if torch._C._autograd._profiler_enabled():
            raise RuntimeError("Another torch profiler is running, and there can be only one. Switch that one off.")
        self._on_cuda, activity = on_cuda, torch.profiler.ProfilerActivity
        activities = [activity.CPU, activity.CUDA] if on_cuda else [activity.CPU]
        self._profile = torch.profiler.profile(activities=activities, record_shapes=True)
        ours = _QUIET not in os.environ
        os.environ.setdefault(_QUIET, "6")  # Else it prints two lines for each pass. It reads this once.
        try:
            self._profile.start()
        finally:
            if ours:
                del os.environ[_QUIET]
        torch.empty(1).view(-1)  # The first event pays for the profiler's buffers.

    def stop(self) -> None:
        self._profile.stop()

    def events(self) -> list[ProfilerEvent]:
        """From the raw results: `profile.events()` takes far longer than the pass itself."""
        assert self._profile.profiler is not None and self._profile.profiler.kineto_results is not None
        return plain(self._profile.profiler.kineto_results.events(), self._on_cuda)


def plain(raw: list[Any], on_cuda: bool) -> list[ProfilerEvent]:
    kernels_ns, nccl_ns = Counter[int](), Counter[int]()
    on_host = []
    for event in raw:
        if event.device_type().name != "CPU":
            if not event.is_user_annotation():
                counted = nccl_ns if event.name().startswith("nccl") else kernels_ns
                counted[event.linked_correlation_id()] += event.duration_ns()
        elif not (event.linked_correlation_id() or event.is_async() or _CUDA_RUNTIME.match(event.name())):
            on_host.append(event)
    return [
        ProfilerEvent(
            event.name(),
            event.start_thread_id(),
            event.start_ns(),
            event.start_ns() + event.duration_ns(),
            kernels_ns.pop(event.correlation_id(), 0) if on_cuda else None,
            (event.fwd_thread_id() or event.start_thread_id(), event.sequence_nr()),
            *_arguments(event),
            nccl_ns.pop(event.correlation_id(), 0),
        )
        for event in on_host
        if event.start_thread_id() == event.end_thread_id()
    ]


def _arguments(event: Any) -> tuple[str, str]:
    tensors = [each for each in zip(event.shapes(), event.dtypes(), strict=False) if each[1] not in _NO_TENSOR]
    dtype = tensors[0][1].removeprefix("c10::").lower() if tensors else ""
    return " ".join("x".join(map(str, shape)) or "()" for shape, _ in tensors), _DTYPES.get(dtype, dtype)
