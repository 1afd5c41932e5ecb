"""What all the benchmarks share: a process for each run, and the tables."""

import contextlib
import io
import logging
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

from lightning_dataperf.core.log import FallbackWarning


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


def mark(met):
    return "" if met else " MISS"


def print_table(header, rows):
    met = True
    print(f"\n| {' | '.join(header)} |\n|{' --- |' * len(header)}", flush=True)
    for cells, row_met in rows:
        print(f"| {' | '.join(cells)} |", flush=True)
        met &= row_met
    return met
