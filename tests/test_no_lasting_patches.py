"""After a run, the user's process is as it was. `docs/patches.md` lists what changes during one."""

import ctypes
import gc
import inspect
import json
import random
import signal
import sys
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ImageFile
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils.collate import default_collate_fn_map

from lightning_dataperf import AutoPinMemory, CachedDataset, DataTimeMonitor, ExactResume, StageProfiler, WorkerTuner
from lightning_dataperf.compat.workers import MapFetcher
from tests import support
from tests.cli.test_run import run


def process_state():
    owners = (random, BaseProcess, DataLoader, dataloader._BaseDataLoaderIter, MapFetcher, ImageFile.ImageFile)
    # Functions only, since Python adds `__slotnames__` to a class when it is first pickled.
    found = {(each, name): inspect.getattr_static(each, name) for each in owners for name in dir(each)}
    state = {key: value for key, value in found.items() if callable(value)}
    state |= {"ctrl-c": signal.getsignal(signal.SIGINT), **default_collate_fn_map}
    return state | {"settings": (round(sys.getswitchinterval(), 5), gc.isenabled(), torch.get_num_threads())}


def patched_methods(trainer):
    loops = [trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop]
    owners = [*loops, trainer.strategy, trainer._logger_connector]
    return [name for owner in owners for name in vars(owner) if callable(getattr(type(owner), name, None))]


class Huge(support.Numbers):
    def sample(self, index):
        return np.full(9 << 20, index, np.uint8)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_with_every_callback_and_a_cache_leaves_the_originals(workers):
    during = []
    model = support.Recorder(lambda: during.extend(patched_methods(trainer)))
    trainer = support.trainer(
        DataTimeMonitor(), WorkerTuner(), AutoPinMemory(), StageProfiler(), ExactResume(), max_epochs=2
    )
    before = process_state()
    dataset = CachedDataset(support.Numbers(8))
    trainer.fit(model, *(DataLoader(dataset, 2, num_workers=workers) for _ in range(2)))
    assert dataset.stats().misses and "batch_to_device" in during
    assert process_state() == before and not patched_methods(trainer)


def test_a_refused_dataset_leaves_the_originals():
    class Unseeded(support.Numbers):
        def sample(self, index):
            return np.random.default_rng().random()

    before = process_state()
    with pytest.raises(ValueError, match="freeze its random augmentation"):
        CachedDataset(Unseeded(2))[0]
    assert process_state() == before


def test_caching_huge_samples_never_calls_mallopt_in_the_training_process(monkeypatch):
    asked = []

    class Library(ctypes.CDLL):
        def __getattr__(self, name):
            asked.append(name)
            return super().__getattr__(name)

    dataset = CachedDataset(Huge(2))
    monkeypatch.setattr(ctypes, "CDLL", Library)
    assert [dataset[index % 2][0] for index in range(20)] == [0, 1] * 10
    assert dataset.stats().hits and "mallopt" not in asked


SCRIPT = """
import json, sys
from torch.utils.data import DataLoader
from tests import support

def patched():
    functions = [DataLoader.__iter__, DataLoader._get_iterator, type(iter(DataLoader([0]))).__next__]
    found = [*functions, *sys.meta_path]
    return sum(type(each).__module__.startswith("lightning_dataperf") for each in found)

before = patched()
support.trainer().fit(support.Recorder(), DataLoader(support.Numbers(2)))
print(json.dumps([before, patched()]))
"""


@pytest.mark.slow
def test_dataperf_run_removes_its_patches_once_a_trainer_begins():
    Path("train.py").write_text(SCRIPT)
    before, after = json.loads(run("train.py").stdout)
    assert before >= 5 and after == 0
