"""Rank 1 waits for data, and rank 0 only for rank 1. Each writes the step time that its policy was told."""

import json
from pathlib import Path

from torch.utils.data import DataLoader

from lightning_dataperf import WorkerTuner
from lightning_dataperf.loader.tuning.policy import Policy
from lightning_dataperf.measure.load_cost import LoadCost
from tests import support


class Scripted(Policy):
    def observe(self, seen):
        wait_s, step_s = (0.9, 0.1) if trainer.global_rank else (0.0, 1.0)
        return super().observe(seen._replace(wait_s=wait_s, load=LoadCost(0, 0.35), step_s=step_s, step_cpu_s=0))


support.use_policy(Scripted)
trainer = support.trainer(tuner := WorkerTuner(), devices=2, strategy="ddp")
trainer.fit(support.Net(), DataLoader(support.Features(80)))
Path(f"rank{trainer.global_rank}.json").write_text(
    json.dumps([[each.workers, each.reason] for each in tuner.decisions])
)
