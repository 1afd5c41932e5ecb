"""The parts of `gpu_check.py`. `gpu_parts.py NAME` runs one, and writes its rows to `rows.json`.

They reach the device through `Gpu` and `compat.cuda` alone, so that the tests can run them on a simulated one.
"""

import gc
import json
import os
import sys
import time
import warnings
from pathlib import Path

import lightning as L
import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

from lightning_dataperf import AutoPinMemory, DataTimeMonitor, DecodeCache, FastLoading, WorkerTuner, profile_stages
from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.loader.pinning import Mode, Pinner
from lightning_dataperf.process import host
from lightning_dataperf.util.log import FallbackWarning

MIB = 1 << 20


class Gpu:
    """The first CUDA device."""

    accelerator, sleep = "cuda", staticmethod(time.sleep)

    def __init__(self):
        torch.cuda._sleep(1)
        self._cycles_per_s = 1e8 / seconds_on_device(lambda: torch.cuda._sleep(100_000_000))

    def work(self, seconds):
        torch.cuda._sleep(int(seconds * self._cycles_per_s))

    def traced(self, run):
        """When each kernel of `run` began and ended, in seconds, from the profiler's trace."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run()
        kernels = (event for event in profile.events() if event.device_type.name == "CUDA")
        return [(event.time_range.start / 1e6, event.time_range.end / 1e6) for event in kernels]

    def memory_bytes(self):
        return torch.cuda.memory_reserved()  # It includes blocks that wait for another stream.


def seconds_on_device(run):
    device = cuda_api.cuda()
    began = device.mark()
    run()
    (ended := device.mark()).synchronize()
    return began.elapsed_time(ended) / 1e3


def row(title, result, expected="", met=True):
    return [title, result, expected, "FAILED" if not met else "ok" if expected else "measured"]


def fit(gpu, model, loader, *callbacks, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    L.Trainer(accelerator=gpu.accelerator, devices=1, callbacks=list(callbacks), **quiet, **options).fit(model, loader)


class Stepping(L.LightningModule):
    def __init__(self, step):
        super().__init__()
        self.weight, self.step = torch.nn.Parameter(torch.zeros(1)), step

    def training_step(self, batch, batch_index):
        self.step(batch)
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Samples(Dataset):
    def __init__(self, length, sample):
        self.length, self.sample = length, sample

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index)


def idle_share(kernels, least_s):
    """Between the first and the last kernel that ran for `least_s`. Kernels on several streams may overlap."""
    steps = [kernel for kernel in kernels if kernel[1] - kernel[0] >= least_s]
    (first, _), last = min(steps), max(end for _, end in steps)
    busy_s, reached = 0.0, first
    for began, ended in sorted(kernels):
        busy_s += max(min(ended, last) - max(began, reached), 0.0)
        reached = max(reached, ended)
    return 1 - busy_s / (last - first)


def wait(gpu):
    def compare(title, load_s, step_s):
        monitor, model = DataTimeMonitor(), Stepping(lambda batch: gpu.work(step_s))
        # A batch of text needs no copy, which would make the host wait for the device.
        loader = DataLoader(Samples(80, lambda index: gpu.sleep(load_s) or str(index)))
        idle = idle_share(gpu.traced(lambda: fit(gpu, model, loader, monitor, max_epochs=1)), step_s / 2)
        reported = monitor.report().loops["train"].data_fraction
        result = f"{reported:.0%} reported, {idle:.0%} idle in the trace"
        return row(title, result, "within 10 points", abs(reported - idle) < 0.1)

    return [compare("Wait, 60 ms loads for 20 ms steps", 0.06, 0.02), compare("Wait, 10 ms for 40 ms", 0.01, 0.04)]


class Ready:
    """Batches that have all arrived, as from workers that keep up."""

    def __init__(self, batches):
        self.batches = batches[::-1]

    def peek(self):
        return self.batches[-1] if self.batches else None

    def __next__(self):
        return self.batches.pop()


def pinning(gpu, shape=(64, 3, 224, 224), steps=100):
    device, pool = cuda_api.cuda(), [torch.full(shape, float(number)) for number in range(4)]

    def timed(mode):
        pinner, corners = Pinner(device, lambda starts_pass: mode), []
        batches = pinner.over(Ready([pool[number % 4] for number in range(10 + steps)]))

        def run(count):
            for _ in range(count):
                batch = next(batches).to(device.device, non_blocking=True)
                corners.append(batch.flatten()[-1].clone())
                gpu.work(0.01)

        run(10)
        step_s = seconds_on_device(lambda: run(steps)) / steps
        pinner.close()
        right = torch.stack(corners).tolist() == [number % 4 for number in range(10 + steps)]
        title = f"A 10 ms step on {pool[0].nbytes / MIB:.0f} MiB, {mode.name.lower()}"
        return row(title, f"{step_s * 1e3:.1f} ms", "the right values", right)

    return list(map(timed, Mode))


class Forking(Dataset):
    """It changes in each epoch, so that workers are forked again. Each collects whatever garbage it has inherited."""

    epoch = 0

    def __init__(self, shape):
        self.shape = shape

    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index < 4:
            gc.collect()
        return {"image": torch.full(self.shape, float(self.epoch)), "worker": str(os.getpid())}


def memory(gpu, shape=(3, 512, 512), epochs=20):
    dataset, workers, sizes = Forking(shape), set(), []

    class Model(Stepping):
        def on_train_epoch_end(self):
            dataset.epoch += 1
            sizes.append((gpu.memory_bytes(), psutil.Process().memory_info().rss))

    model = Model(lambda batch: (workers.update(batch["worker"]), gpu.work(0.002)))
    loader = DataLoader(dataset, num_workers=2, multiprocessing_context="fork", pin_memory=True)
    fit(gpu, model, loader, DataTimeMonitor(), WorkerTuner(2, 2), AutoPinMemory(), max_epochs=epochs)
    on_device, on_host = (np.subtract(sizes[-1], sizes[epochs // 4]) / MIB).tolist()
    grown = f"device {on_device:+.0f} MiB, host {on_host:+.0f} MiB"
    return [
        row(
            f"Memory, from step {100 * (epochs // 4 + 1):,} to {100 * epochs:,}",
            grown,
            "under 64 and 200 MiB",
            on_device < 64 and on_host < 200,
        ),
        row("Workers forked meanwhile", str(len(workers)), f"{2 * epochs}, so none died", len(workers) == 2 * epochs),
    ]


def stages(gpu, shape=(32, 64, 112, 112)):
    """The second stage does three times the first's work. Events time the whole model with no profiler."""
    device = cuda_api.cuda().device
    convolutions = [torch.nn.Conv2d(shape[1], shape[1], 3, padding=1) for _ in range(4)]
    model = torch.nn.Sequential(convolutions[0], torch.nn.Sequential(*convolutions[1:])).to(device)
    report = profile_stages(model, torch.randn(shape, device=device))
    first_s, second_s, total_s = report.rows[0].time_s, report.rows[1].time_s, report.total.time_s
    whole = f"{total_s * 1e3:.2f} ms, against {report.unprofiled_s * 1e3:.2f} ms unprofiled"
    return [
        row(
            "Stages, three convolutions over one",
            f"{second_s / first_s:.2f}×",
            "2.5 to 3.5",
            2.5 < second_s / first_s < 3.5,
        ),
        row("Stages, their sum", whole, "within 25%", abs(total_s / report.unprofiled_s - 1) < 0.25),
    ]


