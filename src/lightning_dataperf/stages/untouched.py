"""Running a model for inference, and leaving no trace of it."""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import nn

from lightning_dataperf.compat.cuda import Cuda
from lightning_dataperf.util import generators


def tensors(model: nn.Module) -> list[torch.Tensor]:
    return list(itertools.chain(model.parameters(), model.buffers()))


@contextlib.contextmanager
def untouched(model: nn.Module, cuda: Cuda | None) -> Iterator[None]:
    """In eval mode, with no gradients and with fixed draws. Some models change their weights even so."""
    modules = list(model.modules())
    modes = [module.training for module in modules]
    holders = [vars(module) for module in modules]
    holders += [
        held for each in holders for name in ("_parameters", "_buffers") if type(held := each.get(name)) is dict
    ]
    contents = [dict(holder) for holder in holders]
    values = [(tensor, tensor.data, tensor.detach().to("cpu", copy=True)) for tensor in tensors(model)]
    own = [value for each in contents for value in each.values() if isinstance(value, generators.TYPES)]
    drawn = generators.save_all([*own, *([cuda.generator()] if cuda else [])])
    try:
        for module in modules:
            module.training = False  # Not `eval()`, which some models override to merge weights.
        torch.default_generator.manual_seed(0)
        if cuda is not None:
            cuda.generator().manual_seed(0)
        with torch.no_grad():
            yield
    finally:
        generators.restore_all(drawn)
        for holder, held in zip(holders, contents, strict=True):
            holder.clear()
            holder.update(held)
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
        for tensor, data, saved in values:
            if tensor.layout == torch.strided and not tensor.is_quantized:
                _restore(tensor, data, saved)


def _restore(tensor: torch.Tensor, data: torch.Tensor, saved: torch.Tensor) -> None:
    if not tensor.is_set_to(data):
        tensor.data = data
    if not torch.equal(data.cpu(), saved):
        with torch.inference_mode(data.is_inference()):
            data.copy_(saved)
