"""Two ranks, bound to one core each, `apart` or `together`. Each writes its share, and what its worker knows."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing
from torch.utils.data import DataLoader

from lightning_dataperf.process import affinity, host


def known_masks(samples):
    return len(affinity.of_node(2))


def run(rank):
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank if sys.argv[1] == "apart" else 0]])
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    host.Host(2)
    dist.barrier()
    loader = DataLoader([0], collate_fn=known_masks, num_workers=1, multiprocessing_context="fork")
    Path(f"rank{rank}.json").write_text(json.dumps([host.Host(2).cores(), *loader]))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
