"""Train a small classifier on video clips: which way does the square move?

python examples/clip_classifier.py            # on made-up videos, written to a temporary folder
python examples/clip_classifier.py TRAIN VAL  # on your own folders of class folders
"""

import sys
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import made_up_videos
import torch
from nvidia.dali import fn, types

from lightning_dataperf import DALIVideoDataModule, DataTimeMonitor


def normalise(frames):
    frames = fn.brightness(frames, brightness=fn.random.uniform(range=(0.9, 1.1)))
    return fn.crop_mirror_normalize(frames, dtype=types.FLOAT, output_layout="CFHW", mean=30.0, std=50.0)


class Classifier(pl.LightningModule):
    def __init__(self, classes: int):
        super().__init__()
        self.features = torch.nn.Sequential(torch.nn.Conv3d(3, 16, 3), torch.nn.ReLU(), torch.nn.AdaptiveMaxPool3d(1))
        self.head = torch.nn.Linear(16, classes)

    def forward(self, frames):
        return self.head(self.features(frames.diff(dim=2)).flatten(1))

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch["frames"]), batch["label"])

    def validation_step(self, batch):
        right = self(batch["frames"]).argmax(1) == batch["label"]
        self.log("accuracy", right.float().mean(), batch_size=len(right), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    pl.seed_everything(0)
    with tempfile.TemporaryDirectory() as scratch:
        train, val = sys.argv[1:] or made_up_videos.write(Path(scratch))
        data = DALIVideoDataModule(train, val, sequence_length=4, size=(32, 32), transform=normalise, cache_dir=scratch)
        trainer = pl.Trainer(max_epochs=3, log_every_n_steps=10, callbacks=[DataTimeMonitor()])
        trainer.fit(Classifier(sum(path.is_dir() for path in Path(train).iterdir())), datamodule=data)
    print(f"accuracy: {trainer.callback_metrics['accuracy']:.2f}")
