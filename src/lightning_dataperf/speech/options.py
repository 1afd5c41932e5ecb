"""The speech arguments, and their checks."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

from lightning_dataperf.speech.batch_limit import BatchLimit
from lightning_dataperf.util import arguments

GroupBy = str | Callable[[Any], Any] | None
Cuts = dict[Any, Any] | list[Any] | Any
"""Spelled out, so that LightningCLI can override one group or add one source."""
_DEFAULT_ALPHA = 0.3
QUOTE_HINT = "YAML reads `no`, `yes`, `on`, `off` and digits as other things: put the name in quotes."


class MixOptions:
    """The validated arguments that decide which cuts are used, and how they are mixed and batched."""

    def __init__(
        self,
        group_by: GroupBy,
        alpha: float | None,
        weights: Mapping[Any, float] | None,
        weight_by: str = "cuts",
        max_duration: float = sys.float_info.max,
        shortest: float | None = None,
        longest: float | None = None,
        sampling_rate: int | None = None,
        quadratic_duration: float | None = None,
        max_cuts: int | None = None,
    ) -> None:
        is_field = isinstance(group_by, str) and group_by and "." not in group_by and ":" not in group_by
        self.group_by = group_by if is_field or group_by is None else arguments.function("group_by", group_by)
        self.alpha = arguments.number("alpha", alpha) if weights is None else _DEFAULT_ALPHA
        self.weights = None if weights is None else _weights(weights, alpha)
        self.by_duration = arguments.choice("weight_by", weight_by, ("cuts", "duration")) == "duration"
        self._mix_argument = "weights" if weights is not None else "alpha" if alpha != _DEFAULT_ALPHA else None
        if quadratic_duration is not None:
            quadratic_duration = arguments.number("quadratic_duration", quadratic_duration, above_zero=True)
        max_duration = arguments.number("max_duration", max_duration, above_zero=True)
        self.limit = BatchLimit(
            max_duration, quadratic_duration, arguments.optional_whole_number("max_cuts", max_cuts, 1)
        )
        self.min_cut_duration, self.max_cut_duration = _duration_range(shortest, longest)
        self.sampling_rate = arguments.optional_whole_number("sampling_rate", sampling_rate, 1)

    def keeps(self, duration: Any) -> Any:
        """For one duration, or an array of them."""
        return (duration >= self.min_cut_duration) & (duration <= self.max_cut_duration)

    def evaluates(self, duration: Any) -> Any:
        """The duration filters are for training. In evaluation they drop only a cut that no batch could hold."""
        return ~(self.limit.exceeded_by(duration) & (duration > self.max_cut_duration))

    def use_input_cfg(self, weights: dict[str, float]) -> None:
        """Mix by the weights of an `input_cfg`, if there are any."""
        if weights and self._mix_argument:
            raise ValueError(
                f"`{self._mix_argument}` would do nothing, since the `input_cfg` sets the mix. Leave it out, or pass "
                "the manifests themselves."
            )
        if weights and self.group_by not in ("language", None):
            raise ValueError(
                "`group_by` would do nothing, since each entry of the `input_cfg` is a group. Leave it out, or pass "
                "the manifests themselves."
            )
        self.weights = weights or self.weights


def _weights(value: object, alpha: object) -> dict[str, float]:
    if alpha not in (None, _DEFAULT_ALPHA):  # A sweep over an `alpha` that is ignored would run the same job each time.
        raise ValueError(f"`alpha={alpha!r}` would do nothing, since `weights` sets the mix. Leave one of them out.")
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


def dataset(argument: str, value: Any) -> Any:
    """From a YAML file it may be the dotted path of a dataset, or of a class that needs no arguments."""
    found = arguments.imported(argument, value) if isinstance(value, str) else value
    found = found() if isinstance(value, str) and isinstance(found, type) else found
    if found is not None and not hasattr(type(found), "__getitem__"):
        raise TypeError(f"`{argument}` must be an object for which `dataset[cuts]` gives a batch; got {value!r:.100}.")
    return found


def _duration_range(least: float | None, most: float | None) -> tuple[float, float]:
    low = 0.0 if least is None else arguments.number("min_cut_duration", least)
    high = math.inf if most in (None, math.inf) else arguments.number("max_cut_duration", most, above_zero=True)
    if high < low:
        raise ValueError(f"`max_cut_duration` ({high:g}) is below `min_cut_duration` ({low:g}). Swap them.")
    return low, high
