"""Two ranks, each with its own seed, resume from the checkpoints that rank 0 wrote."""

import os
import sys
import warnings
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_dataperf import ExactResume, WorkerTuner
from tests import support
from tests.resume.support import Augmented, Model, Reshuffling, Saved, Stream, assert_exact, assert_goes_on, fit

RANKS = {"devices": 2, "strategy": "ddp", "val_check_interval": 2, "accelerator": (sys.argv[1:] or ["cpu"])[0]}


def loaders(seed=None, **options):
    return lambda: (DataLoader(Augmented(24, seed), 3, **options), DataLoader(Augmented(4, seed), 2))


class SaveAsOnASignal(pl.Callback):
    """Each rank saves once, at its own hook and step. The barrier after a save would keep them from being apart."""

    def __init__(self, hook, step):
        def save(trainer, *arguments):
            if trainer.global_step == step and not self.saved:
                self.saved = trainer._checkpoint_connector.dump_checkpoint()
                if trainer.is_global_zero:
                    torch.save(self.saved, "signal.ckpt")

        self.saved = None
        setattr(self, hook, save)


def assert_exact_from_different_points(rank, points, done):
    whole, options = fit(loaders(rank, shuffle=True), **RANKS), {"max_epochs": 2, "num_sanity_val_steps": 0, **RANKS}
    support.seed(0)
    support.trainer(ExactResume(), SaveAsOnASignal(*points[rank]), **options).fit(
        Model(), *loaders(rank, shuffle=True)()
    )
    start = Saved(Path("signal.ckpt"), whole.at(done).seen)
    assert_goes_on(fit(loaders(rank, shuffle=True), start=start, **RANKS), whole, start)


class WithABigList(Reshuffling):
    def __iter__(self):
        self.weights = np.random.default_rng(self.epochs).random(1_000_000)
        return super().__iter__()


def main():
    rank, seed = int(os.environ.get("LOCAL_RANK", 0)), support.seed
    support.seed = lambda number: seed(number + rank)
    assert_exact(loaders(shuffle=True), only=["step-2", "validation-2", "epoch-4", "step-7"], **RANKS)
    assert_exact(loaders(shuffle=True, num_workers=1), only=["step-6"], **RANKS)
    assert_exact(loaders(shuffle=True), lambda: [WorkerTuner(min_workers=1)], only=["step-6"], **RANKS)
    assert_exact(lambda: loaders(sampler=Reshuffling(24))(), only=["epoch-4", "step-6"], **RANKS)
    assert_exact(lambda: (DataLoader(Stream(), 3), DataLoader(Augmented(4), 2)), only=["step-5"], **RANKS)
    assert_exact_from_different_points(rank, [("on_before_optimizer_step", 4), ("on_train_batch_end", 5)], "epoch-4")
    assert_exact_from_different_points(rank, [("on_train_batch_end", 5), ("on_before_optimizer_step", 4)], "step-5")
    assert_exact_from_different_points(rank, [("on_train_batch_end", 6), ("on_validation_batch_end", 6)], "step-6")
    big = {**RANKS, "max_epochs": 1, "limit_train_batches": 2, "limit_val_batches": 0, "folder": "big"}
    assert_exact(lambda: loaders(sampler=WithABigList(24))(), only=["step-1"], **big)
    whole = fit(loaders(shuffle=True), **RANKS)
    whole.trainer.strategy.barrier()
    if not rank:
        print("exact on both ranks")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            alone = fit(loaders(shuffle=True), start=whole.at("step-6"), folder="alone")
        print(*(each.message for each in caught if "ExactResume" in str(each.message)))
        print(sum(epoch == 1 for epoch, *_ in alone.seen), "steps on one rank")


if __name__ == "__main__":
    main()
