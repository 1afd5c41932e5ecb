"""TorchIO's `Queue`, which makes the iterator of a loader of its own before the loop's."""

import random
import sys
from pathlib import Path

import torch
import torchio

random.seed(0)
torch.manual_seed(0)
paths = sorted(Path(sys.argv[1], "volumes/distinct").iterdir())[:12]
subjects = torchio.SubjectsDataset([torchio.Subject(image=torchio.ScalarImage(path)) for path in paths])
loader = torchio.SubjectsLoader(torchio.Queue(subjects, 8, 2, torchio.UniformSampler(8)), batch_size=4)
seen = [batch["image"]["data"].sum().item() for _ in range(2) for batch in loader]
Path("seen.txt").write_text(repr(seen))
