"""Seeded random calls, good and bad, with and without the kernels. `scripts/libraries.sh` repeats this file with bounds
checks, on earlier releases of Pillow."""

import io
import math
import random
from functools import partial

import numba
import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from torchvision import transforms, tv_tensors
from torchvision.transforms import InterpolationMode, functional, v2

from lightning_dataperf import FastLoading
from lightning_dataperf.compat.kernel_table import TABLE
from lightning_dataperf.fast import session as fast
from lightning_dataperf.kernels import resize
from tests.kernels.support import MEAN, STD, count_results, outcome, picture, seen

CALLS = 300
MODES = ("L", "RGBA", "P", "1", "CMYK", "F", "I", "LA", "HSV", "YCbCr", "RGBX")
ODD_NUMBERS = (0, -1, True, 1e30, math.nan, math.inf, np.float32(0.3), np.int64(2), torch.tensor(0.25), None, "1", [1])


class Chance(random.Random):
    def rarely(self, usual, *others):
        return self.choice(others) if self.random() < 0.12 else usual

    def number(self, low, high):
        return self.rarely(self.uniform(low, high), *ODD_NUMBERS)

    def size(self):
        return tuple(self.rarely(self.randint(16, 130), 1, 2, 15, 16, 17, 18, 32, 64, 700) for _ in range(2))

    def picture(self):
        """A function that makes the same one each time."""
        made = partial(picture, self.size(), self.rarely("RGB", *MODES), self.randrange(99))
        return partial(self.rarely(made.__call__, *(partial(change, made) for change in ORIGINS)))

    def tensor(self):
        values = np.random.default_rng(self.randrange(99)).normal(size=(*self.size(), self.rarely(3, 1, 4)))
        values.flat[:7] = (math.nan, math.inf, -0.0, 1e-42, 3e38, -9e-45, 1e-38)[: values.size]
        layout = self.choice([torch.Tensor.contiguous, lambda x: x, tv_tensors.Image])
        change = self.rarely(lambda x: x, *TENSOR_CHANGES)
        return lambda: change(layout(torch.from_numpy(values).float().permute(2, 0, 1)))


def unloaded(made):
    made().convert("RGB").save(file := io.BytesIO(), "JPEG", comment=b"kept")
    return Image.open(file)


def cut_short(made):
    return Image.open(io.BytesIO(unloaded(made).fp.getvalue()[:-40]))


def damaged(made):
    """Pillow raises for it. Before 13.1, a second `load` succeeds."""
    made().convert("RGB").save(file := io.BytesIO(), "PNG")
    return Image.open(io.BytesIO(file.getvalue()[:43] + b"\xff" * 8 + file.getvalue()[51:]))


def closed(made):
    (image := made()).close()
    return image


def with_transparency(made):
    (image := made()).info.update(transparency=(1, 2, 3), dpi=(72, 72))
    return image


def upside_down_in_a_buffer(made):
    """With gaps between its rows."""
    image = made().convert("RGB")
    data = bytearray(image.tobytes("raw", "RGBX", 4 * image.width + 8))
    return image._new(Image.core.map_buffer(data, image.size, "raw", 0, ("RGB", 4 * image.width + 8, -1)))


ORIGINS = (
    unloaded,
    cut_short,
    damaged,
    closed,
    with_transparency,
    upside_down_in_a_buffer,
    lambda made: np.array(made()),
)
TENSOR_CHANGES = (
    *(torch.Tensor.double, torch.Tensor.half, torch.Tensor.byte, torch.Tensor.requires_grad_),
    *(lambda x: x[None], lambda x: x[0], lambda x: x[:, ::2], lambda x: x[:, 1:], lambda x: x.mT, torch._neg_view),
    *(lambda x: x[:1].expand(3, -1, -1), lambda x: torch.cat([x, x])[3:], lambda x: x.to("meta")),
)


def resizing(chance):
    source, size = (
        chance.picture(),
        chance.rarely(chance.size(), [40, 50], (0, 20), (30.0, 30), np.array([40, 40]), (30,)),
    )
    resample = chance.rarely(chance.choice([1, 2, 3]), 0, 4, 5, 99, None, 2.0, Image.Resampling.BICUBIC)
    corners = [chance.choice([chance.random() / 2, 0]) for _ in range(2)] + [
        chance.uniform(0.4, 1.02) for _ in range(2)
    ]
    snap, gap = chance.choice([None, None, int, float]), chance.rarely(None, 0.5, 1, 2.0)

    def call():
        image = source()
        box = snap and tuple(snap(share * side) for share, side in zip(corners, image.size * 2, strict=True))
        return image.resize(size, resample, box=box, reducing_gap=gap)

    return call


