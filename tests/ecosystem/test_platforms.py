"""Pythons and systems that CI does not have, by what they lack."""

import os
import sys
import threading

from torch.utils.data import DataLoader

from lightning_dataperf import DataTimeMonitor
from lightning_dataperf.measure.sampling.sampler import THREAD_NAME
from lightning_dataperf.util import folders, locks
from tests import support


def test_with_no_gil_the_wait_is_timed_and_no_stack_is_read(monkeypatch, said):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    monitor, threads = DataTimeMonitor(), set()
    model = support.Recorder(lambda: threads.update(thread.name for thread in threading.enumerate()))
    support.trainer(monitor).fit(model, DataLoader(support.Numbers(8)))
    assert monitor.report().loops["train"].steps == 8 and threads and THREAD_NAME not in threads
    assert len(said("no GIL")) == 1


def test_windows_gets_the_default_cache_folder_and_its_locks(monkeypatch):
    with monkeypatch.context() as windows:
        windows.delattr(os, "geteuid")
        windows.setattr(sys, "platform", "win32")
        windows.setitem(sys.modules, "fcntl", None)
        folders.create(folders.cache_root())
        with locks.lock(0, 1, 0) as held:
            assert held and folders.cache_root().is_dir()
