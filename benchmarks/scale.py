"""Each job at one size and at ten times that size: its time and its peak memory."""

import shutil

import speech
import torch
import video
from harness import Meter, apart, mark
from monitor import Empty
from torch.utils.data import DataLoader
from workloads import quiet_trainer

from lightning_dataperf import AutoPinMemory, CachedDataset, DataTimeMonitor, TunedLoader, WorkerTuner, profile_stages

MOST_GROWTH = 12  # Ten, and a fifth for noise.


class Still(Empty):
    def training_step(self, batch, batch_index):
        pass


class Rows:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((64,), index)


# Each prepares its input, and returns what is measured.


def training(folder, steps):
    trainer = quiet_trainer(max_epochs=1, callbacks=[DataTimeMonitor(folder), WorkerTuner(), AutoPinMemory()])
    return lambda: trainer.fit(Still(), DataLoader(Rows(steps)))


def first_batch(folder, rows):
    loader = DataLoader([(f"photos/{row}.jpg", row % 10) for row in range(rows)], 8, shuffle=True)
    return lambda: next(iter(TunedLoader(loader)))


def caching(folder, samples):
    return lambda: CachedDataset(Rows(samples), key=1, cache_dir=folder / "index").warm(workers=0, progress=False)


def indexing_speech(folder, cuts):
    if not (path := folder / f"cuts-{cuts}.jsonl.gz").exists():
        apart(speech.write_manifest, folder, cuts)
    return lambda: next(iter(speech.module(path).train_dataloader()))


def indexing_video(folder, files):
    listed = apart(video.write_set, folder, "short", files)
    shutil.rmtree(listed.parent / "index", ignore_errors=True)
    return lambda: next(video.ours(listed, True))


def listing_video(folder, rows):
    listed = apart(video.write_set, folder, "short", 100)
    apart(listed.write_text, listed.read_text() * (rows // 100))
    return lambda: next(video.ours(listed, True))


def profiling(folder, stages):
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(stages)))
    return lambda: profile_stages(model, torch.ones(1, 16))


JOBS = [
    ("Training steps, with three callbacks", training, 5000),
    ("Rows of a list, to a tuned loader's first batch", first_batch, 200_000),
    ("Small samples cached", caching, 5000),
    ("Cuts, to the first batch from a cold index", indexing_speech, 200_000),
    ("Videos, to the first batch from a cold index", indexing_video, 1000),
    ("Rows of a video list, to the first batch", listing_video, 100_000),
    ("Stages profiled", profiling, 30),
]


def measure(job, folder, size):
    shutil.rmtree(folder / "index", ignore_errors=True)
    work, meter = job(folder, size), Meter()
    work()
    return meter.seconds(), meter.peak_bytes() / 2**20


def rows(folder, repeats):
    for title, job, size in JOBS:
        runs = torch.tensor([[apart(measure, job, folder, size * by) for by in (1, 10)] for _ in range(repeats)])
        cells, met = [title, f"{size:,}"], True
        for (small, large), unit in zip(runs.amin(0).T.tolist(), ("s", "MB"), strict=True):
            met &= (linear := large / small <= MOST_GROWTH)
            cells.append(f"{small:.3g} to {large:.3g} {unit} ({large / small:.1f}×){mark(linear)}")
        yield cells, met
