"""Measuring calls nothing of the user's that has an effect, and does not use Python's parser."""

import ast
import math
import sys
import time as timing

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from lightning_dataperf import DataTimeMonitor
from lightning_dataperf.cli.run.plain_run import PlainRun
from lightning_dataperf.cli.run.settings import RunSettings
from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.measure import subjects
from lightning_dataperf.measure.sampling import source
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.report import files
from tests import support


class Probe:
    """Notes the call that the frame above it is in, whether it is called, converted or added."""

    def __call__(self, *arguments):
        frame = sys._getframe(1)
        self.call = source.call_in(source.Frame(frame.f_code, frame.f_lasti, frame.f_globals))
        return 0.0

    __float__ = __radd__ = method = __call__


def test_the_running_call_is_named_without_parsing(monkeypatch):
    monkeypatch.delattr(ast, "parse")
    probe, calls = Probe(), []
    math.sqrt(probe)
    calls.append(probe.call)
    probe.method(")(", len("(é"), '"')  # A bracket in a comment :)
    calls.append(probe.call)
    [probe][0].method(timing.time())
    calls.append(probe.call)
    _ = 1 + (lambda: probe)()
    monkeypatch.undo()
    assert [*calls, probe.call] == ["math.sqrt", "probe.method", "method", None]


class Counted:
    calls = 0

    def __len__(self):
        self.calls += 1
        return 8

    def __iter__(self):
        return iter(range(8))


class Stream(Counted, IterableDataset):
    pass


class Drawing(Counted, Sampler):
    pass


LOADERS = {
    "stream": lambda: (stream := Stream(), DataLoader(stream, 2)),
    "sampler": lambda: (sampler := Drawing(), DataLoader(range(8), 2, sampler=sampler)),
}


@pytest.mark.filterwarnings("ignore:Your `IterableDataset` has `__len__`")
@pytest.mark.parametrize("kind", LOADERS)
def test_the_monitor_asks_for_no_length_that_the_stock_run_does_not(kind):
    def calls(*callbacks):
        counted, loader = LOADERS[kind]()
        support.trainer(*callbacks).fit(support.Recorder(), loader)
        return counted.calls

    assert calls(DataTimeMonitor()) == calls()


def test_torchs_own_samplers_give_their_length():
    assert subjects.lengths(DataLoader(range(9), 2, shuffle=True)) == (5, 9)


def test_a_preview_before_the_model_moves_leaves_the_run_on_the_devices_clock(cuda, monkeypatch, tmp_path):
    devices, loader = [None], DataLoader(torch.ones(8), 2, shuffle=True)
    monkeypatch.setattr(cuda_api, "in_use", lambda: devices[0])
    with Patches() as patches:
        run = PlainRun(RunSettings(False, None, str(tmp_path), 0, sys.prefix), [], patches)
        for steps in (1, 4):
            on_iterator = run.begin_pass(loader)
            on_iterator(batches := iter(loader))
            for _ in range(steps):
                on_batch = run.begin_fetch(batches)
                on_batch(next(batches))
                cuda.launch(0.5 * (steps > 1))
            devices[0] = cuda
        run.finish("finished")
    report = files.load(str(tmp_path / "dataperf.json"))
    assert report.clock == "cuda" and report.loops["train"].step_time.max_s == pytest.approx(0.5)
