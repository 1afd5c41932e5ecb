"""Unedited loops under `dataperf run --tune`, an in-memory table, and resuming. Exits with 1 if a target is missed.

A loop starts from `num_workers=0`. A sample sleeps for 5 ms, a batch has 8, and a step takes 10 ms. The peer is the
same script with the best of {2, 4, 6, 8, 12, 16} persistent workers.

The table has a million rows of 32 floats, in shuffled batches of 4,096. The time is that of `fit` for two epochs of a
linear model, against the best of {0, 2, 4} persistent workers.

The resume is at batch 10,000 of a million shuffled, randomly augmented samples, with two workers. Ours is
`ExactResume` with `WorkerTuner`, and the time is from the call to `fit` to the first step.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import accelerate  # noqa: F401  Imported once, for all the forked runs.
import lightning as L
import slow_storage_script
import timm.data  # noqa: F401
import torch
from harness import apart, mark, print_table
from torch.utils.data import DataLoader, Dataset, random_split
from torchdata.stateful_dataloader import StatefulDataLoader
from workloads import quiet_trainer, table

from lightning_dataperf import ExactResume, WorkerTuner

SCRIPT, DATAPERF = slow_storage_script.__file__, Path(sys.executable).with_name("dataperf")
ROWS, RESUME_AT = 1_000_000, 10_000


def stock_rates(kind, workers, seconds):
    return slow_storage_script.rates(slow_storage_script.make_loader(kind, workers), seconds)


def tuned_rates(kind, seconds, folder):
    command = [DATAPERF, "run", "--tune", SCRIPT, kind, "0", str(seconds)]
    rates = json.loads(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)
    newest = max(folder.glob("dataperf*.json"), key=lambda path: path.stat().st_mtime)
    return rates | {"workers": json.loads(newest.read_text())["decisions"][-1]["workers"]}


def median(runs, figure):
    return statistics.median(run[figure] for run in runs)


def loop_row(kind, options, folder):
    screened = {workers: apart(stock_rates, kind, workers, 2)["steady"] for workers in (2, 4, 6, 8, 12, 16)}
    best, stock, ours = max(screened, key=screened.get), [], []
    for _ in range(options.repeats):
        stock.append(apart(stock_rates, kind, best, options.seconds))
        ours.append(tuned_rates(kind, options.seconds, folder))
    steady, whole = (median(ours, figure) / median(stock, figure) for figure in ("steady", "whole"))
    cells = [kind, str(best), f"{median(stock, 'steady'):.1f}", f"{steady:.2f}×{mark(steady >= 0.95)}", f"{whole:.2f}×"]
    return [*cells, f"{median(ours, 'workers'):g}"], steady >= 0.95


class Linear(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.first_step_at = torch.nn.Linear(32, 1), None

    def training_step(self, batch, batch_index):
        self.first_step_at = self.first_step_at or time.perf_counter()
        return self.layer(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


def table_seconds(split, workers, tuned):
    """Two epochs, from the call to `fit`."""
    dataset = table(ROWS * 5 // 4 if split else ROWS, 32)
    dataset = random_split(dataset, [0.8, 0.2])[0] if split else dataset
    loader = DataLoader(dataset, 4096, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    trainer, began = quiet_trainer(max_epochs=2, callbacks=[WorkerTuner()] if tuned else []), time.perf_counter()
    trainer.fit(Linear(), loader)
    return time.perf_counter() - began


def table_row(split, repeats):
    stock = {workers: apart(table_seconds, split, workers, False) for workers in (0, 2, 4)}
    best = min(stock, key=stock.get)
    ours = statistics.median(apart(table_seconds, split, 0, True) for _ in range(repeats))
    ratio, name = stock[best] / ours, "Under `random_split`" if split else "`TensorDataset`"
    return [name, str(best), f"{stock[best]:.1f} s", f"{ours:.1f} s", f"{ratio:.1f}×{mark(ratio >= 5)}"], ratio >= 5


class Noisy(Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return torch.rand(32), index


def first_step_seconds(side, checkpoint, resumes, steps):
    """From the call to `fit`. Stopping at `steps`, a fresh run saves `checkpoint` if it is not there."""
    kind, callbacks = (DataLoader, [ExactResume(), WorkerTuner()]) if side == "ours" else (StatefulDataLoader, [])
    saves = not checkpoint.exists()
    if saves:
        callbacks.append(L.pytorch.callbacks.ModelCheckpoint(checkpoint.parent, side, every_n_train_steps=steps))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(accelerator="cpu", max_steps=steps, callbacks=callbacks, enable_checkpointing=saves, **quiet)
    model, loader, began = Linear(), kind(Noisy(), 32, shuffle=True, num_workers=2), time.perf_counter()
    trainer.fit(model, loader, ckpt_path=checkpoint if resumes else None)
    return model.first_step_at - began


def resume_row(side, repeats, folder):
    checkpoint = folder / f"{side}.ckpt"
    apart(first_step_seconds, side, checkpoint, False, RESUME_AT)
    fresh, resumed = (
        statistics.median(apart(first_step_seconds, side, checkpoint, resumes, steps) for _ in range(repeats))
        for resumes, steps in ((False, 1), (True, RESUME_AT + 1))
    )
    met, name = side != "ours" or resumed - fresh < 1, "Ours" if side == "ours" else "`StatefulDataLoader`"
    size = f"{checkpoint.stat().st_size / 1000:.0f} KB"
    return [name, f"{fresh:.2f} s", f"{resumed:.2f} s", f"{resumed - fresh:+.2f} s{mark(met)}", size], met


def main():
    parser, parts = argparse.ArgumentParser(description=__doc__), ["loops", "table", "resume"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seconds", type=float, default=10, help="length of each measured loop (default: 10)")
    parser.add_argument("--repeats", type=int, default=3, help="measured runs of each setting (default: 3)")
    options, met = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if "loops" in options.only:
            header = ["Loop", "Best `num_workers`", "Its steps/s", "Steady", "Whole run", "Workers chosen"]
            met &= print_table(header, (loop_row(kind, options, folder) for kind in ("plain", "accelerate", "timm")))
        if "table" in options.only:
            header = ["A million rows", "Best `num_workers`", "Its time", "Ours", "Result"]
            met &= print_table(header, (table_row(split, options.repeats) for split in (False, True)))
        if "resume" in options.only:
            header = ["To the first step", "Fresh", "Resumed", "Difference", "Checkpoint"]
            met &= print_table(header, (resume_row(side, options.repeats, folder) for side in ("ours", "stateful")))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
