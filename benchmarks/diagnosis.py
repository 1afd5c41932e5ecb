"""What diagnosis costs a run, and our cost and verdicts beside SimpleProfiler's and TraceML's.

The cost to a run is the change in steps a second over 60 s, with a 5 ms step. Where a sample is Python code, it takes
a fixed CPU time, so the machine's speed cancels out. With PNGs it does not, and that figure varies by more than the
cost.

Each tool launches the same script, as its manual says. The cost of a step is the median over rounds of 15,000 empty
steps. The verdicts are on the runs of `tests/planted.py`. `SimpleProfiler` gives none, so its longest action stands
in.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import job
from harness import apart, mark
from torch.utils.data import DataLoader
from workloads import WORKLOADS, Accelerator, quiet_trainer

from lightning_dataperf import DataTimeMonitor

planted = job.planted
RUN_S, COST_TARGET = 60, 0.02
TOOLS = ("none", "dataperf", "SimpleProfiler", "TraceML")
_ENCLOSING = ("run_training_epoch", "run_training_batch", "optimizer_step")

LOADERS = {
    "Python code, in the main process": lambda folder: planted.loader(planted.Samples(10**6, planted.augment)),
    "Python code, in two workers": lambda folder: planted.loader(planted.Samples(10**6, planted.augment), 2),
    "720p PNGs, in two workers": lambda folder: DataLoader(WORKLOADS["png"](folder).train, 4, num_workers=2),
    "Slow storage, in four workers": lambda folder: DataLoader(WORKLOADS["storage"](folder).train, 8, num_workers=4),
}


def steps_per_second(name, folder, monitored):
    trainer = quiet_trainer(max_epochs=-1, callbacks=[DataTimeMonitor(folder)] * monitored)
    loader = LOADERS[name](folder)
    trainer.fit(model := Accelerator(RUN_S), loader)
    return len(model.ends) / model.ends[-1]


def cost_rows(folder, repeats):
    for name in LOADERS:
        costs = []
        for repeat in range(repeats):
            order = (False, True) if repeat % 2 else (True, False)
            rates = {monitored: apart(steps_per_second, name, folder, monitored) for monitored in order}
            costs.append(rates[False] / rates[True] - 1)
        met = (cost := statistics.median(costs)) < COST_TARGET
        spread = f" ({min(costs):+.1%} to {max(costs):+.1%})" * (repeats > 1)
        yield [name, f"{cost:+.1%}{spread}{mark(met)}"], met


def launch(tool, folder, name):
    """Each tool as its own manual starts it. Returns what the job wrote, and what the tool did."""
    programs, arguments = Path(sys.executable).parent, [str(folder), name]
    command = {
        "none": [sys.executable, job.__file__, *arguments],
        "dataperf": [programs / "dataperf", "run", job.__file__, *arguments],
        "SimpleProfiler": [sys.executable, job.__file__, *arguments, tool],
        "TraceML": [programs / "traceml", "run", job.__file__, "--args", *arguments],
    }[tool]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(command, cwd=scratch, capture_output=True, check=True)
        saved = [*Path(scratch).glob("dataperf.json"), *Path(scratch).glob("logs/*/final_summary.json")]
        return json.loads((folder / "job.json").read_text()), json.loads(saved[0].read_text()) if saved else None


def step_cost_rows(folder, repeats):
    rounds = [{tool: launch(tool, folder, "empty")[0]["step_s"] for tool in TOOLS} for _ in range(2 * repeats + 1)]
    for tool in TOOLS[1:]:
        costs = sorted((each[tool] - each["none"]) * 1e6 for each in rounds)
        yield [tool, f"{statistics.median(costs):.0f} µs ({costs[0]:.0f} to {costs[-1]:.0f})"], True


def verdict_rows(folder):
    planted.write_pictures(folder)
    for name, case in (planted.CAUSES | planted.HEALTHY).items():
        first = launch("dataperf", folder, name)[1]["findings"][0]
        met = first["code"] == case.code and (not case.culprit or first["where"] == case.where)
        ours = f"`{first['code']}`" + (f" in `{first['where'].split()[1]}`" if first["where"] else "")
        actions = launch("SimpleProfiler", folder, name)[0]
        longest = max((action for action in actions if not action.endswith(_ENCLOSING)), key=actions.get)
        theirs = launch("TraceML", folder, name)[1]["primary_diagnosis"]["status"]
        yield [name, ours + mark(met), f"`{longest.rpartition('.')[2]}`", theirs.lower()], met
