"""An action recognition recipe, on a small model: which way does the square move?

Training takes random clips at a fixed frame rate, with a random crop. Evaluation takes a centre crop of several evenly
spaced views of each video, and averages their scores.

python examples/clip_classifier.py            # on made-up videos, written to a temporary folder
python examples/clip_classifier.py TRAIN VAL  # on your own lists with class names, or folders of class folders
"""

import sys
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import made_up_videos
import torch
from nvidia.dali import fn, types

from lightning_dataperf import DALIVideoDataModule, DataTimeMonitor

NORMALISE = {"dtype": types.FLOAT, "output_layout": "CFHW", "mean": 30.0, "std": 50.0}


def random_crop(frames):
    """There is no random flip, since that would turn "left" into "right"."""
    frames = fn.random_resized_crop(frames, size=(32, 32), random_area=(0.7, 1.0))
    frames = fn.brightness(frames, brightness=fn.random.uniform(range=(0.9, 1.1)))
    return fn.crop_mirror_normalize(frames, **NORMALISE)


def centre_crop(frames):
    return fn.crop_mirror_normalize(fn.resize(frames, resize_shorter=36), crop=(32, 32), **NORMALISE)


class Classifier(pl.LightningModule):
    def __init__(self, classes: int):
        super().__init__()
        self.features = torch.nn.Sequential(torch.nn.Conv3d(3, 16, 3), torch.nn.ReLU(), torch.nn.AdaptiveMaxPool3d(1))
        self.head = torch.nn.Linear(16, classes)
        self.views = []

    def forward(self, frames):
        return self.head(self.features(frames.diff(dim=2)).flatten(1))

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch["frames"]), batch["label"])

    def validation_step(self, batch):
        self.views.append((batch["row"].cpu(), batch["label"].cpu(), self(batch["frames"]).softmax(1).cpu()))

    def on_validation_epoch_end(self):
        """A video's views may be on several ranks, so they are gathered before they are summed."""
        of_ranks, self.views = [self.views] * self.trainer.world_size, []
        if len(of_ranks) > 1:
            torch.distributed.all_gather_object(of_ranks, of_ranks[0])
        rows, labels, scores = map(torch.cat, zip(*(batch for views in of_ranks for batch in views), strict=True))
        videos, places = rows.unique(return_inverse=True)
        predicted = torch.zeros(len(videos), scores.shape[1]).index_add(0, places, scores.float()).argmax(1)
        self.log("accuracy", (predicted == torch.zeros_like(videos).scatter(0, places, labels)).float().mean())

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    pl.seed_everything(0)
    with tempfile.TemporaryDirectory() as scratch:
        train, val = sys.argv[1:] or made_up_videos.write(Path(scratch))
        recipe = {"sequence_length": 4, "fps": 12.5, "sampling": "random", "cache_dir": scratch}
        recipe |= {"transform": random_crop, "eval_transform": centre_crop}
        data = DALIVideoDataModule(train, val, clips_per_video=6, **recipe)
        model = Classifier(len(data.classes))
        trainer = pl.Trainer(max_epochs=3, log_every_n_steps=10, callbacks=[DataTimeMonitor()])
        trainer.fit(model, datamodule=data)
        ten_views = DALIVideoDataModule(train, test_files=val, clips_per_video=10, **recipe)
        (scores,) = trainer.test(model, datamodule=ten_views, verbose=False)
    print(f"accuracy: {scores['accuracy']:.2f}")
