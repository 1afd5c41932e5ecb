"""A Lightning run whose samples wait on storage, with nothing of ours in it. Try `dataperf run examples/train.py`."""

import time

import lightning as L
import torch
from torch.utils.data import DataLoader, Dataset


class RemoteImages(Dataset):
    def __len__(self):
        return 1600

    def __getitem__(self, index):
        time.sleep(0.005)  # Stands for a read from a network file system.
        label = index % 10
        return torch.randn(3, 32, 32) + label, label


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(RemoteImages(), batch_size=16, shuffle=True)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(16 * 30 * 30, 10)
        )

    def training_step(self, batch, batch_index):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-4)


if __name__ == "__main__":
    L.seed_everything(0)
    L.Trainer(max_epochs=1, enable_checkpointing=False).fit(Classifier(), Data())