def write_pictures(folder, count, size):
    """All differ, since the cache would count a copy as a hit."""
    from PIL import Image

    noise = np.random.default_rng(0)
    large = Image.fromarray(noise.integers(0, 256, (size[1] // 4, size[0] // 4, 3), np.uint8)).resize(
        tuple(np.add(size, count))
    )
    for number in range(count):
        (folder / str(number % 4)).mkdir(parents=True, exist_ok=True)
        large.crop((number, number, number + size[0], number + size[1])).save(folder / f"{number % 4}/{number}.jpg")


class Classifier(L.LightningModule):
    def __init__(self):
        import torchvision

        super().__init__()
        self.net, self.ends = torchvision.models.resnet50(), []

    def training_step(self, batch, batch_index):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_epoch_end(self):
        self.ends.append(cuda_api.settled_time(cuda_api.cuda()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


def resnet(gpu, pictures=256, size=(1600, 1200), batch_size=64, crop=224, steps=None):
    """Pictures a second in the second of two epochs. The stock loader has a persistent, pinned worker for each core."""
    from torchvision import datasets, transforms

    cores = max(min(int(host.Host().cores()), 32), 1)
    samples, folder = batch_size * (steps or min(5 * cores, 60)), Path("pictures").absolute()
    write_pictures(folder, pictures, size)
    augment = [transforms.RandomResizedCrop(crop), transforms.RandomHorizontalFlip(), transforms.ToTensor()]

    def rate(*callbacks, tuned=False):
        dataset, model = datasets.ImageFolder(folder, transforms.Compose(augment)), Classifier()
        settings = {} if tuned else {"num_workers": cores, "persistent_workers": True, "pin_memory": True}
        loader = DataLoader(dataset, batch_size, sampler=RandomSampler(dataset, num_samples=samples), **settings)
        fit(gpu, model, loader, *callbacks, max_epochs=2, precision="16-mixed" if gpu.accelerator == "cuda" else 32)
        return samples / (model.ends[1] - model.ends[0])

    stock = rate()
    others = {
        "with `--fast`": rate(FastLoading()),
        "with `--fast --cache`": rate(FastLoading(), DecodeCache("fast-cache")),
        "tuned from 0 workers": rate(WorkerTuner(), AutoPinMemory(), tuned=True),
        "tuned and cached": rate(WorkerTuner(), AutoPinMemory(), DecodeCache("cache"), tuned=True),
    }
    return [
        row(f"ResNet-50 on {size[0]}×{size[1]} JPEGs, stock with {cores} workers", f"{stock:.0f} pictures/s"),
        *(
            row(f"The same, {title}", f"{ours:.0f} ({ours / stock:.2f}×)", "0.9× or more", ours >= 0.9 * stock)
            for title, ours in others.items()
        ),
    ]


if __name__ == "__main__":
    warnings.simplefilter("always", FallbackWarning)
    with warnings.catch_warnings(record=True) as caught:
        rows = globals()[sys.argv[1]](Gpu())
    fallbacks = (str(each.message) for each in caught if each.category is FallbackWarning)
    Path("rows.json").write_text(json.dumps(rows + [row("A fallback", text, "none", False) for text in fallbacks]))
