"""`DecodeCache` beneath MONAI's `Compose`."""

import functools
import os
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from monai import data, transforms

from lightning_dataperf import DecodeCache
from lightning_dataperf.cache.decoders.adapters import monai_steps
from tests.decoding import recordings, support
from tests.decoding.recordings import assert_same_off_empty_and_full
from tests.decoding.support import counts, entries
from tests.libraries.isolation import apart

pytestmark = pytest.mark.usefixtures("everything_pays")
BOTH = ["image", "label"]


def write(name, seed=0):
    volume = np.zeros((12, 10, 8), np.int16)
    volume[2:9, 3:8, 1:6] = np.random.default_rng(seed).integers(1, 200, (7, 5, 5))
    nibabel.save(nibabel.Nifti1Image(volume, np.diag([-1.0, 1.5, 2.0, 1.0])), name)
    return name


def sample(seed=0):
    return {"image": write(f"image{seed}.nii.gz", seed), "label": write(f"label{seed}.nii", seed + 100)}


class Negated(transforms.ScaleIntensityd):
    def __call__(self, sample):
        return {**sample, "image": -sample["image"]}


STEPS = {
    "scale": lambda: transforms.ScaleIntensityRanged("image", 0, 200, 0, 1, clip=True),
    "normalise": lambda: transforms.NormalizeIntensityd("image", nonzero=True),
    "orient": lambda: transforms.Orientationd(BOTH, "RAS", labels=None),
    "warn": lambda: transforms.Orientationd(BOTH, "RA", labels=None),
    "space": lambda: transforms.Spacingd(BOTH, (2, 2, 2), mode=("bilinear", "nearest")),
    "lazy": lambda: transforms.Spacingd(BOTH, (1, 1, 3), lazy=True),
    "foreground": lambda: transforms.CropForegroundd(BOTH, "image"),
    "centre": lambda: transforms.CenterSpatialCropd(BOTH, 6),
    "pad": lambda: transforms.ResizeWithPadOrCropd(BOTH, (14, 8, 8)),
    "resize": lambda: transforms.Resized("image", (5, 5, 5)),
    "copy": lambda: transforms.CopyItemsd("image", names="other"),
    "select": lambda: transforms.SelectItemsd(BOTH),
    "number": lambda: transforms.ToTensord("number"),
    "array": lambda: transforms.ToTensord("array"),
    "missing": lambda: transforms.Flipd("missing"),
    "nested": lambda: transforms.Compose([transforms.Flipd(BOTH, 0), transforms.ToNumpyd("label")]),
    "random": lambda: transforms.RandSpatialCropd(BOTH, 4),
    "lambda": lambda: transforms.Lambdad("image", torch.neg),
    "subclass": lambda: Negated("image"),
}


def pipeline(*names, image_only=True, **options):
    load = transforms.LoadImaged(BOTH, image_only=image_only, ensure_channel_first=True)
    return transforms.Compose([load, *(STEPS[name]() for name in names)], **options)


def described(result):
    """A history also holds the `id` of steps that lived for one call, so the tests of inverting cover those."""

    def without_ids(value):
        if isinstance(value, dict):
            return {key: without_ids(part) for key, part in value.items() if key != "id"}
        return [without_ids(part) for part in value] if isinstance(value, list) else value

    for each in result if isinstance(result, list) else [result]:
        shared = "image_meta_dict" in each and each["image_meta_dict"] is getattr(each["image"], "meta", None)
        for value in each.values():
            if isinstance(value, data.MetaTensor):
                value.applied_operations = without_ids(value.applied_operations)
    return recordings.described(result), shared


def run(compose, item):
    return compose.set_random_state(0)({**item, "array": np.arange(3.0)})


@apart
@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.sampled_from(sorted(STEPS)), max_size=4),
    st.booleans(),
    st.sampled_from([False, False, None, True]),
    st.sampled_from(["image0.nii.gz"] * 4 + ["cut.nii", "gone.nii"]),
)
def test_any_steps(names, image_only, lazy, image):
    item, compose = sample(), pipeline(*names, image_only=image_only, lazy=lazy)
    Path("cut.nii").write_bytes(Path(item["label"]).read_bytes()[:900])
    calls = [functools.partial(run, compose, {**item, "image": image, "number": number}) for number in (1, 2)]
    assert_same_off_empty_and_full(calls, describe=described)


def cached_counts(compose, item):
    """Of one call in a new job, whose result must be right."""
    expected = described(run(compose, item))
    with DecodeCache("cache") as cache:
        assert described(run(compose, item)) == expected
    return counts(cache.stats())


