"""MONAI, TorchIO, rasterio, PyG and numba."""

import monai.data
import numba
import numpy as np
import rasterio
import torch_geometric.loader
import torchio
from monai import transforms
from torch.utils.data import DataLoader, Dataset
from torch_geometric.datasets import TUDataset

from tests.libraries.files import SAMPLES


def monai_dataset(data, augment=False, cached=False):
    folder = data / "volumes" / ("copies" if augment else "distinct")
    records = [{"image": str(folder / f"{number}.nii.gz"), "label": number} for number in range(SAMPLES)]
    steps = [transforms.LoadImaged("image", ensure_channel_first=True), transforms.ScaleIntensityd("image")]
    if augment:
        steps += [transforms.RandFlipd("image", prob=0.5), transforms.RandGaussianNoised("image", prob=1)]
    monai.utils.set_determinism(0)
    if cached:
        return monai.data.CacheDataset(records, transforms.Compose(steps), progress=False)
    return monai.data.Dataset(records, transforms.Compose(steps))


def monai_loader(data, augment=False, cached=False):
    return monai.data.DataLoader(monai_dataset(data, augment, cached), batch_size=4, shuffle=True)


def monai_patches(data):
    """Each patch's history holds the address of a transform that was made for it."""
    records = [{"image": str(data / "volumes/copies" / f"{number}.nii.gz"), "row": number} for number in range(SAMPLES)]
    steps = [
        transforms.LoadImaged("image", ensure_channel_first=True),
        transforms.CopyItemsd("image", names="label"),
        transforms.AsDiscreted("label", threshold=0.5),
        transforms.RandCropByPosNegLabeld(["image", "label"], "label", (8, 8, 8), num_samples=2),
    ]
    monai.utils.set_determinism(0)
    return monai.data.DataLoader(monai.data.Dataset(records, transforms.Compose(steps)), 2, batch_size=4, shuffle=True)


def torchio_queue(data):
    """The queue runs a DataLoader of its own."""
    paths = (data / "volumes/distinct" / f"{number}.nii.gz" for number in range(SAMPLES // 2))
    subjects = torchio.SubjectsDataset([torchio.Subject(image=torchio.ScalarImage(path)) for path in paths])
    queue = torchio.Queue(subjects, 8, 2, torchio.UniformSampler(8))
    return DataLoader(queue, 4, collate_fn=lambda patches: [patch.image.data for patch in patches])


class OpenRasters(Dataset):
    """GDAL reads through descriptors that the main process has opened."""

    def __init__(self, data):
        self.rasters = [rasterio.open(path) for path in sorted((data / "rasters").iterdir())]

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        top = 40 * (index // 4)
        return self.rasters[index % 4].read(window=((top, top + 32), (0, 32))), index


def pyg_loader(data):
    """`TUDataset` is an `InMemoryDataset`, which keeps each graph that it has built."""
    return torch_geometric.loader.DataLoader(TUDataset(str(data / "graphs"), "RINGS"), batch_size=4, shuffle=True)


@numba.njit
def _running_sum(values):
    for place in range(1, len(values)):
        values[place] += values[place - 1]
    return values


class RunningSums(Dataset):
    def __init__(self, data):
        _running_sum(np.zeros(1))  # Compiles it once, and not in each worker.

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return _running_sum(np.sin(np.arange(100.0) * index)), index
