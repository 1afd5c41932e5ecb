"""Measure how long training waits for data, and remove the wait in the running job."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_dataperf.cache.samples.dataset import CachedDataset
    from lightning_dataperf.callbacks.auto_pin_memory import AutoPinMemory
    from lightning_dataperf.callbacks.data_time_monitor import DataTimeMonitor
    from lightning_dataperf.callbacks.decode_cache import DecodeCache
    from lightning_dataperf.callbacks.exact_resume import ExactResume
    from lightning_dataperf.callbacks.fast_loading import FastLoading
    from lightning_dataperf.callbacks.stage_profiler import StageProfiler
    from lightning_dataperf.callbacks.worker_tuner import WorkerTuner
    from lightning_dataperf.loader.tuned_loader import TunedLoader
    from lightning_dataperf.speech.datamodule import WeightedLangDataModule
    from lightning_dataperf.speech.mux import safe_mux
    from lightning_dataperf.stages.comparison import compare_stages
    from lightning_dataperf.stages.profile import profile_stages
    from lightning_dataperf.stages.report import StageReport
    from lightning_dataperf.video.datamodule import DALIVideoDataModule

__all__ = [
    "AutoPinMemory",
    "CachedDataset",
    "DALIVideoDataModule",
    "DataTimeMonitor",
    "DecodeCache",
    "ExactResume",
    "FastLoading",
    "StageProfiler",
    "StageReport",
    "TunedLoader",
    "WeightedLangDataModule",
    "WorkerTuner",
    "compare_stages",
    "profile_stages",
    "safe_mux",
]

_MODULES = {
    "AutoPinMemory": "callbacks.auto_pin_memory",
    "CachedDataset": "cache.samples.dataset",
    "DALIVideoDataModule": "video.datamodule",
    "DataTimeMonitor": "callbacks.data_time_monitor",
    "DecodeCache": "callbacks.decode_cache",
    "ExactResume": "callbacks.exact_resume",
    "FastLoading": "callbacks.fast_loading",
    "StageProfiler": "callbacks.stage_profiler",
    "StageReport": "stages.report",
    "TunedLoader": "loader.tuned_loader",
    "WeightedLangDataModule": "speech.datamodule",
    "WorkerTuner": "callbacks.worker_tuner",
    "compare_stages": "stages.comparison",
    "profile_stages": "stages.profile",
    "safe_mux": "speech.mux",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("lightning-dataperf")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