@apart
def test_new_steps_with_the_same_settings_hit_and_an_edit_shows_at_once():
    item, names = sample(), ("scale", "foreground", "orient", "space", "random")
    assert [cached_counts(pipeline(*names), {**item, "note": object}) for _ in range(2)] == [(0, 1), (1, 0)]
    compose = pipeline(*names)
    assert cached_counts(compose, {**item, "note": "another"}) == (1, 0)
    compose.transforms[4].spacing_transform.pixdim[0] = 3
    assert cached_counts(compose, {**item, "note": object}) == (0, 1)
    write(item["label"], seed=5)
    assert cached_counts(compose, {**item, "note": object}) == (0, 1)


ARGUMENTS = {
    "EnsureChannelFirst": {"channel_dim": 0},
    "Transpose": {"indices": (0, 2, 1, 3)},
    "RepeatChannel": {"repeats": 2},
    "RemoveRepeatedChannel": {"repeats": 2},
    "ConcatItems": {"name": "both"},
    "Orientation": {"axcodes": "RAS", "labels": None},
    "Spacing": {"pixdim": 2},
    "ResampleToMatch": {"key_dst": "image"},
    "BorderPad": {"spatial_border": 1},
    "DivisiblePad": {"k": 4},
    "SpatialCrop": {"roi_start": (1, 1, 1), "roi_end": (5, 5, 5)},
    "CenterSpatialCrop": {"roi_size": 4},
    "CenterScaleCrop": {"roi_scale": 0.5},
    "CropForeground": {"source_key": "image"},
    "Pad": {"padder": transforms.BorderPad(1)},
    "ShiftIntensity": {"offset": 1},
    "ScaleIntensityRange": {"a_min": 0, "a_max": 9},
    "ScaleIntensityRangePercentiles": {"lower": 1, "upper": 99, "b_min": 0, "b_max": 1},
    "ThresholdIntensity": {"threshold": 9},
    "MaskIntensity": {"mask_key": "image"},
    "AsDiscrete": {"threshold": 9},
    "LabelToMask": {"select_labels": 1},
    "ClassesToIndices": {"num_classes": 2},
    "LabelFilter": {"applied_labels": [1]},
    "MapLabelValue": {"orig_labels": [0, 1], "target_labels": [2, 3]},
    "FillHoles": {"applied_labels": [1]},
    "KeepLargestConnectedComponent": {"applied_labels": [1]},
    "Zoom": {"zoom": 1.2},
    "Rotate": {"angle": (0.1, 0.2, 0.3)},
    "AdjustContrast": {"gamma": 2},
    "MedianSmooth": {"radius": 1},
    "GaussianSmooth": {"sigma": 1},
    "StdShiftIntensity": {"factor": 0.5},
    **{name: {"spatial_size": (9, 9, 9)} for name in ("SpatialPad", "ResizeWithPadOrCrop", "Resize")},
}


@apart
def test_every_step_that_counts_as_pure_is_stored_and_gives_the_same_sample():
    item, left_out = sample(), []
    # `SpatialResample` is only ever a part of `Spacing`, since as a step it reads an array from the sample.
    for name in sorted(monai_steps._PURE - {"LoadImage", "SpatialResample"}):
        if f"{name}d" not in monai_steps._PURE:
            continue
        kind = getattr(transforms, f"{name}d")
        before = [transforms.RepeatChanneld("label", 2)] * (name == "RemoveRepeatedChannel")
        steps = [*pipeline().transforms, *before, kind("label", **ARGUMENTS.get(name, {}))]
        compose = transforms.Compose(steps)
        hits = [cached_counts(compose, item)[0] for _ in range(2)]
        if hits != [0, 1] or monai_steps.Prefix(compose, item, None, None).length != len(steps):
            left_out.append(name)
    assert left_out == []


@apart
def test_steps_with_an_effect_run_every_time():
    item, seen = sample(), []
    save = transforms.SaveImaged("image", output_dir="out", print_log=False)
    for step in (save, transforms.Lambdad("image", lambda image: seen.append(1) or image)):
        compose = transforms.Compose([*pipeline("scale").transforms, step])
        with DecodeCache("cache") as cache:
            for _ in range(2):
                compose(item)
                seen.extend(os.remove(path) or 1 for path in Path("out").rglob("*.gz"))
    assert len(seen) == 4 and counts(cache.stats()) == (2, 0)


@apart
def test_a_step_that_reaches_into_an_entry_runs_every_time():
    item, compose = sample(), transforms.Compose([*pipeline().transforms, transforms.DeleteItemsd("info.scan.date")])
    with DecodeCache("cache") as cache:
        assert [compose({**item, "info": {"scan": {"date": 1}}})["info"] for _ in range(2)] == [{"scan": {}}] * 2
    assert counts(cache.stats()) == (1, 1)


@apart
def test_paths_from_a_numpy_array_hit():
    item = {key: np.array([path])[0] for key, path in sample().items()}
    assert [cached_counts(pipeline("scale"), item) for _ in range(2)] == [(0, 1), (1, 0)]


