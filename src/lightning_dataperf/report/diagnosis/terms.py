"""Our switches and the worker count, as the user would type them in the framework that runs the script."""

from lightning_dataperf.report.diagnosis.case import LoopCase
from lightning_dataperf.report.schema import Report

_WORKER_OPTIONS = {"ultralytics": "`workers=`", "basicsr": "`num_worker_per_gpu`"}


def workers(case: LoopCase) -> str:
    if case.report.framework == "transformers":
        return "`dataloader_num_workers`"
    if case.report.framework == "mmengine":
        return f"`{case.name}_dataloader.num_workers`"
    return next((option for library, option in _WORKER_OPTIONS.items() if case.uses(library)), "`num_workers`")


def loader_option(case: LoopCase, option: str) -> str:
    """`option` is an argument of `DataLoader`, such as `persistent_workers=True`."""
    return f"`{'dataloader_' * (case.report.framework == 'transformers')}{option}`"


def sets_workers(case: LoopCase) -> bool:
    """Ultralytics' trainer ignores `workers=` unless it trains on CUDA."""
    return case.report.framework != "ultralytics" or case.report.clock == "cuda" or case.workers > 0


def add_tuner(report: Report) -> str:
    return "Run with `dataperf run --tune`" if report.by_command or report.plain_loop else "Add `WorkerTuner()`"


def add_decode_cache(report: Report) -> str:
    flag = "run with `dataperf run --cache`"
    return flag if report.by_command or report.plain_loop else f"{flag}, which adds the callback `DecodeCache()`"
