"""DecodeCache beneath the libraries' own datasets. Prints a table, and exits with 1 if a target is missed.

A plain loop reads batches of 8 from two persistent workers, with no step. Epochs with and without the cache take
turns, their hashes must be equal, and a ratio is the median over those pairs. An epoch has 80 large pictures, 40
pairs, 160 small pictures or 800 tiny ones. YOLO is timed until all of its 80 pictures are loaded at 640 pixels. The 16
PNGs of 12 MP go through OpenCV in the order of mmagic's restoration pipelines.

MONAI is its `PersistentDataset`, with MONAI's transforms on `uint8`. DALI is its CPU pipeline on both cores, with the
decoders that skip what a crop leaves out.
"""

import contextlib
import itertools
import os
import shutil
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import decoding_datasets as datasets
import torch
import xxhash
from harness import apart, case_parser, mark, parse_options, print_table

from lightning_dataperf import DecodeCache
from lightning_dataperf.cli.photographs import CAMERA_SIZE

WORKERS = os.cpu_count()
"""For every side. With all of these datasets bound by the CPU, it is the best setting with no cache."""
FIRST_EPOCH_TARGET = 1.25


@dataclass
class Case:
    title: str
    size: tuple[int, int]
    count: int
    transform: str | None
    """`None` for BasicSR's pairs."""
    target: float
    turns: int = 1
    """How many later epochs each side runs, in turn. A ratio near 1 needs many, since the machine's speed drifts."""
    share_cached: float | None = None
    peers: tuple[str, ...] = ()
    suffix: str = ".jpg"

    def files(self, folder):
        folder = folder / f"{self.size[0]}"
        for number, name in enumerate(("images",) if self.transform else ("sharp", "blurred")):
            datasets.write(folder / "data" / name, self.size, self.suffix, self.count, number * self.count)
        return folder / "data"

    def dataset(self, files):
        if self.transform == "flip in place":
            return datasets.FlippedInPlace(files)
        return datasets.image_folder(files, self.transform) if self.transform else datasets.pairs(files)


CASES = {
    "crop": Case("9 MP JPEGs, `RandomCrop`", CAMERA_SIZE, 80, "crop", 25, peers=("MONAI", "DALI")),
    "resize": Case("9 MP JPEGs, `Resize(256)` first", CAMERA_SIZE, 80, "resize", 30, peers=("MONAI", "DALI")),
    "pairs": Case("BasicSR, 720p PNG pairs", (1280, 720), 40, None, 5, suffix=".png"),
    "written": Case("12 MP PNGs, flipped in place, cropped", (4000, 3000), 16, "flip in place", 25, 2, suffix=".png"),
    "small": Case("500×375 JPEGs, `RandomResizedCrop`", (500, 375), 160, "resized crop", 1.1, 10, peers=("DALI",)),
    "tenth": Case("The same, with room for a tenth", (500, 375), 160, "resized crop", 0.97, 10, share_cached=0.1),
    "tiny": Case("32×32 JPEGs", (32, 32), 800, "flip", 0.97, 10),
}


def loader_of(dataset):
    options = {"num_workers": WORKERS, "persistent_workers": True, "generator": torch.Generator().manual_seed(0)}
    return torch.utils.data.DataLoader(dataset, datasets.BATCH_SIZE, shuffle=True, **options)


def epoch(loader):
    """Its seconds and its hash."""
    began, digest = time.perf_counter(), xxhash.xxh3_64()
    for batch in loader:
        for part in batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list) else [batch]:
            if torch.is_tensor(part):
                digest.update(part.numpy())
    return time.perf_counter() - began, digest.hexdigest()


