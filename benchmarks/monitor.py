"""The monitor's accuracy against an injected delay, and its cost for each step.

Accuracy is the mean reported data time against the measured length of a sleep in each sample. Cost is the median
difference over 60 pairs of runs of 500 empty steps, with no logger.
"""

import itertools
import statistics
import time

import lightning as L
import torch
from harness import apart, mark
from torch.utils.data import DataLoader, Dataset
from workloads import Accelerator, quiet_trainer

from lightning_dataperf import DataTimeMonitor

DELAYS_S = (0.002, 0.02, 0.2)
COST_TARGET_S = 50e-6
_BLOCK_STEPS, _BLOCKS = 500, 60  # Short runs, so that a pair sees the machine in one state.


class Delayed(Dataset):
    """Records how long its sleeps really took, since they overrun."""

    def __init__(self, delay_s, length):
        self.delay_s, self.length, self.slept = delay_s, length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        began = time.perf_counter()
        time.sleep(self.delay_s)
        self.slept.append(time.perf_counter() - began)
        return index


class Bare:
    """A loader with no work of its own, so that the delay is nearly all of the wait."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __iter__(self):
        return map(self.dataset.__getitem__, range(len(self)))


LOADERS = {"a bare iterator": Bare, "a DataLoader": DataLoader}


def accuracy(folder, delay_s, loader):
    dataset, monitor = Delayed(delay_s, min(round(4 / delay_s), 400)), DataTimeMonitor(folder)
    quiet_trainer(max_epochs=1, callbacks=[monitor]).fit(Accelerator(1e9), LOADERS[loader](dataset))
    return {
        "injected_s": statistics.fmean(dataset.slept),
        "reported_s": monitor.report().loops["train"].data_time.mean_s,
    }


class Empty(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.automatic_optimization = False
        self.starts = []

    def training_step(self, batch, batch_index):
        self.starts.append(time.perf_counter())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def cost(folder):
    """The mean time of an empty step with and without the monitor, in alternating runs."""
    batches = [(torch.zeros(8, 3), torch.zeros(8))] * _BLOCK_STEPS
    means = {False: [], True: []}
    for _ in range(_BLOCKS):
        for monitored, seen in means.items():
            model = Empty()
            quiet_trainer(max_epochs=1, callbacks=[DataTimeMonitor(folder)] * monitored).fit(
                model, DataLoader(batches, batch_size=None)
            )
            seen.append((model.starts[-1] - model.starts[0]) / (_BLOCK_STEPS - 1))
    extra = statistics.median(with_ - without for without, with_ in zip(means[False], means[True], strict=True))
    return {"cost_s": extra, "empty_step_s": statistics.median(means[False])}


def rows(folder):
    for loader, delay_s in itertools.product(LOADERS, DELAYS_S):
        seen = apart(accuracy, folder, delay_s, loader)
        error_s = seen["reported_s"] - seen["injected_s"]
        met = abs(error_s) <= max(0.03 * seen["injected_s"], 0.0005)
        result = f"{seen['reported_s'] * 1e3:.2f} ms ({error_s * 1e3:+.2f} ms){mark(met)}"
        yield [f"{seen['injected_s'] * 1e3:.2f} ms injected into {loader}", result, "within 3% or 0.5 ms"], met
    seen = apart(cost, folder)
    met = seen["cost_s"] <= COST_TARGET_S
    result = f"{seen['cost_s'] * 1e6:.0f} µs, on an empty step of {seen['empty_step_s'] * 1e6:.0f} µs"
    yield ["Cost a step", result + mark(met), "50 µs or less"], met
