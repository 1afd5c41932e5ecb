"""Pairs of PNGs, as for deblurring: fill the cache ahead on every core, then crop both pictures at one place."""

import random
import tempfile
from pathlib import Path

import lightning as L
import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, Dataset

from lightning_dataperf import CachedDataset, DataTimeMonitor, WorkerTuner


class Pairs(Dataset):
    def __init__(self, folder):
        self.pairs = [(path.with_suffix(".blurred.png"), path) for path in sorted(folder.glob("??.png"))]

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        blurred, sharp = (np.asarray(Image.open(path)) for path in self.pairs[index])
        return {"blurred": blurred, "sharp": sharp}


def paired_crop(sample):
    top, left = (random.randrange(extent - 256) for extent in sample["sharp"].shape[:2])
    crops = {name: torch.from_numpy(array[top : top + 256, left : left + 256]) for name, array in sample.items()}
    return {name: crop.permute(2, 0, 1) / 255 for name, crop in crops.items()}


class Data(L.LightningDataModule):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def setup(self, stage):
        """Every rank runs this, so under DDP they share the warming."""
        self.dataset = CachedDataset(Pairs(self.folder), paired_crop, "pairs", cache_dir=self.folder / "cache").warm()

    def train_dataloader(self):
        return DataLoader(self.dataset, batch_size=4, shuffle=True)


class Deblur(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Conv2d(3, 3, 3, padding=1)

    def training_step(self, batch, batch_index):
        return (batch["blurred"] + self.layer(batch["blurred"]) - batch["sharp"]).abs().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(12):
            tiles = np.random.default_rng(number).integers(0, 255, (9, 16, 3), np.uint8)
            sharp = Image.fromarray(tiles).resize((1280, 720), Image.Resampling.NEAREST)
            sharp.save(Path(scratch, f"{number:02}.png"))
            sharp.filter(ImageFilter.BoxBlur(2)).save(Path(scratch, f"{number:02}.blurred.png"))
        data = Data(Path(scratch))
        L.Trainer(max_epochs=5, devices=1, callbacks=[DataTimeMonitor(), WorkerTuner()]).fit(Deblur(), data)
        print(data.dataset.stats())
