"""Checks for the arguments of public classes, and for the optional libraries that they need."""

import contextlib
import importlib.util
import math
import numbers
import os
import pkgutil
import re
from collections.abc import Callable, Sequence
from typing import Any, cast


def whole_number(name: str, value: object, minimum: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be a whole number, {minimum} or more; got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"`{name}` must be {minimum} or more; got {value!r}.")
    return int(value)


def optional_whole_number(name: str, value: object, minimum: int = 0) -> int | None:
    return None if value is None else whole_number(name, value, minimum)


def optional_bytes(name: str, value: object) -> int | None:
    """A size, which may be written as in `50e9`."""
    return optional_whole_number(name, int(value) if isinstance(value, float) and 1 <= value < math.inf else value)


def number(name: str, value: object, above_zero: bool = False) -> float:
    """Finite, and not negative."""
    wanted = f"`{name}` must be a number{' above 0' if above_zero else ', 0 or more'}; got {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(wanted)
    if not 0 <= float(value) < math.inf or (above_zero and value == 0):
        raise ValueError(wanted)
    return float(value)


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"`{name}` must be True or False; got {value!r}.")
    return bool(value)


def choice(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be {' or '.join(map(repr, choices))}; got {value!r}.")
    return value


def optional_folder(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"`{name}` must be the path of a folder; got {value!r}.")
    if os.path.isfile(value):
        raise ValueError(f"`{name}` must be a folder, and {os.fspath(value)!r} is a file. Pass its folder.")
    return str(os.fspath(value))


def function(name: str, value: object) -> Callable[..., Any]:
    """A callable, or its dotted path, as a YAML file would give it."""
    found: Any = imported(name, value) if isinstance(value, str) else value
    if not callable(found):
        raise TypeError(f"`{name}` must be a function, or the dotted path of one; got {value!r:.100}.")
    return cast("Callable[..., Any]", found)


def imported(name: str, path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"`{name}`: cannot import {path!r} ({error}). Write `package.module.name`.") from error


def worker_range(min_workers: object, max_workers: object) -> tuple[int, int | None]:
    low, high = whole_number("min_workers", min_workers), optional_whole_number("max_workers", max_workers)
    if high is not None and high < low:
        raise ValueError(f"`max_workers` ({high}) is below `min_workers` ({low}). Raise the one or lower the other.")
    return low, high


def ray_address(name: str, value: object, max_workers: int | None = None) -> str | None:
    """Only forms that join a running cluster. With "local", Ray would start one."""
    if value is None:
        return None
    wanted = (
        f'`{name}` must be "auto", or the "host:port" of a running Ray cluster, as in "10.0.0.1:6379"; got {value!r}.'
    )
    if not isinstance(value, str):
        raise TypeError(wanted)
    if not re.fullmatch(r"auto|([\w.-]+|\[[\w:%]+\]):\d{1,5}", value):
        raise ValueError(wanted)
    if max_workers == 0:
        raise ValueError(f"`{name}` needs a local worker to compare remote ones with. Raise `max_workers` to 1.")
    for module in ("ray", "cloudpickle"):
        require_extra(f"`{name}`", module, "ray")
    return value


def resolve_seed(seed: int | None) -> int:
    """`None` means the seed given to `seed_everything`, else 0."""
    if seed is not None:
        return seed
    text = os.environ.get("PL_GLOBAL_SEED", "").strip()
    return int(text) if text.isdecimal() else 0


def require_extra(feature: str, module: str, *extras: str) -> None:
    with contextlib.suppress(ModuleNotFoundError):  # Raised if the parent of a dotted name is missing.
        if importlib.util.find_spec(module) is not None:
            return
    commands = " or ".join(f"pip install '.[{extra}]'" for extra in extras)
    message = f"{feature} needs `{module}`. In your clone of lightning-dataperf, run: {commands}"
    raise ModuleNotFoundError(message, name=module)
