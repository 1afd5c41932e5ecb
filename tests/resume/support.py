"""A run that saves a checkpoint at every moment, and the comparison of a resumed run with it."""

import random
from dataclasses import dataclass
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from torch.utils.data import IterableDataset, Sampler, get_worker_info

from lightning_dataperf import ExactResume
from tests import support


class Augmented(support.Numbers):
    """Draws from the three global generators and from one of its own, which nothing seeds."""

    def __init__(self, length=12, seed=None):
        super().__init__(length)
        self.own = np.random.default_rng(seed)

    def sample(self, index):
        return torch.tensor([random.random(), np.random.rand(), self.own.random(), torch.rand(()).item()]), index


class Stream(IterableDataset):
    """Has no length, and shuffles with a global generator."""

    def __iter__(self):
        worker = get_worker_info()
        left = list(range(worker.id, 12, worker.num_workers) if worker else range(12))
        while left:
            yield torch.rand(4), left.pop(int(torch.randint(len(left), ())))


class Reshuffling(Sampler):
    """Each epoch's order depends on all the earlier ones."""

    def __init__(self, length=12):
        self.order, self.generator, self.epochs = list(range(length)), random.Random(5), 0

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        self.generator.shuffle(self.order)
        self.epochs += 1
        return iter(self.order[self.epochs :] + self.order[: self.epochs])


class DrawingAsItGoes(Sampler):
    """A batch sampler that takes each batch from the generator that dropout uses too."""

    def __len__(self):
        return 4

    def __iter__(self):
        left = list(range(12))
        while left:
            yield [left.pop(int(torch.randint(len(left), ()))) for _ in range(3)]


class Model(support.Net):
    """Records all that it is given. Its hooks draw random numbers too, and its learning rate has a schedule."""

    def __init__(self, plateau=False):
        super().__init__()
        self.plateau = plateau

    def training_step(self, batch, batch_index):
        parts = [part for part in (batch.values() if isinstance(batch, dict) else [batch]) if part is not None]
        self.seen.append((self.current_epoch, batch_index, [[leaf.tolist() for leaf in part] for part in parts]))
        return sum(self.layers(part[0]).square().mean() for part in parts) * (random.random() + np.random.rand())

    def validation_step(self, batch, batch_index):
        self.seen.append(("val", self.global_step, batch[0].tolist()))
        self.log("val_loss", self.global_step + torch.rand(()), sync_dist=True)

    def on_train_start(self):
        torch.rand(())

    def on_train_epoch_start(self):
        torch.rand(())

    def on_train_epoch_end(self):
        torch.rand(())

    def configure_optimizers(self):
        optimizer, schedules = torch.optim.Adam(self.parameters(), lr=0.01), torch.optim.lr_scheduler
        schedule = (
            schedules.ReduceLROnPlateau(optimizer, patience=0) if self.plateau else schedules.StepLR(optimizer, 1)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "val_loss"}}


class SaveEverywhere(pl.callbacks.Checkpoint):
    """After each optimiser step, each validation and each epoch."""

    def __init__(self, folder):
        self.folder, self.saved, self.step = Path(folder), [], None

    def on_train_batch_start(self, trainer, *arguments):
        self.step = trainer.global_step

    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step != self.step:
            self.save(trainer, "step")

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.save(trainer, "validation")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, "epoch")

    def save(self, trainer, moment):
        path = self.folder / f"{moment}-{trainer.global_step}.ckpt"
        trainer.save_checkpoint(path)
        self.saved.append(Saved(path, len(trainer.lightning_module.seen)))


@dataclass
class Saved:
    path: Path
    seen: int
    """How many batches came before it."""


@dataclass
class Run:
    seen: list
    weights: list
    saved: list
    trainer: pl.Trainer

    def at(self, name):
        return next(saved for saved in self.saved if saved.path.stem == name)


def fit(loaders, *callbacks, start=None, exact=True, folder="whole", model=Model, **options):
    """`loaders()` gives the training loader, or that and the validation loader. A resumed run has another seed."""
    support.seed(0 if start is None else 99)
    module, saver, made = model(), SaveEverywhere(folder if start is None else f"after-{folder}"), loaders()
    own = [ExactResume()] if exact else []
    settings = {"max_epochs": 2, "num_sanity_val_steps": 0, "enable_checkpointing": True, **options}
    trainer = support.trainer(*own, *callbacks, saver, **settings)
    trainer.fit(module, *(made if isinstance(made, tuple) else [made]), ckpt_path=start and start.path)
    return Run(module.seen, support.weights(module), saver.saved, trainer)


def assert_goes_on(resumed, whole, start):
    assert resumed.seen == whole.seen[start.seen :], start.path.stem
    assert resumed.weights == whole.weights, start.path.stem


def assert_exact(loaders, callbacks=list, only=None, **options):
    """From every checkpoint of one run, or from `only` those."""
    whole = fit(loaders, *callbacks(), **options)
    starts = list(map(whole.at, only)) if only else whole.saved[:-1]
    assert starts
    for start in starts:
        assert_goes_on(fit(loaders, *callbacks(), start=start, **options), whole, start)
    return whole


def order(seen):
    return [parts[0][1] for epoch, _, parts in seen if epoch != "val"]
