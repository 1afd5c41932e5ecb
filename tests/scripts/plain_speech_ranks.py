"""Two ranks with different seeds and no Trainer write down their batches."""

import json
import os
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing

from tests.speech.support import ids, module


def train(rank):
    dist.init_process_group("gloo", f"file://{os.path.abspath('rendezvous')}", rank=rank, world_size=2)
    os.environ["PL_GLOBAL_SEED"] = str(100 + rank)
    seen = [ids(module("cuts.jsonl", batches_per_epoch=4).train_dataloader())]
    first, resumed = (module("cuts.jsonl", batches_per_epoch=4, seed=200 + rank) for _ in range(2))
    seen.append(ids(first.train_dataloader()))
    loader = resumed.train_dataloader()
    resumed.load_state_dict(first.state_dict())
    Path(f"rank{rank}.json").write_text(json.dumps([*seen, ids(loader)]))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
