"""A training script that knows nothing of this project: `slow_storage_script.py KIND WORKERS SECONDS`.

KIND is `plain`, `accelerate` or `timm`. It prints its steps a second, over the whole loop and over its second half.
"""

import json
import sys
import time

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

READ_S, STEP_S, BATCH = 0.005, 0.01, 8


class Storage(Dataset):
    """Each sample sleeps, as a read from a network file system does. timm sets its own `transform`."""

    def __init__(self):
        self.transform = lambda picture: torch.from_numpy(np.array(picture))

    def __len__(self):
        return 4000

    def __getitem__(self, index):
        time.sleep(READ_S)
        return self.transform(Image.new("RGB", (32, 32), index)), index


def make_loader(kind, workers):
    if kind == "timm":
        import timm.data

        settings = {"num_workers": workers, "device": torch.device("cpu"), "persistent_workers": workers > 0}
        return timm.data.create_loader(Storage(), (3, 32, 32), BATCH, is_training=True, no_aug=True, **settings)
    loader = DataLoader(Storage(), BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    if kind == "accelerate":
        import accelerate

        return accelerate.Accelerator(cpu=True).prepare(loader)
    return loader


def rates(loader, seconds):
    began, ends = time.perf_counter(), [0.0]
    while True:
        for _ in loader:
            time.sleep(STEP_S)
            ends.append(time.perf_counter() - began)
            if ends[-1] >= seconds:
                late = [end for end in ends if end >= ends[-1] / 2]
                return {"whole": (len(ends) - 1) / ends[-1], "steady": (len(late) - 1) / (late[-1] - late[0])}


if __name__ == "__main__":
    print(json.dumps(rates(make_loader(sys.argv[1], int(sys.argv[2])), float(sys.argv[3]))))
