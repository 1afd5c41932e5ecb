"""Datasets, models and stand-ins that several test files use."""

import importlib.util
import itertools
import multiprocessing
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import psutil
import torch
from torch.utils.data import Dataset

from lightning_dataperf import TunedLoader, WorkerTuner
from lightning_dataperf.loader.tuning.model import Adjustment, Setting, within
from lightning_dataperf.loader.tuning.policy import Policy
from lightning_dataperf.measure.load_cost import LoadCost
from tests import interpreter

ROOT = Path(__file__).parent.parent
RETAKEN = int(pl.__version__.startswith("2.4."))
"""Lightning 2.4 takes the step that ended in a checkpoint once more."""
HAS_VIDEO = all(map(importlib.util.find_spec, ("av", "nvidia", "nvidia.dali")))
"""DALI needs Linux."""
FORK_SERVER = multiprocessing.get_all_start_methods()[0] == "forkserver"
if FORK_SERVER:  # Else each of thousands of workers would import these.
    multiprocessing.set_forkserver_preload([__name__, "lightning_dataperf.loader.safety.probe", "pytest", "hypothesis"])
_HELPERS = ("resource_tracker", "forkserver", interpreter.__name__)


class Numbers(Dataset):
    def __init__(self, length=48, delay_s=0.0):
        self.length, self.delay_s = length, delay_s

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.delay_s:
            time.sleep(self.delay_s)
        return self.sample(index)

    def sample(self, index):
        return index


class Features(Numbers):
    def sample(self, index):
        return torch.arange(4.0).mul(index + 1).sin(), index


class Located(Numbers):
    def sample(self, index):
        return index, os.getpid()


class Draws(Numbers):
    def sample(self, index):
        return torch.tensor(
            [random.random(), np.random.rand(), torch.rand((), dtype=torch.float64)], dtype=torch.float64
        )


class Net(pl.LightningModule):
    """Draws from all three random states in each step, so that any draw out of turn changes its weights."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1))
        self.seen, self.evaluated = [], []

    def training_step(self, batch, batch_index):
        parts = list(batch.values()) if isinstance(batch, dict) else [batch]
        self.seen.append([part[1].tolist() for part in parts])
        return sum(self.layers(part[0]).square().mean() for part in parts) * (random.random() + np.random.rand())

    def validation_step(self, batch, batch_index, dataloader_idx=0):
        self.evaluated.append(batch[1].tolist())

    test_step = validation_step

    def predict_step(self, batch, batch_index, dataloader_idx=0):
        return batch[1]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Recorder(pl.LightningModule):
    def __init__(self, work=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.batches, self.work = [], work

    def training_step(self, batch, batch_index):
        self.batches.append(batch)
        if self.work:
            self.work()
        return self.weight.sum()

    def validation_step(self, batch, batch_index, dataloader_idx=0):
        if self.work:
            self.work()

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.125)


def trainer(*callbacks, namespace=pl, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return namespace.Trainer(callbacks=list(callbacks), **{"accelerator": "cpu", "max_epochs": 1, **quiet, **options})


def seed(number=0):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).tolist()


def use_policy(policy, set_attribute=setattr):
    for owner in (TunedLoader, WorkerTuner):
        set_attribute(owner, "_make_policy", policy)


def retuning(schedule=((2, 2), (0, 2), (3, 1), (1, 8)), every=3, waits=True):
    """A policy that changes the settings on a schedule, as far as the limits allow."""
    settings, calls = itertools.cycle(schedule), itertools.count(1)

    class Scheduled(Policy):
        waits_for_workers = waits

        def __init__(self, setting, limits):
            super().__init__(setting, limits)
            self.limits = limits

        def observe(self, seen):
            if next(calls) % every == 0:
                setting = within(Setting(*next(settings)), self.limits())
                if setting != self.setting and (setting.workers or self.setting.workers):
                    self.impose(setting)
                    return Adjustment(setting, "the test says so")
            return None

    return Scheduled


def retune(monkeypatch, *args, **kwargs):
    use_policy(retuning(*args, **kwargs), monkeypatch.setattr)


def script_times(monkeypatch, asleep_s, step_s):
    """The real policy sees loads of `asleep_s` and steps of `step_s`, however long they really take."""

    class Scripted(Policy):
        waits_for_workers = True

        def observe(self, seen):
            workers = self.setting.workers
            wait_s = max(asleep_s / workers - step_s, 0.0) if workers else asleep_s
            load = LoadCost(asleep_s / 100, asleep_s)
            return super().observe(seen._replace(wait_s=wait_s, load=load, step_s=seen.step_s and step_s, step_cpu_s=0))

    use_policy(Scripted, monkeypatch.setattr)


def column(batches, number=None):
    return [value for batch in batches for value in (batch if number is None else batch[number]).tolist()]


def from_workers(batches, number=1):
    """Whether workers loaded all but the first, which a loader with no workers loads in the main process."""
    return os.getpid() not in column(list(batches)[1:], number)


def children():
    found = []
    for child in psutil.Process().children(recursive=True):
        try:
            command = " ".join(child.cmdline())
            from_the_server = "forkserver" in command and child.parent().cmdline() == child.cmdline()
            if from_the_server or not any(helper in command for helper in _HELPERS):
                found.append(child)
        except psutil.NoSuchProcess:
            pass
    return found


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def survivors(processes):
    """Those that have not ended after a generous wait."""
    for _ in range(600):
        if not (processes := list(filter(is_running, processes))):
            break
        time.sleep(0.05)
    return processes


def script_command(name, *arguments):
    return [sys.executable, str(ROOT / "tests" / "scripts" / name), *map(str, arguments)]


def script_environment():
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONWARNINGS": "ignore",
    }


def run(command, **options):
    options = {"env": script_environment(), "timeout": 200, **options}
    return succeeded(subprocess.run(command, capture_output=True, text=True, **options))


def run_script(name, *arguments):
    """As `run(script_command(...))`, with torch and Lightning imported already."""
    return succeeded(interpreter.run(script_command(name, *arguments)[1:], script_environment()))


def succeeded(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done


class Clock:
    """Time that passes only when a test says so."""

    def __init__(self):
        self.now = 0.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def warned(recwarn):
    """Without Python's notes on other packages: lhotse leaves its tars open, and an old `six` has no `find_spec`."""
    return [str(each.message) for each in recwarn if each.category not in (ResourceWarning, ImportWarning)]
