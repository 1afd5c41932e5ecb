"""What all the benchmarks share: a process for each run, a meter, and the tables."""

import argparse
import contextlib
import io
import logging
import multiprocessing
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from lightning_dataperf.util.log import FallbackWarning


def case_parser(description, cases):
    """The options of a benchmark that runs named cases on files that it writes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument("--repeats", type=int, default=3, help="measured runs of each setting (default: 3)")
    parser.add_argument("--no-peers", action="store_true", help="leave out the other libraries")
    parser.add_argument("--folder", type=Path, help="keep the files here, for the next run")
    return parser


def parse_options(parser):
    if (options := parser.parse_args()).repeats <= 0:
        parser.error("--repeats must be above 0")
    return options


def quietly(function, *args, **kwargs):
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", FallbackWarning)
    logging.disable(logging.INFO)
    with contextlib.redirect_stdout(io.StringIO()):
        return function(*args, **kwargs)


def apart(function, *args, **kwargs):
    """In a process of its own, so that no run inherits another's heap or workers."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(quietly, function, *args, **kwargs).result()


def install_into(folder, *requirements):
    """Installs another release of a library. Returns the environment variable that makes a new Python import it."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target"]
    subprocess.run([*install, folder, *requirements], check=True, capture_output=True)
    return {"PYTHONPATH": str(folder)}


class Meter:
    def __init__(self):
        Path("/proc/self/clear_refs").write_text("5")
        self.before, self.began = self.memory("VmRSS"), time.perf_counter()

    def memory(self, name):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(name))

    def seconds(self):
        return time.perf_counter() - self.began

    def peak_bytes(self):
        return self.memory("VmHWM") - self.before


def mark(met):
    return "" if met else " MISS"


def print_table(header, rows):
    met = True
    print(f"\n| {' | '.join(header)} |\n|{' --- |' * len(header)}", flush=True)
    for cells, row_met in rows:
        print(f"| {' | '.join(cells)} |", flush=True)
        met &= row_met
    return met
