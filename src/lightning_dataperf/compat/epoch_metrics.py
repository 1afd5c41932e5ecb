"""What `self.log(..., on_epoch=True)` has added up in the current training epoch. Lightning's checkpoints lack it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

_FLAGS = ("prog_bar", "logger", "on_step", "metric_attribute")
_REDUCTIONS = ("mean", "sum", "max", "min")
_MAX_VALUES = 4096


def save(trainer: Any) -> list[dict[str, Any]]:
    """As plain data. A torchmetrics object whose state is a list, or large, is left out."""
    saved = []
    for result in trainer.fit_loop.epoch_loop._results.values():
        meta, metric = result.meta, result if result.is_tensor else result.value
        state = {name: getattr(metric, name) for name in metric._defaults}
        small = all(torch.is_tensor(each) and each.numel() <= _MAX_VALUES for each in state.values())
        if meta.on_epoch and small and not result.has_reset:
            settings = {name: getattr(meta, name) for name in ("fx", "name", *_FLAGS)}
            settings["reduce_fx"] = next(
                (each for each in _REDUCTIONS if getattr(meta, f"is_{each}_reduction")), "mean"
            )
            settings |= {"sync_dist": bool(meta.sync.should), "rank_zero_only": meta.sync.rank_zero_only}
            values = {name: [str(each.dtype).removeprefix("torch."), each.tolist()] for name, each in state.items()}
            saved.append({"log": settings, "is_tensor": result.is_tensor, "state": values})
    return saved


def restore(trainer: Any, saved: Sequence[Mapping[str, Any]]) -> None:
    """One that the epoch's first hooks have logged again stays as it is."""
    results, device = trainer.fit_loop.epoch_loop._results, trainer.strategy.root_device
    modules = dict(trainer.lightning_module.named_modules())
    for each in saved:
        settings, key = each["log"], "{fx}.{name}".format(**each["log"])
        value = torch.zeros((), device=device) if each["is_tensor"] else modules.get(settings["metric_attribute"])
        if key in results or value is None:
            continue
        results.log(**settings, value=value, batch_size=1, sync_dist_fn=trainer.strategy.reduce)
        result = results[key]
        result._forward_cache = None
        trainer._logger_connector._first_loop_iter = False  # An epoch's first batch would clear it.
        result.meta.__class__ = type("RestoredMetadata", (type(result.meta),), {"__eq__": _adopt})
        metric: Any = result if each["is_tensor"] else value
        metric._update_count, metric._computed = 1, None
        for name, (dtype, values) in each["state"].items():
            setattr(metric, name, torch.tensor(values, dtype=getattr(torch, dtype), device=device))


def _adopt(restored: Any, logged: Any) -> bool:
    """Lightning raises if a name's settings differ from its first `log`. That was ours, so the user's win."""
    restored.__class__ = type(logged)
    vars(restored).update(vars(logged))
    return True
