"""BasicSR's training loop: its sampler, its loader, and a prefetcher that is asked for one batch at a time."""

import sys
from pathlib import Path

import torch
from basicsr.data import build_dataloader, build_dataset
from basicsr.data.data_sampler import EnlargedSampler
from basicsr.data.prefetch_dataloader import CPUPrefetcher

options = {
    "name": "pairs",
    "type": "PairedImageDataset",
    "phase": "train",
    "dataroot_gt": f"{sys.argv[1]}/pairs/distinct/gt",
    "dataroot_lq": f"{sys.argv[1]}/pairs/distinct/lq",
    "io_backend": {"type": "disk"},
    "scale": 2,
    "gt_size": 32,
    "use_hflip": True,
    "use_rot": True,
    "batch_size_per_gpu": 4,
    "num_worker_per_gpu": 2,
}
dataset = build_dataset(options)
sampler = EnlargedSampler(dataset, num_replicas=1, rank=0)
prefetcher = CPUPrefetcher(build_dataloader(dataset, options, num_gpu=0, sampler=sampler, seed=0))
model, paths = torch.nn.Sequential(torch.nn.Conv2d(3, 12, 1), torch.nn.PixelShuffle(2)), []
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(2):
    sampler.set_epoch(epoch)
    prefetcher.reset()
    while (batch := prefetcher.next()) is not None:
        optimizer.zero_grad()
        (model(batch["lq"]) - batch["gt"]).abs().mean().backward()
        optimizer.step()
        paths.append(batch["gt_path"])
Path("seen.txt").write_text(repr(paths))  # Not the losses: an elastic loader's crops are its own.
