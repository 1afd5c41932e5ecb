"""Remote workers on a real Ray cluster, beside no cluster and beside Ray Data. It exits with 1 if a target is missed.

One core stands for each machine: the job and the head have the first, and the other node has the second.

A plain loop has a 5 ms step and batches of 8, or 32 for JPEGs. Rates are taken once any remote workers have started.
"""

import argparse
import logging
import os
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
import torch
from harness import apart, mark, print_table
from torch.utils.data import DataLoader, Dataset

from lightning_dataperf import TunedLoader
from lightning_dataperf.cli.photographs import write_everyday_pictures
from tests import ray_cluster

HERE, THERE = ([core] for core in sorted(os.sched_getaffinity(0))[:2])
SAMPLE_S, STEP_S, BATCH_SIZE, LENGTH = 0.025, 0.005, 8, 100_000
WARM_UP_S, START_PATIENCE_S = 2.0, 90.0


def heavy_sample(index):
    end = time.thread_time() + SAMPLE_S
    while time.thread_time() < end:
        sum(range(200))
    return np.full((3, 224, 224), index, np.float32)


def sleeping_sample(index):
    time.sleep(SAMPLE_S)
    return np.full((3, 32, 32), index, np.float32)


class Samples(Dataset):
    """Each with the process that loaded it, which is negative on another node."""

    def __init__(self, load):
        self.load = load

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return self.load(index), -os.getpid() if b"NODE" in os.environb else os.getpid()


class EverydayJpegs:
    def __init__(self, paths):
        from torchvision import transforms

        steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        self.paths, self.transform = paths, transforms.Compose([*steps, transforms.Normalize(0.45, 0.22)])

    def __call__(self, index):
        from PIL import Image

        return self.transform(Image.open(self.paths[index % len(self.paths)]).convert("RGB"))


def rate(batches, seconds, remote_workers=0):
    """Samples a second once that many remote workers have delivered, and the time until then."""
    began, seen = time.perf_counter(), set()
    while len(seen) < remote_workers and time.perf_counter() < began + START_PATIENCE_S:
        seen |= {process for process in next(batches)[1].tolist() if process < 0}
        time.sleep(STEP_S)
    start_s = time.perf_counter() - began
    for length_s in (WARM_UP_S, seconds):
        began, samples = time.perf_counter(), 0
        while time.perf_counter() < began + length_s:
            samples += len(next(batches)[0])
            time.sleep(STEP_S)
    return samples / (time.perf_counter() - began), start_s


def ours(load, seconds, address=None, remote_workers=0, batch_size=BATCH_SIZE, **options):
    os.sched_setaffinity(0, HERE)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with TunedLoader(DataLoader(Samples(load), batch_size, shuffle=True), ray_address=address, **options) as loader:
        measured = rate(iter(loader), seconds, remote_workers)
        return *measured, max((each.remote_workers for each in loader.decisions), default=0)


def ray_data(seconds, address, rows_in_a_block):
    """The same work, rewritten. It keeps neither the order nor the seeds."""
    import ray

    def load(block):
        return {"picture": np.stack([heavy_sample(index) for index in block["id"]])}

    os.sched_setaffinity(0, HERE)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    ray.init(address, log_to_driver=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    length = int(4 * (WARM_UP_S + seconds) / SAMPLE_S)
    blocks = ray.data.range(length, override_num_blocks=length // rows_in_a_block)
    loaded = blocks.map_batches(load, batch_size=rows_in_a_block)
    batches = ((batch["picture"],) for batch in loaded.iter_torch_batches(batch_size=BATCH_SIZE))
    next(batches)
    return rate(batches, seconds)[0]


def row(job, result, against, target, note=""):
    met = result / against >= target
    return [job, f"{result:.1f}", f"{against:.1f}", f"{result / against:.2f}×{mark(met)}", f"{target:g}×", note], met


def heavy(cluster, seconds):
    cluster.add_node("there", 1, THERE)
    alone, (remote, start_s, _) = apart(ours, heavy_sample, seconds)[0], apart(ours, heavy_sample, seconds, "auto", 1)
    yield row("25 ms of CPU, against no cluster", remote, alone, 1.7, f"first remote batch after {start_s:.0f} s")
    cluster.add_node("here", 1, HERE)  # So that Ray Data has both cores too.
    peers = {f"tasks of {rows} rows": apart(ray_data, seconds, cluster.address, rows) for rows in (32, 128)}
    note = ", ".join(f"{name}: {result:.1f}" for name, result in peers.items())
    yield row("The same, against Ray Data's best", remote, max(peers.values()), 1.0, note)


def sleeping(cluster, seconds):
    cluster.add_node("there", 8, THERE)
    alone = apart(ours, sleeping_sample, seconds / 2, max_workers=1)[0]
    remote, start_s, _ = apart(ours, sleeping_sample, seconds, "auto", 8, max_workers=1)
    yield row("25 ms asleep, 1 + 8 workers against 1", remote, alone, 7, f"all 8 after {start_s:.0f} s")


def jpegs(cluster, seconds):
    cluster.add_node("there", 1, THERE)
    with tempfile.TemporaryDirectory() as folder:
        load = EverydayJpegs(write_everyday_pictures(Path(folder), 100))
        runs = [apart(ours, load, seconds, address, batch_size=32) for address in (None, "auto", "auto", None)]
    alone, remote = (statistics.fmean(runs[number][0] for number in pair) for pair in ((0, 3), (1, 2)))
    yield row("Everyday JPEGs", remote, alone, 0.97, f"asked for {max(run[2] for run in runs)} remote workers")


def silent(cluster, seconds):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        alone, trying = (apart(ours, heavy_sample, seconds, each)[0] for each in (None, address))
    yield row("25 ms of CPU, and a cluster that never answers", trying, alone, 0.97)


def rows(parts, seconds):
    for part in parts:
        with ray_cluster.running(HERE) as cluster:
            yield from part(cluster, seconds)


if __name__ == "__main__":
    known = {part.__name__: part for part in (heavy, sleeping, jpegs, silent)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=known, default=list(known))
    parser.add_argument("--seconds", type=float, default=10.0)
    chosen = parser.parse_args()
    header = ["Job", "Samples a second", "Against", "Ratio", "Target", "Note"]
    sys.exit(0 if print_table(header, rows(map(known.get, chosen.only), chosen.seconds)) else 1)
