"""A training script that knows nothing of this project. Its first argument says what is slow, or how it trains."""

import itertools
import os
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler


def scan():
    time.sleep(1.5)


def read(seconds):
    time.sleep(seconds)


def log_images():
    time.sleep(0.04)


class Files(Dataset):
    def __init__(self, read_s=0.01, scanned=False, slow_rank=None):
        self.read_s, self.slow_rank = read_s, slow_rank
        if scanned:
            scan()

    def __len__(self):
        return 160

    def __getitem__(self, index):
        read(self.read_s if self.slow_rank in (None, int(os.environ.get("LOCAL_RANK", 0))) else 0)
        return torch.ones(2) * index


def plain(mode):
    sampler = None
    if mode == "plain-ranks":
        torch.distributed.init_process_group("gloo")
        sampler = DistributedSampler(Files())
    train = Files(0.02, slow_rank=1) if sampler else Files(scanned=True)
    loader = DataLoader(train, 4, sampler is None, sampler, num_workers=0 if sampler else 2)
    for batch in loader:
        time.sleep(0.002)
        if sampler:
            torch.distributed.all_reduce(batch)
    with torch.no_grad():
        print("validated", sum(len(batch) for batch in DataLoader(Files(0), 16)), type(loader) is DataLoader)
    if sampler:
        torch.distributed.destroy_process_group()


def untidy():
    for _ in DataLoader(Files(), 4, shuffle=True):
        pass
    layer = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)
    for one, other in zip(DataLoader(Files(0), 4, shuffle=True), DataLoader(Files(0), 4, shuffle=True), strict=False):
        layer(one + other).sum().backward()
        optimizer.step()
        log_images()
    sys.exit(3)


def restarting():
    loader = DataLoader(Files(), 4, num_workers=2)
    for _ in range(10):
        next(iter(loader))
    sys.exit()


class KeepsItsWorkers(DataLoader):
    def __iter__(self):
        yield from self._get_iterator()


def subclassed():
    for _ in KeepsItsWorkers(Files(0), 16, num_workers=1):
        pass
    raise SystemExit(4)


def prefetching():
    """As BasicSR's prefetcher does, it makes an iterator and replaces it before the first batch."""
    loader, layer = DataLoader(Files(0), 16), torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)
    iter(loader)
    for batch in loader:
        layer(batch).sum().backward()
        optimizer.step()
    sys.exit()


def accumulating():
    """As Hugging Face's `Trainer` does: it fetches a step's batches together, and keeps each evaluation's loader."""
    loader, layer = DataLoader(Files(0), 8, shuffle=True), torch.nn.Linear(2, 1)
    optimizer, validation, kept = torch.optim.SGD(layer.parameters(), lr=0.0), Files(0), []
    next(iter(loader))
    for _ in range(2):
        batches = iter(loader)
        while together := list(itertools.islice(batches, 4)):
            log_images()
            optimizer.step()
        with torch.no_grad():
            kept.append(DataLoader(validation, 80))
            print(sum(len(batch) for batch in kept[-1]), len(together))
    sys.exit()


def fabric():
    from lightning.fabric import Fabric

    launched, data = Fabric(accelerator="cpu", devices=2, strategy="ddp"), Files(0.02)
    launched.launch()
    for _ in range(3):
        loader = launched.setup_dataloaders(DataLoader(data, 2, shuffle=True))
        assert [int(row[0]) for batch in loader for row in batch] == list(loader.sampler)
    print("the stock order")
    launched.barrier()
    sys.exit()


if sys.argv[1] in ("untidy", "restarting", "subclassed", "prefetching", "accumulating", "fabric"):
    globals()[sys.argv[1]]()
if sys.argv[1].startswith("plain"):
    plain(sys.argv[1])
    sys.exit()

import lightning.pytorch as pl  # noqa: E402


class Model(pl.LightningModule):
    def __init__(self, slow_rank=None):
        super().__init__()
        self.layer, self.slow_rank = torch.nn.Linear(2, 1), slow_rank

    def training_step(self, batch, batch_index):
        if self.global_rank == self.slow_rank:
            log_images()
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def fit(data, model=None, epochs=1, **options):
    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=epochs, **quiet, **options)
    trainer.fit(model or Model(), DataLoader(data, 4))
    return trainer


if __name__ == "__main__":
    mode = sys.argv[1]
    if mode == "ddp":
        fit(Files(0.02, slow_rank=1), devices=2, strategy="ddp")
        fit(Files(0), Model(slow_rank=0), epochs=2, devices=2, strategy="ddp")
    elif mode == "spawn":
        fit(Files(0.02, scanned=True, slow_rank=1), devices=2, strategy="ddp_spawn")
    elif mode == "own":
        from lightning_dataperf import DataTimeMonitor

        print([type(each).__name__ for each in fit(Files(0), callbacks=[DataTimeMonitor("mine")]).callbacks])
    else:
        trainer = fit(Files(scanned=mode == "scan"))
        print(sys.argv[1:], [type(callback).__name__ for callback in trainer.callbacks])
        sys.exit(7)
