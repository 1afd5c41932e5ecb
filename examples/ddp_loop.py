"""TunedLoader in your own DDP loop.

torchrun --standalone --nproc-per-node 2 examples/ddp_loop.py
"""

import torch
from torch.utils.data import DataLoader, DistributedSampler
from train import Classifier, RemoteImages

from lightning_dataperf import TunedLoader

if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(Classifier().net)
    optimizer, dataset = torch.optim.Adam(model.parameters(), lr=1e-4), RemoteImages()
    with TunedLoader(DataLoader(dataset, batch_size=16, sampler=DistributedSampler(dataset)), seed=0) as loader:
        for epoch in range(2):
            loader.set_epoch(epoch)
            for images, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
    print(f"{loader.report().loops['train'].steps} steps on each rank")
    torch.distributed.destroy_process_group()
