"""What the audio adapters share: reading part of a file through libsndfile, at some sampling rate."""

import inspect
import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from lightning_dataperf.cache.decoders import calls, sources
from lightning_dataperf.measure import labels
from lightning_dataperf.process import diversion
from lightning_dataperf.process.patches import Patches

_T = TypeVar("_T")
_PLAIN = (type(None), bool, int, float, str)
labels.hidden(diversion.diverted)


def replace(patches: Patches, module: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Covers references that were taken earlier too. `wrapper` gets the call, and then all its arguments by name."""
    function = inspect.unwrap(getattr(module, name))
    if getattr(function, "__globals__", None) is not vars(module):
        raise TypeError(f"other code has replaced {module.__name__}.{name}")
    original, parameters = diversion.copy(function), inspect.signature(function).parameters.values()
    defaults = {each.name: each.default for each in parameters}
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    @labels.hidden
    def handler(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, given = partial(original, *args, **kwargs), dict(zip(positional, args, strict=False)) | kwargs
        is_valid = len(given) == len(args) + len(kwargs) and given.keys() <= defaults.keys()
        return wrapper(call, **(defaults | given)) if is_valid else call()

    diversion.divert(patches, function, original, handler)


def libsndfile_version() -> tuple[str, str]:
    import soundfile

    return soundfile.__version__, soundfile.__libsndfile_version__


@labels.hidden
def read(
    decoder: str,
    version: object,
    file: Any,
    compute: Callable[[], _T],
    options: dict[str, Any],
    part: tuple[Any, Any],
    rate: Any = None,
    may_store: Callable[[], bool] = lambda: True,
) -> _T:
    """`part` is its start and its length, in any one unit, and `rate` is what it is resampled to.

    These may be random, as may any number in `options`, and must not fill the cache. So similar calls compete for one
    entry, which the first one gets.
    """
    texts = {name: _exactly(value) for name, value in options.items()}
    variant = [*(_exactly(float(value) if type(value) is int else value) for value in part), _exactly(rate)]
    variant += texts.values()
    if None in variant or (source := sources.of(file)) is None:
        return compute()
    is_path = isinstance(file, (str, bytes, os.PathLike))
    name = file if is_path else getattr(file, "name", "")
    # libsndfile guesses some formats from the suffix.
    suffix = os.path.splitext(name)[1] if isinstance(name, (str, bytes, os.PathLike)) else ""
    slot = _slot(*part)
    named = [(name, "a number" if _is_number(options[name]) else text) for name, text in texts.items()]
    settings = decoder, version, named, suffix, None if is_path else file.tell(), slot, _usual(rate)
    result, position = calls.cached(
        (decoder, suffix, slot[0], rate is None),
        settings,
        [source],
        lambda: (compute(), None if is_path else file.tell()),
        variant=variant,
        may_store=lambda result: may_store(),
    )
    if position is not None:
        file.seek(position)
    return result


def _slot(start: Any, length: Any) -> tuple[int | None, float]:
    """Parts that do not overlap always get different slots. Those of one length fill twice the file's size at most."""
    if not (_is_finite(start) and _is_finite(length) and length > 0):
        return None, bool(start)
    exponent = math.frexp(length)[1] - 1
    return exponent, float(start) // 2.0**exponent


def _usual(rate: Any) -> object:
    """Any other rate is likely to be a change of speed, and all of them share one entry."""
    if rate is None:
        return None
    return int(rate) if _is_finite(rate) and not (int(rate) % 4000 and int(rate) % 11025) else "unusual"


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.integer, np.floating)) and type(value) is not bool


def _is_finite(value: Any) -> bool:
    return _is_number(value) and math.isfinite(value)


def _exactly(value: Any) -> str | None:
    """A text that no other argument has. `None` if there is no such text."""
    if type(value) in _PLAIN or isinstance(value, np.dtype) or (type(value) is type and value.__module__ == "numpy"):
        return repr(value)
    return f"{value.dtype} {value.item()!r}" if isinstance(value, (np.integer, np.floating)) else None
