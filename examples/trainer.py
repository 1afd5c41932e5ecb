"""A Lightning run whose samples wait on storage. The callbacks say so, and remove the wait as it trains."""

import time

import lightning as L
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_dataperf import AutoPinMemory, DataTimeMonitor, WorkerTuner


class RemoteImages(Dataset):
    def __len__(self):
        return 2400

    def __getitem__(self, index):
        time.sleep(0.005)  # Stands for a read from a network file system.
        label = index % 10
        return torch.randn(3, 32, 32) + label, label


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Conv2d(3, 64, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(64 * 30 * 30, 10)
        )

    def training_step(self, batch, batch_index):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-4)


if __name__ == "__main__":
    L.seed_everything(0)
    callbacks = [DataTimeMonitor(print_every_n_steps=50), WorkerTuner(), AutoPinMemory()]
    trainer = L.Trainer(max_epochs=2, callbacks=callbacks, enable_checkpointing=False)
    trainer.fit(Classifier(), DataLoader(RemoteImages(), batch_size=16, shuffle=True))
