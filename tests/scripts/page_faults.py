"""The page faults of a large allocation in our workers and in stock ones. Workers inherit a heap, so it must be new."""

import ctypes
import resource

from torch.utils.data import DataLoader

from lightning_dataperf import TunedLoader
from tests.support import Numbers, column


class Faults(Numbers):
    def sample(self, index):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        ctypes.create_string_buffer(b"x" * (64 << 20))
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


if __name__ == "__main__":
    stock = DataLoader(Faults(6), num_workers=1)
    with TunedLoader(stock, 1, 1) as loader:
        print(min(column(loader)), min(column(stock)))
