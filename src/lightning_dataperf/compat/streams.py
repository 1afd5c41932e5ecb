"""Libraries whose streams keep a loaded state, and would begin each later pass there. Nothing here imports them."""

from typing import Any

from torch.utils.data import Dataset

_MAX_DATASETS = 1024


def forget_loaded_state(loader: Any) -> None:
    """Before the first new pass after `loader.load_state_dict`."""
    if _comes_from(loader, "litdata.streaming.dataloader"):
        loader.restore = False  # It does so itself only once a pass is read past its last batch.
    datasets: list[Any] = [getattr(loader, "dataset", None)]
    for dataset in datasets:
        if _comes_from(dataset, "datasets.iterable_dataset"):
            dataset.load_state_dict({})
            if getattr(loader, "persistent_workers", False):
                loader._iterator = None  # Those workers' copies have the state too.
        elif len(datasets) < _MAX_DATASETS:
            members = getattr(dataset, "__dict__", {}).values()
            groups = (each if type(each) in (list, tuple) else [each] for each in members)
            datasets += [each for group in groups for each in group[:_MAX_DATASETS] if isinstance(each, Dataset)]


def _comes_from(value: object, module: str) -> bool:
    return any(base.__module__ == module for base in type(value).__mro__)
