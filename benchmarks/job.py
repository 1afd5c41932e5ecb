"""One training job, for the tools that launch a script: `job.py FOLDER NAME [SimpleProfiler]`.

NAME is a planted cause, a healthy run, or `empty`. The mean step time goes to FOLDER/job.json.
"""

import json
import sys
from pathlib import Path

import torch
from lightning.pytorch.profilers import SimpleProfiler
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).parent.parent))
sys.path.insert(0, str(Path(__file__).parent))

from monitor import Empty

from tests import planted, support

EMPTY_STEPS = 15_000


def main(folder, name, tool=None):
    profiler = SimpleProfiler(folder) if tool else None
    if name == "empty":
        model = Empty()
        batches = DataLoader([(torch.zeros(8, 3), torch.zeros(8))] * EMPTY_STEPS, batch_size=None)
        support.trainer(profiler=profiler).fit(model, batches)
        result = {"step_s": (model.starts[-1] - model.starts[0]) / (EMPTY_STEPS - 1)}
    else:
        (planted.CAUSES | planted.HEALTHY)[name].job(folder).fit(profiler=profiler)
        result = {action: sum(times) for action, times in profiler.recorded_durations.items()} if profiler else {}
    (folder / "job.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
