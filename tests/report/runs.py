"""The runs whose evidence is in recorded.json.gz. `python -m tests.report.runs` records them again.

What a real run measures depends on the machine. So the tests of verdicts read a recording, and those that run for real
assert only what the sampler must see on any machine. Record on an idle machine, after a change to the sampler's output.
"""

import functools
import gzip
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import msgspec
from torch.utils.data import Subset

from lightning_dataperf import CachedDataset, DataTimeMonitor, WorkerTuner
from lightning_dataperf.report.diagnosis.findings import findings
from lightning_dataperf.report.schema import Report
from tests import planted
from tests.planted import Job, Model, Samples, loader

RECORDED = Path(__file__).with_name("recorded.json.gz")
LIBRARIES = Path(__file__).with_name("libraries.json.gz")
"""Runs on real libraries, which `tests/libraries/diagnosed.py` records."""
PHASES = ["prepare_data", "setup", "dataset", "sanity_check", "worker_start", "first_batch"]


def read_and_augment(index):
    planted.read_slowly(index)
    planted.read_slowly(index)
    planted.augment(index)


class Records(Samples):
    def __init__(self):
        super().__init__(160)
        self.rows = [{"path": f"{number}.jpg" + " " * 400} for number in range(480_000)]

    def __getitem__(self, index):
        return sum(len(row["path"]) for row in self.rows[index * 3000 : (index + 1) * 3000])


class SlowToStart(Model):
    def __init__(self, phase):
        super().__init__()
        self.phase = phase

    def dawdle(self, now):
        if now == self.phase:
            time.sleep(1.5)

    def prepare_data(self):
        self.dawdle("prepare_data")

    def setup(self, stage):
        self.dawdle("setup")

    def on_validation_start(self):
        self.dawdle("sanity_check" if self.trainer.sanity_checking else None)

    def train_dataloader(self):
        self.dawdle("dataset")
        data = Samples(40, lambda index: self.dawdle(None if index else "first_batch"))
        return loader(data, 1, worker_init_fn=lambda worker: self.dawdle("worker_start"))

    def val_dataloader(self):
        return loader(Samples(8))


def rare_stalls_in_a_subset(*callbacks):
    return Job(loader(Subset(Samples(280, planted.stall_rarely), range(30, 280)), 1), callbacks=callbacks)


JOBS = {
    **{name: case.job for name, case in (planted.CAUSES | planted.HEALTHY).items()},
    **{f"slow {phase}": lambda folder, phase=phase: Job(None, SlowToStart(phase)) for phase in PHASES},
    "a subset, in stock workers": lambda folder: rare_stalls_in_a_subset(),
    "a subset, in our workers": lambda folder: rare_stalls_in_a_subset(WorkerTuner(2, 2)),
    "slow storage, tuned": lambda folder: Job(
        loader(Samples(240, planted.read_slowly)), callbacks=(WorkerTuner(max_workers=2),)
    ),
    "two causes": lambda folder: Job(loader(Samples(80, read_and_augment))),
    "slow first reads": lambda folder: Job(
        loader(Samples(48, functools.cache(lambda index: time.sleep(0.03)))), Model(0.015), epochs=8
    ),
    "a heavier second part": lambda folder: Job(
        loader(Samples(120, planted.read_quickly) + Samples(120, planted.read_slowly))
    ),
    "a list that workers copy": lambda folder: Job(loader(Records(), 1), Model(0.06)),
    "40 PNGs": lambda folder: Job(loader(planted.Pictures(40, folder / "photo.png"))),
    "40 PNGs in a cache": lambda folder: Job(loader(CachedDataset(planted.Pictures(40, folder / "photo.png")))),
}


def diagnose(job):
    monitor = DataTimeMonitor()
    job.fit(monitor)
    return monitor.report()


@functools.cache
def recordings(path=RECORDED):
    return json.loads(gzip.decompress(path.read_bytes()))


def recorded(name, path=RECORDED):
    """With the findings of today's code."""
    report = msgspec.convert(recordings(path)[name], Report)
    return replace(report, findings=findings(report))


def record():
    reports = {}
    with tempfile.TemporaryDirectory() as scratch:
        planted.write_pictures(folder := Path(scratch))
        Job(loader(Samples(4))).fit(DataTimeMonitor(folder))  # The first run's start-up has the imports.
        for name, job in JOBS.items():
            job(folder).fit(monitor := DataTimeMonitor(folder))
            reports[name] = replace(monitor.report(), findings=[]).to_dict()
    RECORDED.write_bytes(gzip.compress(json.dumps(reports).encode()))


if __name__ == "__main__":
    record()
