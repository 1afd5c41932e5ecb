"""Which phase of start-up a stack is in."""

import re

from lightning_dataperf.compat import lightning
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.sampling import activity, source
from lightning_dataperf.measure.sampling.activity import Activity
from lightning_dataperf.measure.sampling.source import Frame

_DATASET_NAME = re.compile(r"data_?(set|module)|load_data", re.IGNORECASE)
_LOADER_MODULES = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader")


def describe(stack: list[Frame]) -> tuple[str, Activity]:
    """The phase, and what is being done in it. A library's import has the stage "import"."""
    phase, inside = _phase(stack)
    below = stack[inside:]
    if phase in ("worker_start", "first_batch"):
        return phase, activity.loading(below)
    location = source.locate(below)
    innermost = max((number for number, frame in enumerate(below) if frame.is_users), default=0)
    if any(map(_imports, below[innermost:])):
        location = location if below[innermost].is_users else source.Location(call=location.call)
        return "imports" if phase in ("script", "trainer", "dataset") else phase, Activity("import", location)
    if phase == "script":
        phase = "dataset" if any(map(_builds_dataset, stack)) else "imports" if any(map(_imports, stack)) else phase
    return phase, Activity(activity.dataset_stage(below, location), location, activity.is_parked(stack))


def _phase(stack: list[Frame]) -> tuple[str, int]:
    """The phase, and how many outer frames come before that phase's own."""
    phase, inside = "script", 0
    for number, frame in enumerate(stack):
        if frame.package in lightning.PACKAGES:
            if named := lightning.STARTUP_PHASES.get(frame.function):
                return named, number + 1
            if frame.function == lightning.RUN_FUNCTION:
                phase, inside = "trainer", number + 1
        if frame.code in labels.plain_loop and phase == "script":
            phase, inside = "first_batch", number + 1
    waits_for_ranks = any(frame.function == "barrier" for frame in stack[inside:])
    if phase != "script" and not waits_for_ranks and any(map(_loads, stack[inside:])):
        return "worker_start" if activity.loading(stack[inside:]).stage == "start" else "first_batch", inside
    return phase, inside


def _loads(frame: Frame) -> bool:
    if frame.package in lightning.PACKAGES:
        return frame.function in lightning.LOADING_STAGES
    return frame.module.startswith(_LOADER_MODULES) or labels.stage_of(frame.code) not in (None, "idle")


def _imports(frame: Frame) -> bool:
    return frame.code.co_filename.startswith("<frozen importlib")


def _builds_dataset(frame: Frame) -> bool:
    if frame.package == "datasets" or _DATASET_NAME.search(getattr(frame.code, "co_qualname", frame.function)):
        return not frame.in_framework
    if frame.function != "__init__":
        return False
    for kind in list(frame.scope.values()):
        if isinstance(type(kind), type) and issubclass(type(kind), type):
            owns = getattr(vars(kind).get("__init__"), "__code__", None) is frame.code
            names = [base.__name__ for base in kind.__mro__] if owns else []
            if any(map(_DATASET_NAME.search, names)) or (
                owns and "Module" not in names and hasattr(kind, "__getitem__")
            ):
                return True
    return False
