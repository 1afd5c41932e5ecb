import torch
from torch import nn

from lightning_dataperf import StageReport, profile_stages
from lightning_dataperf.stages.rows import Op, StageRow


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.blocks = nn.ModuleList([nn.Conv2d(8, 8, 1), nn.Sequential(nn.Dropout(), nn.Tanh())])
        self.head = nn.Linear(16, 5)

    def forward(self, frames):
        features = self.stem(frames)
        for block in self.blocks:
            features = block(features)
        return self.head(features.sin())


STAGES = ["stem", "blocks.0", "blocks.1", "head", "(outside)"]


def frames(seed=0, batch=2):
    return torch.randn(batch, 3, 16, 16, generator=torch.Generator().manual_seed(seed))


def profile(model=None, given=None, *args, **options):
    model, given = Detector() if model is None else model, frames() if given is None else given
    return profile_stages(model, given, *args, **{"warmup": 0, "passes": 2, **options})


def calls(rows):
    """Each stage's ops, and how often each runs in a pass."""
    found = {row.stage: {} for row in rows}
    for row in rows:
        for op in row.ops:
            if op.calls:
                name = op.op.removeprefix("aten::")
                found[row.stage][name] = found[row.stage].get(name, 0) + op.calls
    return found


def scripted(stages, spread=0.0, batch_size=1, **more):
    """`stages` is {stage: {op: milliseconds}}. The passes' interquartile range is `spread` of their median."""
    rows = []
    for stage, ops in stages.items():
        passes_s = [sum(ops.values()) / 1e3 * (1 + spread * step / 2) for step in (-2, -1, 0, 1, 2)]
        rows.append(
            StageRow(stage, batch_size, [Op(op, op == "conv", "", "", 1, ms / 1e3) for op, ms in ops.items()], passes_s)
        )
    return StageReport(rows, **more)
