"""A script that was written for `num_workers=0`, on a system that spawns."""

import multiprocessing

from torch.utils.data import DataLoader

from lightning_dataperf import TunedLoader

print("started")
multiprocessing.set_start_method("spawn")
print(sum(batch.sum().item() for batch in TunedLoader(DataLoader(range(12), 4), min_workers=1)))
