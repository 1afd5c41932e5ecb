"""Large JPEGs: decode each one once, and crop it afresh in every epoch."""

import random
import tempfile
from pathlib import Path

import lightning as L
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from lightning_dataperf import CachedDataset, DataTimeMonitor, WorkerTuner


class Photographs(Dataset):
    """The costly part, which gives the same result every time."""

    def __init__(self, folder):
        self.paths = sorted(folder.glob("*.jpg"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return Image.open(self.paths[index]).convert("RGB"), index % 2


def random_crop(sample):
    """The random part. Cropping comes first, so that the rest of the picture is never read."""
    image, label = sample
    left, top = random.randrange(image.width - 256), random.randrange(image.height - 256)
    return torch.from_numpy(np.array(image.crop((left, top, left + 256, top + 256)))), label


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def training_step(self, batch, batch_index):
        return torch.nn.functional.cross_entropy(self.layer(batch[0].float().mean((1, 2)) / 255), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for number in range(12):
            Image.new("RGB", (4032, 2268), (200 * (number % 2), 10 * number, 90)).save(folder / f"{number:02}.jpg")
        # Leave out `cache_dir` in a real job, and the next run starts from the full cache.
        dataset = CachedDataset(Photographs(folder), random_crop, files="paths", cache_dir=folder / "cache")
        trainer = L.Trainer(max_epochs=5, devices=1, callbacks=[DataTimeMonitor(), WorkerTuner()])
        trainer.fit(Classifier(), DataLoader(dataset, batch_size=2, shuffle=True))
        print(dataset.stats())
