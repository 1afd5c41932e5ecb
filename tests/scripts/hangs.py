"""Has a worker stuck inside the dataset, for the test to kill this process."""

import itertools
import multiprocessing
import sys
import time

from torch.utils.data import DataLoader

from lightning_dataperf import TunedLoader


class Stuck:
    def __getitem__(self, index):
        if index == 30:
            print("stuck", flush=True)
            time.sleep(600)
        time.sleep(0.02)
        return index


class Endless:
    def __iter__(self):
        yield from itertools.count()


if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    sampler = Endless() if sys.argv[1] == "fork" else range(1000)  # Only a fork can run ahead of `Endless`.
    list(TunedLoader(DataLoader(Stuck(), sampler=sampler, num_workers=1), 2, 2))
