"""Looking beneath the wrappers around a dataset, such as `Subset` and `ConcatDataset`."""

from typing import Any

from torch.utils.data import Subset

_MAX_DATASETS = 10_000


def layers(dataset: Any, through_joins: bool = True) -> list[Any]:
    """The dataset, and then those that it wraps as its `dataset` or joins as its `datasets`, the nearest first."""
    found = [dataset]
    for each in found:
        attributes = getattr(each, "__dict__", {})
        found += [inner] if (inner := attributes.get("dataset")) is not None else []
        found += joined if through_joins and type(joined := attributes.get("datasets")) is list else []
        del found[_MAX_DATASETS:]
    return found


def loads_one_by_one(dataset: Any) -> bool:
    """Whether a stock loader's batch holds just what `dataset[index]` gives for each of its indices."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return not getattr(dataset, "__getitems__", None)
