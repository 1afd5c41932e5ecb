"""Reports made from scripted step times, with no run."""

import random

from lightning_dataperf.measure.records import Startup
from lightning_dataperf.measure.stats import LoopStats
from lightning_dataperf.report import files as report_files
from lightning_dataperf.report.schema import Report


def loop(data_s=0.02, compute_s=0.08, steps=200, jitter=0.05, seed=0, batch_size=8, first_s=0.0):
    stats, draw = LoopStats(), random.Random(seed)
    for step in range(steps):
        wait_s = data_s * draw.lognormvariate(0, jitter) + first_s * (step == 0)
        stats.add(wait_s, wait_s + compute_s * draw.lognormvariate(0, jitter), batch_size, step == 0)
    return stats.report()


def report(name="train", setup_s=1.0, imports_s=5.0, status="finished", **timings):
    startup = Startup(setup_s + imports_s, {"imports": imports_s, "setup": setup_s})
    return Report({name: loop(**timings)}, startup, status=status)


def saved(path, **options):
    report_files.save(report(**options), path)
    return path
