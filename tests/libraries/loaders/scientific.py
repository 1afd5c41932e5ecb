"""MONAI, PyG and numba."""

import monai.data
import numba
import numpy as np
import torch_geometric.loader
from monai import transforms
from torch.utils.data import Dataset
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
