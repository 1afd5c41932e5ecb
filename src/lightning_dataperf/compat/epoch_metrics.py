"""What `self.log(..., on_epoch=True)` has added up in the current training epoch. Lightning's checkpoints lack it."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

_FLAGS = ("prog_bar", "logger", "on_step", "metric_attribute")
_MERGES = {"mean": operator.add, "sum": operator.add, "max": torch.maximum, "min": torch.minimum}


class EpochMetrics:
    """Saves those totals as plain data. After a resume it holds each earlier one until its name is logged."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._earlier: list[Mapping[str, Any]] = []
        self._logged_by_us: list[str] = []

    @property
    def _results(self) -> Any:
        return self._trainer.fit_loop.epoch_loop._results

    def save(self) -> list[Mapping[str, Any]]:
        self.merge()
        saved = list(self._earlier)
        for result in self._results.values():
            meta, metric = result.meta, result if result.is_tensor else result.value
            if meta.on_epoch and not result.has_reset:
                settings = {name: getattr(meta, name) for name in ("fx", "name", *_FLAGS)}
                settings["reduce_fx"] = next(
                    (each for each in _MERGES if getattr(meta, f"is_{each}_reduction")), "mean"
                )
                settings |= {"sync_dist": bool(meta.sync.should), "rank_zero_only": meta.sync.rank_zero_only}
                state = {name: _plain(getattr(metric, name)) for name in metric._defaults}
                saved.append({"log": settings, "is_tensor": result.is_tensor, "state": state})
        return saved

    def restore(self, saved: Sequence[Mapping[str, Any]]) -> None:
        """One that the epoch's first hooks have logged again stays as it is."""
        self._earlier = [each for each in saved if _key(each) not in self._results]
        for each in self._earlier:
            if not each["is_tensor"] and (metric := self._metric(each)) is not None:
                metric._update_count, metric._computed = 1, None
                for name, value in each["state"].items():
                    setattr(metric, name, self._tensors(value))

    def merge(self) -> None:
        """After a step: add the earlier total of each name that has now been logged again."""
        results = self._results
        for each in [each for each in self._earlier if _key(each) in results]:
            self._earlier.remove(each)
            result = results[_key(each)]
            for name, value in each["state"].items() if each["is_tensor"] else ():
                merge = _MERGES[each["log"]["reduce_fx"] if name == "value" else "sum"]
                setattr(result, name, merge(getattr(result, name), self._tensors(value)))

    def log_the_rest(self) -> None:
        """Before the hooks of the epoch's end, for names that no step since the resume has logged."""
        self.merge()
        while self._earlier:
            each = self._earlier.pop(0)
            if (value := self._tensors(["float32", 0]) if each["is_tensor"] else self._metric(each)) is not None:
                self._results.log(**each["log"], value=value, batch_size=1, sync_dist_fn=self._trainer.strategy.reduce)
                self._logged_by_us.append(_key(each))
                (result := self._results[_key(each)])._forward_cache = None
                for name, total in each["state"].items() if each["is_tensor"] else ():
                    setattr(result, name, self._tensors(total))

    def forget_ours(self) -> None:
        """After those hooks. Lightning raises if a name is later logged with other settings than at first."""
        while self._logged_by_us:
            self._results.pop(self._logged_by_us.pop(), None)

    def _metric(self, saved: Mapping[str, Any]) -> Any:
        return dict(self._trainer.lightning_module.named_modules()).get(saved["log"]["metric_attribute"])

    def _tensors(self, plain: Sequence[Any]) -> Any:
        kind, values, *shape = plain
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(self._tensors, values))
        if kind == "value":
            return values
        tensor = torch.tensor(values, dtype=getattr(torch, kind), device=self._trainer.strategy.root_device)
        return tensor.reshape(*shape) if shape else tensor


def _key(saved: Mapping[str, Any]) -> str:
    return "{fx}.{name}".format(**saved["log"])


def _plain(state: Any) -> list[Any]:
    if isinstance(state, (list, tuple)):
        return ["list" if isinstance(state, list) else "tuple", list(map(_plain, state))]
    if not torch.is_tensor(state):
        return ["value", state]
    return [str(state.dtype).removeprefix("torch."), state.tolist(), list(state.shape)]
