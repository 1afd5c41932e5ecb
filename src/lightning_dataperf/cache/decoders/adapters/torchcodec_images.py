"""torchcodec's picture decoders on the CPU. Its public functions end in these operators, however they were imported."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_dataperf.cache.decoders import calls, sources, versions
from lightning_dataperf.cache.decoders.adapters.torchvision import is_encoded_bytes
from lightning_dataperf.compat.torch import is_plain_eager
from lightning_dataperf.measure import labels
from lightning_dataperf.process.patches import Patches

_FORMATS = ("jpeg", "png", "webp", "gif", "avif")


def install(patches: Patches, module: Any) -> None:
    version = versions.installed("torchcodec")
    for name in _FORMATS:
        if hasattr(module, f"_decode_{name}"):
            patches.wrap(module, f"_decode_{name}", partial(_decode, ("torchcodec", name, version)))


@labels.hidden
def _decode(decoder: tuple[Any, ...], inner: Callable[..., Any], data: Any, /, *options: Any) -> Any:
    if not (is_plain_eager() and is_encoded_bytes(data) and all(type(option) is int for option in options)):
        return inner(data, *options)
    return calls.cached(decoder, (decoder, options), [sources.of_bytes(data.numpy())], partial(inner, data, *options))
