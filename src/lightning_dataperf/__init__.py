"""Measure how long training waits for data, and remove the wait in the running job."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_dataperf.cache.dataset import CachedDataset
    from lightning_dataperf.callbacks.auto_pin_memory import AutoPinMemory
    from lightning_dataperf.callbacks.data_time_monitor import DataTimeMonitor
    from lightning_dataperf.callbacks.worker_tuner import WorkerTuner
    from lightning_dataperf.loading.loader import TunedLoader
    from lightning_dataperf.speech.datamodule import WeightedLangDataModule
    from lightning_dataperf.speech.mux import safe_mux
    from lightning_dataperf.video.datamodule import DALIVideoDataModule

__all__ = [
    "AutoPinMemory",
    "CachedDataset",
    "DALIVideoDataModule",
    "DataTimeMonitor",
    "TunedLoader",
    "WeightedLangDataModule",
    "WorkerTuner",
    "safe_mux",
]

_MODULES = {
    "AutoPinMemory": "callbacks.auto_pin_memory",
    "CachedDataset": "cache.dataset",
    "DALIVideoDataModule": "video.datamodule",
    "DataTimeMonitor": "callbacks.data_time_monitor",
    "TunedLoader": "loading.loader",
    "WeightedLangDataModule": "speech.datamodule",
    "WorkerTuner": "callbacks.worker_tuner",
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
