"""Each feature through each interface, on a small and a large input, against the same script with none.

The script is an `ImageFolder` with a random crop, two workers that start in each epoch, and a step of 5 ms. The small
input is 4,000 PNGs of 64x64, and the large one 48 JPEGs of 2592x1944. A cell has the speed-up of the last three epochs,
and then the change in the time from launch to the end of the first. It needs the library tier's environment.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import case_parser, parse_options, print_table
from PIL import Image

JOB = str(Path(__file__).with_name("interfaces_job.py"))
INPUTS = {"small": (4000, (64, 64), "png"), "large": (48, (2592, 1944), "jpg")}
FLAGS = {"measure": [], "fast": ["--fast"], "cache": ["--cache"], "tune": ["--tune"]}
HEADER = ["Input", "Feature", "Command, plain loop", "Block or wrapper", "Command, Trainer", "Callback"]


def write(folder, pictures, size, suffix):
    rng = np.random.default_rng(0)
    (folder / "things").mkdir(parents=True)
    for number in range(pictures):
        coarse = rng.integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
        Image.fromarray(coarse).resize(size).save(folder / f"things/{number}.{suffix}")


def timed(words, repeats):
    """Seconds to the end of the first epoch, and for each later one. Each run starts with an empty cache."""
    runs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as scratch:
            environment, began = os.environ | {"LIGHTNING_DATAPERF_CACHE_DIR": scratch}, time.time()
            said = subprocess.run(words, cwd=scratch, env=environment, capture_output=True, text=True, check=True)
        first, *later = map(float, re.findall(r"epoch ended at (\S+)", said.stdout))
        runs.append((first - began, (later[-1] - first) / len(later)))
    return [statistics.median(each) for each in zip(*runs, strict=True)]


def rows(folder, features, repeats):
    stock = {loop: timed([sys.executable, JOB, folder, loop], repeats) for loop in ("plain", "trainer")}
    command = [str(Path(sys.executable).with_name("dataperf")), "run"]

    def cell(loop, words):
        first_s, later_s = timed(words, repeats)
        return f"{stock[loop][1] / later_s:.2f}×, {first_s - stock[loop][0]:+.1f} s"

    for feature in features:
        cells = [folder.name, feature]
        for loop in stock:
            cells.append(cell(loop, [*command, *FLAGS[feature], JOB, folder, loop]))
            exists = (feature, loop) != ("measure", "plain")
            cells.append(cell(loop, [sys.executable, JOB, folder, loop, feature]) if exists else "")
        yield cells, True


def main():
    options = parse_options(case_parser(__doc__, [*INPUTS, *FLAGS]))
    features = [name for name in FLAGS if name in options.only] or FLAGS
    with tempfile.TemporaryDirectory() as scratch:
        for name in [name for name in INPUTS if name in options.only] or INPUTS:
            if not (folder := (options.folder or Path(scratch)).absolute() / name).exists():
                write(folder, *INPUTS[name])
            print_table(HEADER, rows(folder, features, options.repeats))


if __name__ == "__main__":
    main()
