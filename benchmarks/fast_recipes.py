"""The unedited recipes that `fast.py` measures, and the CPU time of a sample through each one's whole loader.

As a script, it prints one recipe's figures, so that it can run under `dataperf run`.
"""

import json
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import xxhash
from PIL import ImageFilter, ImageOps
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

WORKERS, BATCH_SIZE = os.cpu_count(), 64
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BICUBIC = v1.InterpolationMode.BICUBIC
_TIMED_S, _PAGE_BYTES = 0.7, 4096


def loader_of(dataset, batch_size=BATCH_SIZE, **options):
    return DataLoader(dataset, batch_size, shuffle=True, num_workers=WORKERS, persistent_workers=True, **options)


def normalized(*steps):
    return v1.Compose([*steps, v1.ToTensor(), v1.Normalize(MEAN, STD)])


def cropped(folder, *steps, side=224):
    return loader_of(ImageFolder(folder, normalized(v1.RandomResizedCrop(side), v1.RandomHorizontalFlip(), *steps)))


def jittered(folder):
    return cropped(folder, v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8), v1.RandomGrayscale(0.2))


def dino(folder):
    """Two views of 224 pixels and eight of 96, with the paper's settings."""

    def view(side, scale, blur, solarize=0.0):
        return normalized(
            v1.RandomResizedCrop(side, scale, interpolation=BICUBIC),
            v1.RandomHorizontalFlip(),
            v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            v1.RandomGrayscale(0.2),
            lambda x: x.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2))) if random.random() < blur else x,
            lambda x: ImageOps.solarize(x) if random.random() < solarize else x,
        )

    views = [view(224, (0.4, 1), 1.0), view(224, (0.4, 1), 0.1, 0.2), *[view(96, (0.05, 0.4), 0.5)] * 8]
    return loader_of(ImageFolder(folder, lambda picture: [each(picture) for each in views]), 32)


def timm_randaugment(folder):
    """timm's own loader, as far as its prefetcher, which turns the bytes into floats on the GPU."""
    import timm.data

    options = {"is_training": True, "auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic"}
    options |= {"num_workers": WORKERS, "persistent_workers": True, "device": torch.device("cpu")}
    return timm.data.create_loader(timm.data.create_dataset("", str(folder)), 224, BATCH_SIZE, **options).loader


def version_2(folder, *steps):
    ending = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *steps, *ending])
    return loader_of(ImageFolder(folder, transform))


def mosaic(folder):
    from ultralytics.data import YOLODataset

    (labels := folder / "labels").mkdir(exist_ok=True)
    for path in (folder / "images").glob("*.jpg"):
        (labels / f"{path.stem}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    dataset = YOLODataset(str(folder / "images"), imgsz=640, data={"names": {0: "thing"}})
    return loader_of(dataset, 16, collate_fn=dataset.collate_fn)


def albumented(folder):
    import albumentations as a
    import cv2

    cv2.setNumThreads(0)
    steps = [a.RandomResizedCrop((224, 224)), a.HorizontalFlip(), a.ColorJitter(), a.Normalize(), a.ToTensorV2()]
    pipeline = a.Compose(steps, seed=0)

    def read(path):
        return cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)

    return loader_of(ImageFolder(folder, lambda picture: pipeline(image=picture)["image"], loader=read))


def simclr(folder):
    from lightly.transforms import SimCLRTransform

    return loader_of(ImageFolder(folder, SimCLRTransform(input_size=160)))


RECIPES = {
    "crop": cropped,
    "jitter": jittered,
    "dino": dino,
    "timm": timm_randaugment,
    "v2": version_2,
    "mosaic": mosaic,
    "albumentations": albumented,
    "tiny": lambda folder: loader_of(ImageFolder(folder, normalized(v1.RandomCrop(28, 4), v1.RandomHorizontalFlip()))),
    "validation": lambda folder: loader_of(ImageFolder(folder, normalized(v1.Resize(256), v1.CenterCrop(224)))),
    "large": lambda folder: cropped(folder, side=384),
    "small": lambda folder: cropped(folder, v1.ColorJitter(0.4, 0.4, 0.4), side=64),
    "trivial": lambda folder: version_2(folder, v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)),
    "simclr": simclr,
}


def cpu_s():
    """Of this process and all its descendants."""
    others = (child.cpu_times() for child in psutil.Process().children(recursive=True))
    return time.process_time() + sum(each.user + each.system for each in others)


def arrays_in(batch):
    parts = torch.utils._pytree.tree_leaves(batch)
    return [np.asarray(part) for part in parts if isinstance(part, (torch.Tensor, np.ndarray))]


def touch(batch):
    """Reads from each page, as a copy to the GPU would, so that no side is spared mapping its batches."""
    return sum(int(array.ravel("K").view(np.uint8)[::_PAGE_BYTES].sum()) for array in arrays_in(batch))


def cpu_s_a_sample(epoch, samples):
    began, began_cpu_s, epochs = time.perf_counter(), cpu_s(), 0
    while time.perf_counter() - began < _TIMED_S:
        epoch()
        epochs += 1
    return (cpu_s() - began_cpu_s) / (epochs * samples)


def measure(recipe, folder, run=None):
    """A later epoch's CPU time a sample, and the first two epochs' hash. `run` is given the function that measures."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0), torch.set_num_threads(1)
    loader, digest = RECIPES[recipe](Path(folder)), xxhash.xxh3_64()

    def figures():
        torch.manual_seed(0)
        for batch in (batch for _ in range(2) for batch in loader):
            for array in arrays_in(batch):
                digest.update(np.ascontiguousarray(array))
        return cpu_s_a_sample(lambda: sum(map(touch, loader)), len(loader.dataset)), digest.hexdigest()

    return run(figures) if run else figures()


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