def dali_epoch_s(case, files):
    pipeline, seconds = datasets.dali_pipeline(files, case.transform), []
    for _ in range(2):
        began = time.perf_counter()
        for _ in range(case.count // datasets.BATCH_SIZE):
            pipeline.run()
        seconds.append(time.perf_counter() - began)
    return seconds[-1]


def one_round(case, files, cache):
    """For each epoch, the seconds with no cache and with one that starts empty."""
    torch.set_num_threads(1), shutil.rmtree(cache, ignore_errors=True), os.sync()
    limit = case.share_cached and case.share_cached * case.count * 4 * case.size[0] * case.size[1]
    stock, ours = (loader_of(case.dataset(files)) for _ in range(2))
    runs = [epoch(stock)]  # Its workers start before the cache, and so have none of its patches.
    with DecodeCache(cache, limit):
        runs += [epoch(loader) for loader in (ours, *(stock, ours) * case.turns)]
    seconds, hashes = zip(*runs, strict=True)
    if hashes[::2] != hashes[1::2]:
        raise AssertionError(f"{case.title}: the cache changed the batches")
    return list(zip(seconds[::2], seconds[1::2], strict=True))


def monai_epoch_s(case, files, cache):
    loader = loader_of(datasets.persistent_dataset(files, case.transform, cache))
    seconds = [epoch(loader)[0] for _ in range(3)]
    shutil.rmtree(cache)
    return min(seconds)


def peers_s(case, files, cache):
    if "MONAI" in case.peers:
        yield "MONAI", apart(monai_epoch_s, case, files, cache.with_name("monai"))
    if "DALI" in case.peers:
        yield "DALI", apart(dali_epoch_s, case, files)


def row(title, firsts, laters, target, peers):
    """`firsts` and `laters` are pairs of seconds, with no cache and with ours. A ratio is the median over the pairs."""
    gain = statistics.median(stock_s / ours_s for stock_s, ours_s in laters)
    first_ratio = statistics.median(ours_s / stock_s for stock_s, ours_s in firsts)
    stock_s, later_s = map(statistics.median, zip(*laters, strict=True))
    first = f"{first_ratio:.2f}×{mark(first_ratio <= FIRST_EPOCH_TARGET)}"
    others = "; ".join(f"{name} {seconds / later_s:.2g}×" for name, seconds in peers)
    cells = [title, f"{stock_s:.3g} s", f"{later_s:.3g} s", f"{gain:.3g}×{mark(gain >= target)}", f"{target}×", first]
    return [*cells, others], gain >= target and first_ratio <= FIRST_EPOCH_TARGET


def case_row(case, folder, options):
    files = apart(case.files, folder)
    rounds = [apart(one_round, case, files, folder / "cache") for _ in range(options.repeats)]
    peers = [] if options.no_peers else list(peers_s(case, files, folder / "cache"))
    laters = [pair for pairs in rounds for pair in pairs[1:]]
    return row(case.title, [pairs[0] for pairs in rounds], laters, case.target, peers)


def yolo_start(images, mode, cache=None):
    """The seconds until every picture has been loaded once, and their hash."""
    with DecodeCache(cache) if cache else contextlib.nullcontext():
        began = time.perf_counter()
        dataset = datasets.yolo(images, mode)
        pictures = [dataset.load_image(index)[0] for index in range(len(dataset))]
        seconds = time.perf_counter() - began
    return seconds, xxhash.xxh3_64(b"".join(picture.tobytes() for picture in pictures)).hexdigest()


def yolo_rows(folder, options):
    os.environ.update(YOLO_OFFLINE="1", YOLO_CONFIG_DIR=str(folder), YOLO_VERBOSE="false")
    import ultralytics.data  # noqa: F401  Last, since it patches Pillow and OpenCV. And not within the timed start.

    images, cache, rounds = folder / "yolo/images", folder / "cache", []
    apart(datasets.write, images, CAMERA_SIZE, ".jpg", 80), datasets.label_for_yolo(images)
    apart(yolo_start, images, False)  # Its first start also checks the labels.
    for _ in range(options.repeats):
        shutil.rmtree(cache, ignore_errors=True), os.sync()
        runs = [apart(yolo_start, images, "ram"), apart(yolo_start, images, "ram", cache)]
        os.sync()
        seconds, hashes = zip(*runs, *(apart(yolo_start, images, "ram", cache) for _ in range(2)), strict=True)
        if len(set(hashes)) > 1:
            raise AssertionError("the cache changed YOLO's pictures")
        rounds.append(seconds)
    firsts, laters, thirds = ([(seconds[0], seconds[start]) for seconds in rounds] for start in (1, 2, 3))
    peers = []
    if not options.no_peers:
        peers = [('`cache="disk"`', min(apart(yolo_start, images, "disk")[0] for _ in range(3)))]
    yield row('Ultralytics\' `cache="ram"`, a second start', firsts, laters, 10, peers)
    yield row("The same, a third start", firsts, thirds, 10, [])


def main():
    options = parse_options(case_parser(__doc__, [*CASES, "yolo"]))
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        rows = (case_row(case, folder, options) for name, case in CASES.items() if name in options.only)
        rows = itertools.chain(rows, yolo_rows(folder, options) if "yolo" in options.only else ())
        header = ["Unedited dataset", "No cache", "Later epochs", "Gain", "Target", "First epoch's time"]
        return 0 if print_table([*header, "Peers' time over ours"], rows) else 1


if __name__ == "__main__":
    sys.exit(main())
