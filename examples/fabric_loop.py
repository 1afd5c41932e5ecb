"""TunedLoader under Fabric, on two ranks. Wrap what `setup_dataloaders` returns, which is sharded by then."""

import lightning as L
import torch
from torch.utils.data import DataLoader
from train import Classifier, RemoteImages

from lightning_dataperf import TunedLoader

if __name__ == "__main__":
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    fabric.seed_everything(0)
    model = Classifier().net
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=1e-4))
    with TunedLoader(fabric.setup_dataloaders(DataLoader(RemoteImages(), batch_size=16, shuffle=True))) as loader:
        for _ in range(2):
            for images, labels in loader:
                optimizer.zero_grad()
                fabric.backward(torch.nn.functional.cross_entropy(model(images), labels))
                optimizer.step()
    fabric.print(f"{loader.report().loops['train'].steps} steps on each rank")
