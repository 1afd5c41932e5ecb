"""torchvision's CPU decoders. All its functions end in an operator of `torch.ops.image`, however they were imported."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_dataperf.cache.decoders import arrays, keys
from lightning_dataperf.measure import labels
from lightning_dataperf.process.patches import Patches

_OPERATORS = ("decode_image", "decode_jpeg", "decode_png", "decode_webp", "decode_gif")
_TENSORS = arrays.ArrayType(lambda result: result.numpy() if type(result) is torch.Tensor else None, torch.from_numpy)


def install(patches: Patches, torchvision: Any) -> None:
    for name in _OPERATORS:
        if (operator := getattr(torch.ops.image, name, None)) is not None:
            # The operator stays the same object, by which TorchScript knows it. Only its class changes.
            stock = type(operator)
            call = partial(_decode, (name, torchvision.__version__), partial(stock.__call__, operator))
            operator.__class__ = type(stock.__name__, (stock,), {"__call__": staticmethod(call)})
            patches.on_remove(partial(setattr, operator, "__class__", stock))


@labels.hidden
def _decode(decoder: tuple[str, str], inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    data, options = args[0] if args else None, args[1:]
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # A tracer must see the operator run.
    if kwargs or is_traced or not is_encoded_bytes(data) or not all(type(option) in (int, bool) for option in options):
        return inner(*args, **kwargs)
    array = data.numpy()  # type: ignore[union-attr]
    key = partial(keys.of_bytes, (decoder, options), array)
    return arrays.decode((decoder, array.size.bit_length()), key, partial(inner, *args), _TENSORS)


def is_encoded_bytes(data: Any) -> bool:
    is_plain = type(data) is torch.Tensor and data.is_cpu
    return is_plain and data.dtype == torch.uint8 and data.ndim == 1 and data.is_contiguous()