def transforming(chance):
    source, resample = chance.picture(), chance.rarely(chance.choice([2, 3]), 0, 1, None)
    fill = chance.choice(
        [None, (124, 116, 104), chance.rarely(0, "teal", (1, 2, 3, 4), (1, 2), 0x01020304, "no colour")]
    )
    if chance.random() < 0.3:
        angle, expand = chance.rarely(chance.uniform(-180, 180), 0, 90, 45), chance.random() < 0.5
        return lambda: source().rotate(angle, resample, expand, fillcolor=fill)
    data = [1, 0, 0, 0, 1, 0]
    for place in chance.sample(range(6), chance.choice([1, 1, 2, 6])):
        usual = chance.uniform(-1, 1) * (40 if place % 3 == 2 else 1)
        data[place] = chance.rarely(chance.choice([usual, round(usual), round(usual * 2) / 2]), 1e-300, 1e8, None, "1")
    size, method = chance.size(), chance.rarely(Image.Transform.AFFINE, Image.Transform.EXTENT, 2, 99)
    return lambda: source().transform(size, method, data, resample, fillcolor=fill)


def blurring(chance):
    source, radius = (
        chance.picture(),
        chance.rarely(chance.choice([2, 4, 40]) * chance.random(), 0, 3, (1, 2), 1e-4, 900),
    )
    return lambda: source().filter(ImageFilter.GaussianBlur(radius))


def convolving(chance):
    source, side = chance.picture(), chance.rarely(3, 5)
    weights, scale = [chance.uniform(-2, 3) for _ in range(side * side)], chance.rarely(None, 1, -0.01, 1e-9)
    own = ImageFilter.Kernel((side, side), weights, scale, chance.choice([0, 127.3]))
    kind = chance.choice([own, own, ImageFilter.SMOOTH, ImageFilter.FIND_EDGES, ImageFilter.CONTOUR, ImageFilter.BLUR])
    return lambda: source().filter(kind)


def adjusting(name, low, high, chance):
    source, factor, version = chance.picture(), chance.number(low, high), chance.choice([functional, v2.functional])
    return lambda: getattr(version, name)(source(), factor)


def cropping(version, chance):
    source, size = chance.picture(), chance.rarely(chance.size(), 40, [40], [40, 50], (0, 20))
    shares = [chance.uniform(-0.02, 0.4) for _ in range(2)] + [chance.uniform(0.4, 0.65) for _ in range(2)]
    mode = chance.rarely(chance.choice(list(InterpolationMode)[2:4]), *InterpolationMode, 2, "bilinear", None)
    antialias, snap = chance.rarely(True, False, None), chance.rarely(int, float, np.int64)

    def call():
        sides = functional.get_dimensions(image := source())[1:] * 2
        crop = (snap(share * side) for share, side in zip(shares, sides, strict=True))
        return version.resized_crop(image, *crop, size, interpolation=mode, antialias=antialias)

    return call


def converting(name, chance):
    source = chance.picture()
    return lambda: getattr(functional, name)(source())


def normalizing(version, chance):
    def numbers(low):
        found = [chance.choice([1, 1, 255]) * chance.uniform(low, 1) for _ in range(3)]
        others = (found[:1], found[:2], found[0], [0, 0, 0], [2, 6, 2], [-0.0] * 3, [1e-50] * 3, [[[1.0]]] * 3, None)
        return chance.rarely(chance.choice([list, tuple, np.array, torch.tensor])(found), *others)

    source, mean, std, inplace = chance.tensor(), numbers(-1), numbers(0.01), chance.rarely(False, True)
    return lambda: (version.normalize(tensor := source(), mean, std, inplace), tensor)


CASES = {
    "resize": resizing,
    "affine transform": transforming,
    "Gaussian blur": blurring,
    "3x3 filter": convolving,
    **{
        f"adjust_{name}": partial(adjusting, f"adjust_{name}", 0, 2)
        for name in ("brightness", "contrast", "saturation")
    },
    "adjust_hue": partial(adjusting, "adjust_hue", -0.52, 0.52),
    "resized_crop": partial(cropping, functional),
    "to_tensor": partial(converting, "to_tensor"),
    "pil_to_tensor": partial(converting, "pil_to_tensor"),
    "normalize": partial(normalizing, functional),
    "v2 resized_crop": partial(cropping, v2.functional),
    "v2 normalize": partial(normalizing, v2.functional),
}


