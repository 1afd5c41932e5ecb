"""Real encoded pictures, and a way to take the machine's speed out of the cache's decisions."""

import io
import shutil
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image
from torch.utils.data import Dataset

from lightning_dataperf import DecodeCache
from lightning_dataperf.cache.decoders import keys
from lightning_dataperf.cache.decoders.payoff import Payoff
from tests.support import ROOT

SIZE = (400, 300)
WHOLE_BYTES = 4 * SIZE[0] * SIZE[1]


def everything_pays(set_attribute=setattr):
    set_attribute(Payoff, "gain_of_storing", lambda *arguments: 1.0)
    for name in ("worth_looking_up", "worth_reading_from_disk", "may_write"):
        set_attribute(Payoff, name, lambda *arguments: True)


def picture(number, size=SIZE, mode="RGB"):
    return Image.fromarray(np.random.default_rng(number).integers(0, 256, (*size[::-1], 3), np.uint8)).convert(mode)


def encoded(image, file_format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def write(count, first=0, size=SIZE, suffix=".jpg"):
    paths = [str(Path(f"{number}{suffix}").resolve()) for number in range(first, first + count)]
    for number, path in enumerate(paths, first):
        picture(number, size).save(path)
    return paths


def opened(path):
    """As torchvision's `ImageFolder` opens a file."""
    with open(path, "rb") as file:
        return Image.open(file).convert("RGB")


def pixels(paths):
    return [opened(path).tobytes() for path in paths]


def job(paths, epochs=1, read=pixels, **options):
    """The stats of a job that reads these files, each of which must come out right."""
    expected = read(paths)
    with DecodeCache("cache", **options) as cache:
        for _ in range(epochs):
            assert read(paths) == expected
    return cache.stats()


def counts(stats):
    return stats.hits, stats.misses


def entries():
    return sorted(Path("cache").glob("decoded-v1/??/*"))


def unpack_release_0_5_0(set_attribute=setattr):
    """A cache, and the files that it was made from. Its keys leave out the settings, which hold libraries' versions."""
    shutil.unpack_archive(ROOT / "tests/stored/decoded-0.5.0.tar.gz")
    set_attribute(keys, "_start", lambda settings: xxhash.xxh3_128())


class Crops(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.array(opened(self.paths[index]).crop((index, 0, index + 8, 8)))


def start_worker(number):
    """A spawned worker has none of the test's patches."""
    everything_pays()
