"""TunedLoader with no Trainer."""

import torch
from torch.utils.data import DataLoader
from train import Classifier, RemoteImages

from lightning_dataperf import TunedLoader

if __name__ == "__main__":
    model = Classifier().net
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    with TunedLoader(DataLoader(RemoteImages(), batch_size=16, shuffle=True)) as loader:
        for epoch in range(2):
            loader.set_epoch(epoch)
            for images, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
        print(f"Waited for data {loader.report().loops['train'].data_fraction:.0%} of the time.")