def compare(monkeypatch, calls):
    """Returns how many of the calls each kernel took."""
    expected, counts = list(map(outcome, calls)), count_results(monkeypatch)
    with FastLoading() as loading:
        fast.current()._kernels.load()
        counts.clear()
        differing = [number for number, call in enumerate(calls) if outcome(call) != expected[number]]
    assert not differing and not loading.stats().turned_off
    return counts


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.name)
def test_any_call_has_the_librarys_result_error_and_warnings(monkeypatch, row):
    counts = compare(monkeypatch, [CASES[row.name](Chance(seed)) for seed in range(CALLS)])
    assert CALLS / 6 < counts[row.kernel] < CALLS


@pytest.mark.parametrize("version", [transforms, v2], ids=["v1", "v2"])
def test_chains_of_random_transforms(monkeypatch, version):
    def chain(seed):
        chance, mode = Chance(seed), [InterpolationMode.BILINEAR, InterpolationMode.BICUBIC][seed % 2]
        steps = [
            version.RandomResizedCrop(chance.size(), interpolation=mode),
            version.Resize(chance.randint(20, 90), mode),
            version.ColorJitter(0.4, 0.4, 0.4, 0.1),
            version.RandAugment(3, interpolation=mode, fill=128),
            version.RandomAffine(30, shear=10, interpolation=mode),
            version.RandomGrayscale(),
            version.RandomHorizontalFlip(),
            lambda image: image.filter(ImageFilter.GaussianBlur(1.3)),
            lambda image: image.paste((9, 8, 7), (2, 2, 9, 9)) or image,
            lambda image: image.convert("RGBA").convert("RGB"),
        ]
        to_float = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)] if version is v2 else [transforms.ToTensor()]
        ending = [*to_float, version.Normalize(MEAN, STD), version.RandomErasing(inplace=True)]
        transform, source = version.Compose(chance.sample(steps, 5) + ending * (seed % 3 > 0)), chance.picture()
        return lambda: torch.manual_seed(seed) and (transform(source()), torch.rand(1))

    assert len(compare(monkeypatch, list(map(chain, range(150))))) >= 10


def test_every_colour_changes_hue_as_in_pillow(monkeypatch):
    """Pillow holds a picture of this size in several blocks."""
    colours = Image.frombytes("RGB", (4096, 4096), np.arange(1 << 24, dtype="<u4").tobytes(), "raw", "RGBX")
    assert compare(monkeypatch, [lambda: functional.adjust_hue(colours, 0.13)]) == {"hue.adjust_hue": 1}


def test_photographs_and_extreme_shapes_are_resized_as_in_pillow(monkeypatch):
    large, tall = picture((2500, 1811)), picture((16, 1700))
    calls = [partial(large.resize, size) for size in ((256, 185), (2490, 16), (16, 16))]
    calls += [partial(functional.resized_crop, large, 901, 77, 910, 2400, (224, 224))]
    calls += [partial(tall.resize, (40, 40)), partial(picture((16, 16)).resize, (999, 17))]
    assert sum(compare(monkeypatch, calls).values()) == 5


def test_a_crop_beyond_pillows_limit_still_warns(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 3000)
    call = partial(functional.resized_crop, picture(), 1, 1, 60, 60, (32, 32))
    assert "decompression bomb" in outcome(call)[1][0] and compare(monkeypatch, [call]) == {"resize.resize": 1}


def test_a_result_can_be_edited_and_exported_and_shares_nothing():
    source = picture()
    with FastLoading() as loading:
        first, second = (source.resize((64, 48)) for _ in range(2))
        third = source.resize((64, 48))
        third.load()[0, 0] = (1, 2, 3)
        if hasattr(second, "__arrow_c_array__"):
            assert second.__arrow_c_array__()
    assert loading.stats().ran == ["resize"] and seen(first) == seen(second) != seen(third)


@pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason="needs NUMBA_BOUNDSCHECK=1")
def test_the_bounds_checks_see_a_vectors_last_lane():
    weights = np.array([[0, 1, 1]], np.int32)
    with pytest.raises(IndexError):
        resize._sum_rows(np.zeros((1, 32), np.int32), weights, np.zeros((1, 31), np.int32))
