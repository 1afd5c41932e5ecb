"""Pictures, recipes, and all that a caller can see of a call."""

import importlib
import warnings
from collections import Counter
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

from lightning_dataperf.compat.kernel_table import TABLE

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RECIPE_KERNELS = [
    *("adjust_brightness", "adjust_contrast", "adjust_saturation", "adjust_hue"),
    *("resized_crop", "to_tensor", "normalize"),
]


def picture(size=(90, 70), mode="RGB", seed=0):
    """Noise, a smooth picture, or one of few values, in turn."""
    values = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 4), np.uint8)
    if seed % 3 == 1:
        values = (np.cumsum(np.cumsum(values % 3, 0) // 2, 1) // 7).astype(np.uint8)
    elif seed % 3 == 2:
        values = values // 86 * 127 + values // 172
    return Image.frombytes("RGBA", size, values.tobytes()).convert(mode)


def write_folder(count=8):
    Path("pictures/all").mkdir(parents=True)
    for number in range(count):
        picture((120, 90), seed=number).save(f"pictures/all/{number}.jpg")


def dataset(*more):
    steps = [transforms.RandomResizedCrop(48, (0.3, 1)), transforms.ColorJitter(0.4, 0.4, 0.4, 0.1), *more]
    ending = [transforms.functional.to_tensor, transforms.Normalize(MEAN, STD)]
    return ImageFolder("pictures", transforms.Compose([*steps, *ending]))


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 5, 4), torch.nn.Dropout())

    def training_step(self, batch, batch_index):
        return self.layers(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def seen(value):
    if isinstance(value, Image.Image):
        raw = value.tobytes("raw", "RGBX") if value.mode == "RGB" else value.tobytes()
        return type(value), value.mode, value.size, value.info, value.format, value.readonly, value.getpalette(), raw
    if isinstance(value, torch.Tensor):
        layout = value.shape, value.stride(), value.storage_offset(), value.untyped_storage().resizable()
        data = value.detach().as_subclass(torch.Tensor).clone().numpy().tobytes()
        return type(value), value.dtype, layout, value.requires_grad, data
    return [seen(each) for each in value] if isinstance(value, (tuple, list)) else repr(value)


def outcome(call):
    """The result or the error, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = seen(call())
        except Exception as error:
            result = type(error), str(error).partition(" at 0x")[0], type(error.__context__)
    return result, [str(each.message) for each in caught]


def change_kernel(monkeypatch, kernel, change):
    """`change` gets each result of the kernel, and its arguments."""
    name, _, function = kernel.partition(".")
    module = importlib.import_module(f"lightning_dataperf.kernels.{name}")
    run = getattr(module, function)

    def changed(*args, **kwargs):
        return None if (result := run(*args, **kwargs)) is None else change(result, *args)

    monkeypatch.setattr(module, function, changed)


def count_results(monkeypatch):
    """How many calls each kernel takes."""
    counts = Counter()
    for kernel in {row.kernel for row in TABLE}:
        change_kernel(monkeypatch, kernel, lambda result, *_, kernel=kernel: counts.update([kernel]) or result)
    return counts
