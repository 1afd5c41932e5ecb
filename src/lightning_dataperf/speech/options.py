"""The speech arguments, and their checks."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_dataperf.util import arguments

GroupBy = str | Callable[[Any], Any] | None
Cuts = dict[Any, Any] | list[Any] | Any
"""Spelled out, so that LightningCLI can override one group or add one source."""
QUOTE_HINT = "YAML reads `no`, `yes`, `on`, `off` and digits as other things: put the name in quotes."


@dataclass(frozen=True)
class MixOptions:
    """The validated arguments that decide which cuts are used, and how they are mixed and batched."""

    group_by: GroupBy = "language"
    alpha: float = 0.3
    weights: Mapping[str, float] | None = None
    by_duration: bool = False
    max_duration: float = math.inf
    min_cut_duration: float = 0.0
    max_cut_duration: float = math.inf
    sampling_rate: int | None = None
    needs_audio: bool = False

    def keeps(self, duration: Any) -> Any:
        """For one duration, or an array of them."""
        return (duration >= self.min_cut_duration) & (duration <= self.max_cut_duration)


def group_by(value: object) -> GroupBy:
    if value is None or (isinstance(value, str) and value and "." not in value and ":" not in value):
        return value
    return arguments.function("group_by", value)


def mix(alpha: object, given: object) -> tuple[float, dict[str, float] | None]:
    """`alpha` and `weights`. A sweep over an `alpha` that is ignored would run the same job each time."""
    if given is None:
        return arguments.number("alpha", alpha), None
    if alpha not in (None, MixOptions.alpha):
        raise ValueError(f"`alpha={alpha!r}` would do nothing, since `weights` sets the mix. Leave one of them out.")
    return MixOptions.alpha, _weights(given)


def _weights(value: object) -> dict[str, float]:
    if not isinstance(value, Mapping):
        raise TypeError(f"`weights` must map each group to a number, as in {{'en': 2, 'de': 1}}; got {value!r:.100}.")
    checked = {name("weights", key): arguments.number(f"weights[{key!r}]", weight) for key, weight in value.items()}
    if not any(checked.values()):
        raise ValueError("`weights` must give at least one group a weight above 0.")
    return checked


def name(argument: str, key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"`{argument}` has the key {key!r}, and a group's name must be a string. {QUOTE_HINT}")
    return key


def dataset(value: Any) -> Any:
    """From a YAML file it may be the dotted path of a dataset, or of a class that needs no arguments."""
    found = arguments.imported("dataset", value) if isinstance(value, str) else value
    found = found() if isinstance(value, str) and isinstance(found, type) else found
    if found is not None and not hasattr(type(found), "__getitem__"):
        raise TypeError(f"`dataset` must be an object for which `dataset[cuts]` gives a batch; got {value!r:.100}.")
    return found


def duration_range(least: float | None, most: float | None) -> tuple[float, float]:
    low = 0.0 if least is None else arguments.number("min_cut_duration", least)
    high = math.inf if most in (None, math.inf) else arguments.number("max_cut_duration", most, above_zero=True)
    if high < low:
        raise ValueError(f"`max_cut_duration` ({high:g}) is below `min_cut_duration` ({low:g}). Swap them.")
    return low, high
