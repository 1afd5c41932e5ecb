"""Where start-up begins."""

import json
import multiprocessing
import shlex
import sys
import time

from torch.utils.data import DataLoader

from lightning_dataperf import DataTimeMonitor
from lightning_dataperf.measure.sampling.startup import process
from lightning_dataperf.report import files as report_files
from tests import support

MEASURE = """
import time
began, cpu_before = time.time(), time.process_time()
import dataclasses, json
from lightning_dataperf.measure.sampling.startup import process
startup = dataclasses.asdict(process.claim(None).result())
print(json.dumps([startup, time.time() - began, time.process_time()]))
"""


def test_what_a_shell_did_before_its_exec_is_left_out():
    """Python's own start stands in for `pip install`: it takes time, computes and reads."""
    prelude = shlex.join([sys.executable, "-c", "sum(range(10**7)); open('/dev/zero', 'rb').read(200 << 20)"])
    script = shlex.join([sys.executable, "-c", MEASURE])
    startup, wall_s, cpu_s = json.loads(support.run(["bash", "-c", f"{prelude}; exec {script}"]).stdout)
    rounding_s = 0.02  # The kernel gives a process's age in hundredths of a second.
    assert 0 < startup["total_s"] <= wall_s + rounding_s
    assert sum(phase["cpu_s"] for phase in startup["details"].values()) <= cpu_s
    assert sum(phase["read_bytes"] for phase in startup["details"].values()) < 100 << 20


def test_a_trainer_in_a_forked_child_counts_from_the_fork(monkeypatch):
    def fit():
        support.trainer(DataTimeMonitor()).fit(support.Recorder(), DataLoader(support.Numbers(2)))

    monkeypatch.setattr(process, "_claimed", False)  # As in a parent that has run no Trainer.
    child, began = multiprocessing.get_context("fork").Process(target=fit), time.time()
    child.start()
    child.join()
    with open("dataperf.json") as file:
        phases = json.load(file)["startup"]["phases"]
    assert min(phases.values()) == phases["imports"] == 0
    assert 0 < report_files.load("dataperf.json").startup.total_s <= time.time() - began + 0.02
