"""A sample comes back as it was."""

import collections
import dataclasses
import enum
import gc
import pathlib
import pickle
import sys
import typing

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image, TiffImagePlugin

from lightning_dataperf import CachedDataset
from lightning_dataperf.cache.samples.codec import SampleCodec
from lightning_dataperf.cache.storage import entry, mapping
from tests.cache.support import LARGE, SMALL, Made


class Pair(typing.NamedTuple):
    image: object
    label: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


@dataclasses.dataclass
class Doubled:
    value: int

    def __post_init__(self):
        self.value, self.note = self.value * 2, "not a field"


def plain(value):
    """Everything that must survive, in a form that `==` can compare."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes(), value.getpalette(None), value.info, value.format
    if dataclasses.is_dataclass(value):
        return type(value), plain(getattr(value, "__dict__", None) or {"value": value.value})
    if isinstance(value, (list, tuple, dict)):
        return type(value), [plain(part) for part in (value.items() if isinstance(value, dict) else value)]
    return type(value), repr(value)


def through_the_cache(sample):
    dataset = CachedDataset(Made(lambda index: sample), key="test")
    first, second = dataset[0], dataset[0]
    assert (dataset.stats().hits, dataset.stats().misses) == (1, 1) and plain(first) == plain(second)
    return second


keys = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary()
dtypes = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.array_dtypes(max_size=2)
shapes = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
tensors = st.builds(
    lambda array, dtype: torch.from_numpy(array).to(dtype),
    arrays.arrays(np.int8, shapes),
    st.sampled_from([torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float16, torch.complex64]),
)
leaves = keys | st.floats() | st.complex_numbers() | tensors | arrays.arrays(dtypes, shapes)
samples = st.recursive(
    leaves | arrays.scalar_dtypes().flatmap(arrays.from_dtype),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(keys, inner, max_size=3),
        st.builds(Pair, inner, inner),
        st.builds(Frozen, inner),
    ),
    max_leaves=8,
)


@given(st.lists(samples, max_size=4))
def test_any_sample_survives_as_bytes(sample):
    packed = entry.PendingEntry(bytes(16), *SampleCodec().flatten(sample, "sample")).packed()
    found = entry.unpack(np.frombuffer(bytearray(packed), np.uint8), bytes(16))
    assert plain(SampleCodec().rebuild(*found)) == plain(sample)


@pytest.mark.parametrize("side", [SMALL, LARGE])
def test_a_nested_sample_keeps_its_structure_types_values_and_strides(side):
    image = torch.arange(side * side * 3).view(side, side, 3).to(torch.uint8)
    sample = {
        "views": [image.permute(2, 0, 1), image[1::2, 3], image.numpy()[::-1], np.asfortranarray(image.numpy())],
        (1, "key"): Pair(Doubled(2), Frozen(np.float32(0.1))),
        "odd": collections.OrderedDict(path=pathlib.Path("a/é"), size=image.shape, data=bytearray(b"abc"), big=2**99),
        "broadcast": torch.ones(1).expand(3, 2),
    }
    back = through_the_cache(sample)
    assert plain(back) == plain(sample)
    assert back["views"][0].stride() == sample["views"][0].stride() and back["views"][3].flags.f_contiguous


@pytest.mark.parametrize("size", [(0, 0), (7, 5), (701, 803)])
@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGB", "RGBA", "CMYK", "YCbCr", "HSV", "I", "F", "I;16"])
def test_a_picture_of_any_mode(mode, size):
    noise = np.random.default_rng(0).integers(0, 255, (803, 701, 3), np.uint8)
    picture = Image.fromarray(noise).crop((0, 0, *size))
    picture = picture.convert("L").convert(mode) if mode == "I;16" else picture.convert(mode)
    back = through_the_cache(picture)
    assert plain(back) == plain(picture) and plain(pickle.loads(pickle.dumps(back)))[:3] == plain(picture)[:3]
    assert back.crop((1, 2, 6, 5)).convert("RGB").tobytes() == picture.crop((1, 2, 6, 5)).convert("RGB").tobytes()


@pytest.mark.parametrize("name", ["photo.jpg", "mask.png", "scan.tiff", "drawing.gif"])
def test_a_picture_that_is_only_opened_keeps_its_metadata(name):
    exif = Image.Exif()
    exif.update({274: 6, 282: TiffImagePlugin.IFDRational(72), 296: 2})
    picture = Image.radial_gradient("L").convert("RGB")
    (picture if name.endswith(("jpg", "tiff")) else picture.quantize(9)).save(name, exif=exif, transparency=3)
    dataset = CachedDataset(Made(lambda index: Image.open(name)), files=[name] * 2)
    with Image.open(name) as original:
        assert plain(dataset[0]) == plain(dataset[0]) == plain(original)
        assert dataset[0].convert("RGBA").tobytes() == original.convert("RGBA").tobytes()


@pytest.mark.forks
def test_a_class_that_cannot_be_looked_up_is_learned_from_one_sample():
    local = collections.namedtuple("Elsewhere", "index")
    source = Made(local, 4)
    CachedDataset(source, key="test").warm(progress=False)
    later = CachedDataset(source, key="test")
    assert [(type(sample), sample.index) for sample in later] == [(local, index) for index in range(4)]
    assert later.stats().misses == 1


looped = []
looped.append(looped)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({1}, "builtins:set"),
        (enum.IntFlag("Kind", "cat dog")(3), ":Kind"),
        (np.array([None]), "array of Python objects"),
        (np.ma.array([1]), "MaskedArray"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.ones(1, requires_grad=True), "requires gradients"),
        (looped, "nested more than 64 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_type_is_named_with_its_place(value, words):
    with pytest.raises(TypeError, match=rf"`Made\[1\]\['boxes'\]\[0\].*{words}.*`transform`"):
        CachedDataset(Made(lambda index: {"boxes": [value]}))[1]


@pytest.mark.parametrize("side", [SMALL, LARGE])
def test_an_edit_in_place_reaches_no_other_read(side):
    def spoil(sample):
        before = sample[0].sum().item(), sample[1].sum(), sample[2].getpixel((0, 0)), len(sample)
        sample[0].add_(1), sample[1].fill(1), sample[2].putpixel((0, 0), (1, 1, 1)), sample.append(None)
        sample[2].load()[1, 1] = (1, 1, 1)
        return before, sample

    kept = [torch.zeros(side, side), np.zeros((side, side)), Image.new("RGB", (side, side))]
    dataset = CachedDataset(Made(lambda index: kept), spoil)
    reads = [dataset[0] for _ in range(3)]
    assert [before for before, _ in reads] == [(0, 0, (0, 0, 0), 3)] * 3 and dataset.stats().misses == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["array", "tensor", "picture"])
@pytest.mark.forks
def test_a_crop_touches_few_pages(kind):
    def make(index):
        array = np.ones((4000, 4000, 3), np.uint8)
        return {"array": np.asarray, "tensor": torch.from_numpy, "picture": Image.fromarray}[kind](array)

    dataset = CachedDataset(Made(make, 1), key="test", cache_dir="cache").warm(progress=False)
    sample = dataset[0]
    crop = sample.crop((900, 900, 964, 964)) if kind == "picture" else sample[900:964, 900:964]
    assert np.asarray(crop).sum() == 64 * 64 * 3
    (mapped,) = [each for each in psutil.Process().memory_maps() if each.path.endswith("0.sample")]
    assert 0 < mapped.rss < mapped.size / 8


def test_held_samples_take_no_descriptors_and_a_bounded_number_of_mappings(monkeypatch):
    def mappings():
        return sum(each.path.endswith(".sample") for each in psutil.Process().memory_maps(grouped=False))

    dataset = CachedDataset(Made(lambda index: np.full((LARGE, LARGE), index, np.uint8), 40))
    gc.collect()
    monkeypatch.setattr(mapping, "MAX_MAPPINGS", 10)
    descriptors = psutil.Process().num_fds()
    held = list(dataset)
    assert (psutil.Process().num_fds(), mappings()) == (descriptors, 10)
    assert [sample.max() for sample in held] == list(range(40))
    del held
    assert mappings() == 0


def test_a_million_small_samples_share_a_few_files():
    dataset = CachedDataset(Made(lambda index: (np.full(4, index), str(index)), 10**6), key="test", cache_dir="cache")
    gc.collect()
    descriptors, indices = psutil.Process().num_fds(), range(999_999, 0, -499)
    for _ in range(2):
        assert [(sample[0][0], sample[1]) for sample in map(dataset.__getitem__, indices)] == [
            (i, str(i)) for i in indices
        ]
    assert psutil.Process().num_fds() == descriptors and dataset.stats().hits == len(indices)
    assert len(list(pathlib.Path("cache").rglob("*"))) == 5


class Space(str, enum.Enum):
    RAS = "RAS"


class Volume(torch.Tensor):
    pass


def test_a_tensor_subclass_keeps_its_type_and_attributes():
    def make(index):
        volume = torch.arange(6.0).reshape(2, 3).as_subclass(Volume)
        volume.meta = {"space": Space.RAS, "affine": torch.eye(2), "dtype": torch.float32}
        return volume

    dataset = CachedDataset(Made(make))
    for volume in (dataset[0], dataset[0]):
        assert type(volume) is Volume and volume.tolist() == make(0).tolist() and volume.meta["space"] is Space.RAS
        assert volume.meta.pop("affine").equal(torch.eye(2)) and volume.meta["dtype"] is torch.float32
    assert dataset.stats().hits == 1


def test_the_datasets_attributes_can_be_read_through_the_cache():
    source = Made(int)
    source.classes, source.__getitems__ = ["cat", "dog"], None
    dataset = pickle.loads(pickle.dumps(CachedDataset(source)))
    assert dataset.classes == ["cat", "dog"] and not hasattr(dataset, "targets")
    assert not hasattr(dataset, "__getitems__")  # A DataLoader would call it, and pass the cache by.


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exceptions have no notes")
def test_a_transform_that_expected_the_image_alone_is_explained():
    dataset = CachedDataset(Made(lambda index: (Image.new("L", (2, 2)), index)), lambda image: image.rotate(90))
    with pytest.raises(AttributeError, match="the whole sample, here a tuple of 2") as raised:
        dataset[0]
    assert str(raised.value) == "'tuple' object has no attribute 'rotate'"
