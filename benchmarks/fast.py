"""FastLoading beneath unedited recipes. Prints a table, and exits with 1 if a target is missed.

Each figure is the CPU time of a sample through a whole loader: the main process and two persistent workers, with no
step. The pictures are distinct JPEGs of about 500x375 and 78 KB. Each setting runs in a process of its own, and the
hashes of its first two epochs must be the stock loader's. Later epochs are timed, and a ratio is the median round.
"""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

os.environ.update(YOLO_OFFLINE="1", YOLO_VERBOSE="false", NO_ALBUMENTATIONS_UPDATE="1")
os.environ.update(LIGHTLY_DID_VERSION_CHECK="True")

import fast_peers
import fast_recipes
import fast_whole_run
import lightning.pytorch as pl
from harness import apart, case_parser, mark, parse_options, print_table

from lightning_dataperf import DecodeCache, FastLoading
from lightning_dataperf.cli.photographs import EVERYDAY_SIDE, write_everyday_pictures

NEVER_SLOWER = 0.97
"""Two runs of the stock loader differ by this much."""


@dataclass
class Case:
    title: str
    target: float = NEVER_SLOWER
    cached_target: float = NEVER_SLOWER
    side: int = EVERYDAY_SIDE
    count: int = 512


CASES = {
    "crop": Case("`RandomResizedCrop`, flip, `ToTensor`, `Normalize`", 2.3, 5),
    "jitter": Case("The same with `ColorJitter` and `RandomGrayscale`", 2.3, 3.5),
    "dino": Case("DINO's multi-crop", 2.3, 3.5, count=128),
    "timm": Case("timm's RandAugment", 2, 3.3),
    "v2": Case("torchvision v2, on Pillow pictures", 1.8, 3),
    "mosaic": Case("YOLO's mosaic", count=128),
    "albumentations": Case("Albumentations"),
    "tiny": Case("32×24 JPEGs, `RandomCrop`", side=32, count=2048),
    # The kernels were not tuned to these.
    "validation": Case("`Resize(256)`, `CenterCrop`"),
    "large": Case("1600×1200 JPEGs, `RandomResizedCrop(384)`", side=1600, count=128),
    "small": Case("160×120 JPEGs, `RandomResizedCrop(64)`, `ColorJitter`", side=160, count=1024),
    "trivial": Case("v2's `TrivialAugmentWide`"),
    "simclr": Case("lightly's SimCLR, at 160 pixels", count=256),
}
PEERS = {
    "DALI": fast_peers.dali,
    "TurboLoader": fast_peers.turboloader,
    "TurboLoader, shrunk beforehand": lambda folder: fast_peers.turboloader(folder, shrunk=True),
}


def pictures(folder, side, count):
    if not (data := folder / f"{count}-at-{side}").exists():
        (data / "images").mkdir(parents=True)
        write_everyday_pictures(data / "images", count, side)
    shutil.rmtree(data / "labels", ignore_errors=True)  # YOLO's, which `ImageFolder` would take for a class.
    return data


def parts(fast, cache):
    return [FastLoading()] * fast + ([DecodeCache(cache)] if cache else [])


def through_block(name, data, fast, cache):
    def run(figures):
        with contextlib.ExitStack() as stack:
            for each in parts(fast, cache):
                stack.enter_context(each)
            return figures()

    return fast_recipes.measure(name, data, run)


def through_callback(name, data, fast, cache):
    """The loader runs within one step of a Trainer, whose own time for a step is no part of loading."""

    def run(figures):
        found, model = [], pl.LightningModule()
        model.test_step = lambda *_: found.append(figures())
        options = {"logger": False, "enable_progress_bar": False, "inference_mode": False}
        pl.Trainer(accelerator="cpu", callbacks=parts(fast, cache), **options).test(model, [0], verbose=False)
        return found[0]

    return fast_recipes.measure(name, data, run)


def through_command(name, data, fast, cache):
    """Its figures include the command's own measuring."""
    flags = ["--fast", "--dirpath", data.with_name("reports"), *(["--cache", "--cache-dir", cache] if cache else [])]
    command = [*fast_whole_run.DATAPERF_RUN, *flags] if fast else [sys.executable]
    done = subprocess.run([*command, fast_recipes.__file__, name, data], check=True, capture_output=True)
    return json.loads(done.stdout.splitlines()[-1])


ROUTES = {"block": through_block, "callback": through_callback, "command": through_command}


def peer_s(name, data):
    return PEERS[name](data)


def one_round(name, data, options):
    """Seconds a sample: stock, fast, fast and cached, and then each peer."""
    shutil.rmtree(cache := data.with_name("cache"), ignore_errors=True)
    sides = ((False, None), (True, None), (True, cache))
    seconds, hashes = zip(*(apart(ROUTES[options.through], name, data, *side) for side in sides), strict=True)
    shutil.rmtree(cache, ignore_errors=True)
    if len(set(hashes)) > 1:
        raise AssertionError(f"{name}: the batches differ from the stock loader's: {hashes}")
    return [*seconds, *(apart(peer_s, peer, data) for peer in PEERS if name == "crop" and not options.no_peers)]


def rows_of(name, folder, options):
    case = CASES[name]
    data = apart(pictures, folder, case.side, case.count)
    columns = list(zip(*(one_round(name, data, options) for _ in range(options.repeats)), strict=True))

    def row(title, theirs, targets):
        cells, met = [title, f"{statistics.median(theirs) * 1e3:.3g} ms"], True
        for ours, target in zip(columns[1:3], targets, strict=True):
            gain = statistics.median(other / own for other, own in zip(theirs, ours, strict=True))
            met &= (reached := target is None or gain >= target)
            cells += [f"{statistics.median(ours) * 1e3:.3g} ms, {gain:.2f}×{mark(reached)}"]
            cells += ["" if target is None else f"{target}×"]
        return cells, met

    yield row(case.title, columns[0], (case.target, case.cached_target))
    for peer, theirs in zip(PEERS, columns[3:], strict=False):
        yield row(f"Against {peer}", theirs, (None, None) if "shrunk" in peer else (1, 2))


def main():
    parser = case_parser(__doc__, [*CASES, "yolo"])
    parser.add_argument("--through", choices=ROUTES, default="block", help="how it is turned on (default: block)")
    options = parse_options(parser)
    with tempfile.TemporaryDirectory() as scratch:
        folder, met = (options.folder or Path(scratch)).absolute(), True
        os.environ["YOLO_CONFIG_DIR"] = scratch
        if names := [name for name in options.only if name in CASES]:
            header = ["CPU time a sample", "Stock", "`--fast`", "Target", "`--fast --cache`, later epochs", "Target"]
            met &= print_table(header, (row for name in names for row in rows_of(name, folder, options)))
        if "yolo" in options.only:
            data = apart(pictures, folder, EVERYDAY_SIDE, 512)
            met &= print_table(fast_whole_run.HEADER, fast_whole_run.rows(data / "images", Path(scratch)))
        return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