@apart
def test_a_step_with_new_settings_at_each_call_does_not_fill_the_cache_and_fixed_ones_still_hit():
    item = sample()

    def shifted(offset):
        steps = [*pipeline().transforms, transforms.ShiftIntensityd("image", offset)]
        return described(transforms.Compose(steps)(item))

    offsets = [*np.random.default_rng(0).random(20).tolist(), *[1, 2, 3, 4, 5] * 3]
    expected = [shifted(offset) for offset in offsets]
    with DecodeCache("cache") as cache:
        assert [shifted(offset) for offset in offsets[:20]] == expected[:20]
        assert len(entries()) == 4 and counts(cache.stats()) == (16, 4)  # The first three, and the loading alone.
        assert [shifted(offset) for offset in offsets[20:]] == expected[20:]
    assert len(entries()) == 9 and counts(cache.stats()) == (26, 9)


@apart
def test_a_hit_can_be_inverted_by_another_pipelines_steps():
    item, names = sample(), ("foreground", "orient", "space", "pad")

    def there_and_back(compose):
        return transforms.Invertd("image", compose)(compose(item))["image"]

    kept, expected = [pipeline(*names) for _ in range(2)], there_and_back(pipeline(*names))
    with DecodeCache("cache") as cache:
        inverted = [there_and_back(compose) for compose in kept]
    assert all(each.equal(expected) and each.affine.equal(expected.affine) for each in inverted)
    assert expected.shape == (1, 12, 10, 8) and counts(cache.stats()) == (1, 1)


def write_slice(number, value):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.InstanceNumber = pydicom.uid.CTImageStorage, number
    dataset.PixelSpacing, dataset.ImagePositionPatient = [1, 1], [0, 0, number]
    dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    dataset.set_pixel_data(np.full((4, 4), value, np.int16), "MONOCHROME2", 16)
    dataset.save_as(f"series/{number}", enforce_file_format=True)


@apart
def test_side_files_and_dicom_slices_are_part_of_the_key():
    compose = transforms.Compose([transforms.LoadImaged("image", reader="NibabelReader")])
    item = {"image": write("pair.hdr")}
    assert [cached_counts(compose, item) for _ in range(2)] == [(0, 1), (1, 0)]
    Path("pair.img").write_bytes(Path("pair.img").read_bytes()[::-1])
    assert cached_counts(compose, item) == (0, 1)

    compose, item = transforms.Compose([transforms.LoadImaged("image", reader="PydicomReader")]), {"image": "series"}
    os.mkdir("series"), write_slice(0, 1), write_slice(1, 2)
    assert [cached_counts(compose, item) for _ in range(2)] == [(0, 1), (1, 0)]
    for number in (1, 2):
        write_slice(number, 3)
        assert cached_counts(compose, item) == (0, 1)


@apart
def test_a_picture_is_stored_once_and_not_by_pillow_too():
    (path,), compose = support.write(1), transforms.Compose([transforms.LoadImage(), transforms.ScaleIntensity()])
    expected = recordings.described(compose(path))
    with DecodeCache("cache") as cache:
        assert [recordings.described(compose(path)) for _ in range(2)] == [expected] * 2
    assert counts(cache.stats()) == (1, 1) and len(entries()) == 1


@apart
def test_a_dataset_with_workers_and_then_a_cache_datasets_preload():
    torch.set_num_threads(1)
    items, names = [sample(seed) for seed in range(4)], ("scale", "foreground", "orient", "space", "random")

    def epoch(kind, **options):
        torch.manual_seed(0)
        loader = data.DataLoader(kind(items, pipeline(*names), **options), num_workers=2, batch_size=2)
        return [(batch["image"].numpy().tobytes(), batch["label"].affine.tolist()) for batch in loader]

    expected = epoch(data.Dataset)
    with DecodeCache("cache") as cache:
        assert epoch(data.Dataset) == epoch(data.Dataset) == expected
        assert epoch(data.CacheDataset, num_workers=2, progress=False) == expected
    assert counts(cache.stats()) == (8, 4)


@apart
def test_an_entry_of_0_5_0_is_served_with_its_history():
    support.unpack_release_0_5_0()
    compose = transforms.Compose([transforms.LoadImaged("image", ensure_channel_first=True), transforms.Flipd("image")])
    with DecodeCache("cache") as cache:
        result = compose({"image": "volume.nii", "number": 7})
    volume = np.arange(24).reshape(1, 2, 3, 4)
    assert counts(cache.stats()) == (1, 0) and result["number"] == 7
    assert result["image"].tolist() == volume[:, ::-1, ::-1, ::-1].tolist()
    assert result["image"].affine.diagonal().tolist() == [-1, -2, -3, 1]
    assert compose.inverse(result)["image"].tolist() == volume.tolist()
