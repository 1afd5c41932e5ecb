"""Two ranks that cache one dataset for the length of their job. The argument says when it is built."""

import sys

import lightning.pytorch as pl
from torch.utils.data import DataLoader

from tests import support
from tests.cache.support import LARGE, cached, expected, stored_files

PATHS = [f"{index}.npy" for index in range(24)]


class Data(pl.LightningDataModule):
    def __init__(self, early):
        super().__init__()
        self.dataset = cached(PATHS, files=None) if early else None

    def setup(self, stage):
        self.dataset = self.dataset or cached(PATHS, files=None).warm()

    def train_dataloader(self):
        return DataLoader(self.dataset, 2, shuffle=True, num_workers=1)

    def teardown(self, stage):
        assert (self.dataset[5] == expected(5, LARGE)).all()
        assert sum(path.suffix == ".sample" for path in stored_files()) == 24


if __name__ == "__main__":
    trainer = support.trainer(devices=2, strategy=sys.argv[2], max_epochs=3)
    trainer.fit(support.Recorder(), Data(sys.argv[1] == "early"))
