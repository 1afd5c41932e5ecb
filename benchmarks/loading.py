"""Our callbacks beside the stock DataLoader, SPDL, `torchdata.nodes` and Grain, each at its best setting.

Each run is a real Trainer in a process of its own. Its step sleeps for 5 ms, and does not read the batch. Ours has the
monitor, the tuner and `AutoPinMemory`, and starts from `num_workers=0` or from 16.

The stock DataLoader is screened with {0, 1, 2, 4, 8, 16} workers, with and without persistence. The libraries are
screened with {1, 2, 4, 8, 16} threads and {2, 4, 8} processes. SPDL also runs those threads in a subprocess with its
shared-memory arena. Grain also runs with no thread, stacks into shared memory, and is made to fork. The best settings
and our two then take turns.
"""

import multiprocessing
import os
import signal
import statistics
import sys
import threading
from multiprocessing import resource_tracker
from typing import NamedTuple

import libraries
import workloads
from harness import mark, quietly
from torch.utils.data import DataLoader

STEADY_TARGETS = {"large": 3.0, "jpeg": 1.5}
STEADY_TARGET, WHOLE_TARGET = 0.95, 0.85
HUNG_S = 25


class Entrant(NamedTuple):
    side: str
    workers: int
    kind: str = ""

    def loader(self, dataset, batch_size, shuffle):
        if self.side in libraries.LOADERS:
            return libraries.LOADERS[self.side](dataset, batch_size, shuffle, self.workers, self.kind)
        return DataLoader(dataset, batch_size, shuffle, num_workers=self.workers, persistent_workers=bool(self.kind))

    def __str__(self):
        return f"{self.workers} {self.kind}".strip()


STOCK = [Entrant("stock", 0)] + [Entrant("stock", n, kind) for n in (1, 2, 4, 8, 16) for kind in ("", "persistent")]
OURS = [Entrant("ours", 0), Entrant("ours", 16)]
FIELDS = [(STOCK, 2)] + [
    ([Entrant(side, count, kind) for count in counts], 1)
    for side in libraries.LOADERS
    for kind, counts in libraries.SETTINGS[side].items()
]
"""Each peer's settings, and how many of them go on from the screening."""


def leave():
    """End this run's process group at once, since the libraries' workers take seconds to stop, or never do."""
    os.killpg(os.getpid(), signal.SIGKILL)


def send_timing(results, name, folder, seconds, entrant):
    resource_tracker.ensure_running()  # Outside the group, so that it frees the shared memory afterwards.
    os.setpgid(0, 0)
    watchdog = threading.Timer(seconds + HUNG_S, leave)
    watchdog.daemon = True
    watchdog.start()
    loaders = []  # Held, so that none is shut down.

    def make_loader(*args):
        loaders.append(entrant.loader(*args))
        return loaders[-1]

    workload = workloads.WORKLOADS[name](folder)
    results.put(quietly(workloads.measure, workload, folder, seconds, make_loader, entrant.side == "ours"))
    leave()


def timed(name, folder, seconds, entrant):
    """In a process of its own. A run that hangs or fails gets a second try."""
    context = multiprocessing.get_context("fork")
    for _ in range(2):
        results = context.SimpleQueue()
        process = context.Process(target=send_timing, args=(results, name, folder, seconds, entrant))
        process.start()
        process.join()
        if not results.empty():
            return {"workers": entrant.workers} | results.get()
        print(name, entrant.side, entrant, "gave no result", file=sys.stderr)
    raise RuntimeError(f"{entrant.side} with {entrant} gave no result on {name}")


def compare(name, folder, options):
    """Screen every setting, then run the best and ours in turn."""
    entrants = []
    for field, finalists in FIELDS[1:] if options.libraries_only else FIELDS:
        screened = {each: timed(name, folder, options.screen_seconds, each)["whole"] for each in field}
        print(name, field[0].side, {str(each): round(rate, 1) for each, rate in screened.items()}, file=sys.stderr)
        entrants += sorted(field, key=screened.get, reverse=True)[:finalists]
    entrants += OURS[:1] if options.libraries_only else OURS
    runs = {entrant: [] for entrant in entrants}
    for repeat in range(options.repeats):
        for entrant in entrants[:: -1 if repeat % 2 else 1]:
            runs[entrant].append(timed(name, folder, options.seconds, entrant))
            print(name, entrant.side, entrant, runs[entrant][-1], file=sys.stderr)
    return runs


def median(runs, figure):
    return statistics.median(run[figure] for run in runs)


def best(runs, side, figure):
    return max((entrant for entrant in runs if entrant.side == side), key=lambda each: median(runs[each], figure))


def stock_row(name, runs):
    peer, met = best(runs, "stock", "steady"), True
    cells = [name, str(peer), f"{median(runs[peer], 'steady'):.1f}"]
    for figure, target in (("steady", STEADY_TARGETS.get(name, STEADY_TARGET)), ("whole", WHOLE_TARGET)):
        rate = median(runs[best(runs, "stock", figure)], figure)
        for entrant in OURS:
            ratios = sorted(run[figure] / rate for run in runs[entrant])
            ratio = statistics.median(ratios)
            met &= ratio >= target
            cells.append(f"{ratio:.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f}){mark(ratio >= target)}")
    return [*cells, " / ".join(f"{median(runs[entrant], 'workers'):g}" for entrant in OURS)], met


LIBRARIES_HEADER = ["Workload", "Our steps/s"]
for library in ("SPDL's", "`torchdata.nodes`'", "Grain's"):
    LIBRARIES_HEADER += [f"{library} best", "Steady", "Whole run"]


def libraries_row(name, runs):
    cells = [name, f"{median(runs[OURS[0]], 'steady'):.1f}"]
    for side in libraries.LOADERS:
        peer = best(runs, side, "steady")
        ratios = (
            median(runs[OURS[0]], figure) / median(runs[best(runs, side, figure)], figure)
            for figure in ("steady", "whole")
        )
        cells += [str(peer), *(f"{ratio:.2f}×" for ratio in ratios)]
    return cells, True
