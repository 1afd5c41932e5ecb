"""Two ranks, each with its own seed, resume from the checkpoints that rank 0 wrote."""

import os
import warnings

from torch.utils.data import DataLoader

from lightning_dataperf import WorkerTuner
from tests import support
from tests.resume.support import Augmented, Reshuffling, Stream, assert_exact, fit

RANKS = {"devices": 2, "strategy": "ddp", "val_check_interval": 2}


def loaders(**options):
    return lambda: (DataLoader(Augmented(24), 3, **options), DataLoader(Augmented(4), 2))


def main():
    rank, seed = int(os.environ.get("LOCAL_RANK", 0)), support.seed
    support.seed = lambda number: seed(number + rank)
    whole = assert_exact(loaders(shuffle=True), only=["step-2", "validation-2", "epoch-4", "step-7"], **RANKS)
    assert_exact(loaders(shuffle=True, num_workers=1), only=["step-6"], **RANKS)
    assert_exact(loaders(shuffle=True), lambda: [WorkerTuner(min_workers=1)], only=["step-6"], **RANKS)
    assert_exact(lambda: loaders(sampler=Reshuffling(24))(), only=["epoch-4", "step-6"], **RANKS)
    assert_exact(lambda: (DataLoader(Stream(), 3), DataLoader(Augmented(4), 2)), only=["step-5"], **RANKS)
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
