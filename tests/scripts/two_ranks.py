"""Several two-rank runs in one launch, which takes most of the time. Each rank writes what it saw as JSON."""

import json
import os
import sys
from pathlib import Path

import lightning
import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, DistributedSampler

from lightning_dataperf import AutoPinMemory, DataTimeMonitor, ExactResume, TunedLoader, WorkerTuner
from tests import support


def two_ranks(*callbacks, strategy="ddp", **options):
    return support.trainer(*callbacks, devices=2, strategy=strategy, **{"max_epochs": 3, **options})


def fit(*callbacks, **loader_options):
    pl.seed_everything(1, workers=True)
    model = support.Net()
    loaders = [
        DataLoader(support.Features(length), 4, shuffle, **loader_options)
        for length, shuffle in ((96, True), (16, False))
    ]
    two_ranks(*callbacks).fit(model, *loaders)
    return {"seen": model.seen, "evaluated": model.evaluated, "weights": support.weights(model)}


def draws(tuner):
    model = support.Recorder()
    two_ranks(tuner).fit(model, DataLoader(support.Draws(), 4))
    return torch.cat(model.batches).flatten().tolist()


def resumed_draws(rank):
    """Each rank has a seed of its own, and another one in the resumed run."""

    def run(torch_seed, *callbacks, **options):
        torch.manual_seed(torch_seed + rank)
        model = support.Recorder()
        trainer = two_ranks(WorkerTuner(0, 0), *callbacks, enable_checkpointing=bool(callbacks))
        trainer.fit(model, DataLoader(support.Draws(), 4), **options)
        return torch.cat(model.batches).flatten().tolist()

    del os.environ["PL_GLOBAL_SEED"]
    whole = run(10, ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    return whole, run(20, ckpt_path="saved/epoch=0.ckpt")


class OneShard(DDPStrategy):
    """As `ModelParallelStrategy` is with `tensor_parallel_size=2`."""

    distributed_sampler_kwargs = property(lambda self: {"num_replicas": 1, "rank": 0})


def one_shard_for_both():
    """As under tensor parallelism."""
    dataset, found = support.Draws(8), []
    for sampler, seed in (
        (DistributedSampler(dataset, 1, 0), None),
        (DistributedSampler(dataset, 1, 0), 1),
        (None, None),
    ):
        torch.manual_seed(0)
        found += TunedLoader(DataLoader(dataset, 4, sampler=sampler), seed=seed, sharded=True)
    for seed in (None, 1):
        torch.manual_seed(0)
        model, tuner = support.Recorder(), WorkerTuner(dist.get_rank(), dist.get_rank(), seed)
        two_ranks(tuner, strategy=OneShard()).fit(model, DataLoader(dataset, 4, shuffle=True))
        found += model.batches
    return torch.cat(found).flatten().tolist()


def refusal(action):
    try:
        action()
    except RuntimeError as error:
        return str(error)
    return None


class Uneven(support.Recorder):
    def test_dataloader(self):
        return DataLoader(support.Numbers(4 + 8 * self.global_rank), 2)


def ddp():
    found = {"stock": fit(), "stock with workers": fit(num_workers=1), "fixed draws": draws(WorkerTuner(0, 0))}
    rank = torch.distributed.get_rank()
    support.use_policy(support.retuning(every=3 + rank))
    tuner = WorkerTuner()
    found["tuned"] = fit(DataTimeMonitor("reports"), tuner, AutoPinMemory())
    found["decisions"] = len(tuner.decisions)
    found["tuned with workers"] = fit(WorkerTuner(), num_workers=1)
    found["retuned draws"] = draws(WorkerTuner())

    monitor = DataTimeMonitor("uneven")
    two_ranks(monitor, WorkerTuner(), use_distributed_sampler=False).test(Uneven(), verbose=False)
    found["uneven steps"] = monitor.report().loops["test"].steps

    numbers = support.Numbers()
    found["plain loop"] = support.column(TunedLoader(DataLoader(numbers, 4, sampler=DistributedSampler(numbers)), 1))
    found["own data"] = support.column(TunedLoader(DataLoader(range(rank, 8, 2)), sharded=True))
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    found["fabric"] = support.column(TunedLoader(fabric.setup_dataloaders(DataLoader(numbers, 4)), 1))
    found["refused in a loop"] = refusal(lambda: list(TunedLoader(DataLoader(numbers))))
    found["refused in a trainer"] = refusal(
        lambda: two_ranks().fit(support.Recorder(), TunedLoader(DataLoader(numbers)))
    )
    found["resumed draws"], found["one shard"] = resumed_draws(rank), one_shard_for_both()
    Path(f"rank{rank}.json").write_text(json.dumps(found))


def spawn():
    monitor, tuner = DataTimeMonitor(), WorkerTuner(1, 1)
    resume = ExactResume()
    two_ranks(monitor, tuner, resume, strategy="ddp_spawn").fit(support.Net(), DataLoader(support.Features(), 4))
    assert resume.state_dict()["ranks"].keys() == {"0", "1"}
    print(json.dumps([monitor.report().loops["train"].steps, list({each.workers for each in tuner.decisions})]))


if __name__ == "__main__":
    {"ddp": ddp, "spawn": spawn}[sys.argv[1]]()
