"""A long run that is retuned over and over. Nothing may grow, and no batch may be lost or repeated.

A Trainer is forced through 0 to 4 workers, with a change every 100 steps. Each figure is a median, taken at the same
point of the cycle. Memory may grow by 5 MB, and the rest not at all.
"""

import contextlib
import itertools
import statistics

import psutil
from harness import apart, mark
from monitor import Empty
from torch.utils.data import DataLoader
from workloads import Repeated, quiet_trainer, table

from lightning_dataperf import AutoPinMemory, DataTimeMonitor, WorkerTuner
from lightning_dataperf.loader.tuning.model import Adjustment, Setting
from lightning_dataperf.loader.tuning.policy import Policy

RETUNES, STEPS_A_RETUNE, BATCH, EPOCH_STEPS = 1000, 100, 4, 5000
SETTINGS = [Setting(2, 2), Setting(0, 2), Setting(4, 1), Setting(1, 8), Setting(3, 4)]
MOST_GROWTH_BYTES = 5 << 20


class Checker(Empty):
    """Looks at the processes once in each round of the settings, just before the round ends."""

    def __init__(self):
        super().__init__()
        self.steps, self.wrong, self.seen = 0, 0, []

    def training_step(self, batch, batch_index):
        self.wrong += batch[1].tolist() != list(range(batch_index * BATCH, (batch_index + 1) * BATCH))
        self.steps += 1
        if (self.steps + 2) % (STEPS_A_RETUNE * len(SETTINGS)) == 0:
            me = psutil.Process()
            held, others = me.memory_info().rss, me.children(recursive=True)
            for other in others:
                with contextlib.suppress(psutil.NoSuchProcess):
                    held += other.memory_full_info().uss
            self.seen.append((held, me.num_fds(), 1 + len(others), me.num_threads()))


def run(folder):
    calls, settings, retunes = itertools.count(), itertools.cycle(SETTINGS), []

    class Forced(Policy):
        def observe(self, seen):
            """The tuner's own policy runs too, and is overruled."""
            before = self.setting
            super().observe(seen)
            if next(calls) % STEPS_A_RETUNE == 0:
                retunes.append(next(settings))
            if self.setting != retunes[-1]:
                self.impose(retunes[-1])
            return None if self.setting == before else Adjustment(self.setting, "the soak says so")

    WorkerTuner._make_policy, model = Forced, Checker()
    loader = DataLoader(Repeated(table(64, 3, 32, 32).tensors[0], EPOCH_STEPS * BATCH), BATCH)
    callbacks = [DataTimeMonitor(folder), WorkerTuner(), AutoPinMemory()]
    quiet_trainer(max_epochs=RETUNES * STEPS_A_RETUNE // EPOCH_STEPS, callbacks=callbacks).fit(model, loader)
    return model.seen, model.steps, model.wrong, len(retunes), len(psutil.Process().children())


def rows(folder):
    seen, steps, wrong, retunes, left = apart(run, folder)
    tenth = len(seen) // 10
    for column, title in enumerate(("Memory of all processes", "Descriptors", "Processes", "Threads")):
        early, late = (statistics.median(each[column] for each in seen[at * tenth :][:tenth]) for at in (1, 9))
        flat = late - early <= (0 if column else MOST_GROWTH_BYTES)
        shown = [f"{figure:g}" if column else f"{figure / 2**20:.1f} MB" for figure in (early, late)]
        yield [title, shown[0], shown[1] + mark(flat)], flat
    whole = (steps, wrong, left) == (RETUNES * STEPS_A_RETUNE, 0, 0) and retunes >= RETUNES
    outcome = f"{wrong} wrong batches, {left} processes left{mark(whole)}"
    yield [f"After {retunes:,} retunes in {steps:,} steps", "", outcome], whole
