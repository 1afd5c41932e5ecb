"""BasicSR's own `train.py`, from its start to its exit, with and without `dataperf run --tune --cache`.

It runs 20 epochs of 64 PNG pairs (720p and 360p), in batches of 8 with persistent workers. The network is so small
that a CPU steps about as quickly as an accelerator would. The stock run has the better of 2 and 4 workers.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import decoding_datasets as datasets
from harness import print_table

PAIRS, EPOCHS, REPEATS = 64, 20, 2
WORKERS = (os.cpu_count(), 2 * os.cpu_count())
DATAPERF = Path(sys.executable).with_name("dataperf")


def options(workers):
    """A network so small that a CPU steps as quickly as an accelerator would."""
    data = {"name": "pairs", "type": "PairedImageDataset", "dataroot_gt": "sharp", "dataroot_lq": "blurred"}
    data |= {"io_backend": {"type": "disk"}, "gt_size": 64, "use_hflip": True, "use_rot": True}
    data |= {"num_worker_per_gpu": workers, "batch_size_per_gpu": datasets.BATCH_SIZE, "persistent_workers": True}
    steps = EPOCHS * PAIRS // datasets.BATCH_SIZE
    train = {"optim_g": {"type": "Adam", "lr": 0.001}, "scheduler": {"type": "MultiStepLR", "milestones": [steps]}}
    return {
        **{"name": "benchmark", "model_type": "SRModel", "scale": 2, "num_gpu": 0, "manual_seed": 0},
        "datasets": {"train": data},
        "network_g": {"type": "MSRResNet", "num_feat": 4, "num_block": 1, "upscale": 2},
        "path": {"experiments_root": "experiments"},
        "train": train | {"total_iter": steps, "pixel_opt": {"type": "L1Loss"}},
        "logger": {"print_freq": steps, "save_checkpoint_freq": 2 * steps, "use_tb_logger": False},
    }


def seconds(folder, launcher, workers):
    (folder / "options.yml").write_text(json.dumps(options(workers)))
    shutil.rmtree(folder / "experiments", ignore_errors=True)
    began = time.perf_counter()
    command = [*launcher, "-m", "basicsr.train", "-opt", "options.yml"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return time.perf_counter() - began


def rows(folder):
    datasets.write(folder / "sharp", (1280, 720), ".png", PAIRS)
    datasets.write(folder / "blurred", (640, 360), ".png", PAIRS)
    ours, runs = [DATAPERF, "run", "--tune", "--cache", "--cache-dir", "cache"], []
    for _ in range(REPEATS):
        shutil.rmtree(folder / "cache", ignore_errors=True)
        stock = min(seconds(folder, [sys.executable], workers) for workers in WORKERS)
        runs.append([stock, seconds(folder, ours, WORKERS[0]), seconds(folder, ours, WORKERS[0])])
    times = list(map(statistics.median, zip(*runs, strict=True)))
    titles = ("`python`, at its best worker count", "`dataperf run --tune --cache`, empty cache", "The same, run again")
    for title, taken in zip(titles, times, strict=True):
        yield [title, f"{taken:.1f} s", f"{times[0] / taken:.1f}×"], True


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print_table(["`-m basicsr.train` under", "Whole run", "Speed-up"], rows(Path(scratch)))
