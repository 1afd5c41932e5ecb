"""One copy for workers, ranks, jobs and releases."""

import copy
import multiprocessing
import os
import pickle
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_dataperf import CachedDataset, WorkerTuner
from tests import planted, support
from tests.cache.support import (
    LARGE,
    SMALL,
    Arrays,
    Made,
    all_right,
    cached,
    loads,
    note_load,
    stored_files,
    write_arrays,
)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_fill_it_as_they_read_and_their_reads_are_counted(method):
    dataset = cached(write_arrays(side=LARGE))
    assert not loads()
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context=method, persistent_workers=True)
    assert all_right(loader, LARGE) and all_right(loader, LARGE) and all_right(dataset, LARGE)
    assert len(loads()) == 6 + 1 and (dataset.stats().hits, dataset.stats().misses) == (12, 6)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda dataset: pickle.loads(pickle.dumps(dataset))])
def test_a_copy_shares_the_cache_and_follows_its_own_settings(clone):
    dataset = cached(write_arrays()).warm(0, progress=False)
    same, changed = clone(dataset), clone(dataset)
    changed.dataset.offset = 1
    assert loads() and all_right(same) and loads() == [0]
    assert all_right([sample - 1 for sample in changed]) and all_right(dataset)


@pytest.mark.parametrize("side", [SMALL, LARGE])
def test_jobs_that_read_the_same_samples_at_once_load_each_once(side):
    def job():
        start.wait()
        sys.exit(not all_right(CachedDataset(Arrays(paths, delay_s=0.01), files=paths, cache_dir="cache"), side))

    context = multiprocessing.get_context("fork")
    paths, start = write_arrays(20, side), context.Barrier(4)
    jobs = [context.Process(target=job) for _ in range(4)]
    for action in ("start", "join"):
        for each in jobs:
            getattr(each, action)()
    assert [each.exitcode for each in jobs] == [0] * 4 and 20 < len(loads()) <= 20 + 4


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.forks
def test_huge_samples_are_whole_however_they_are_held_and_edited_while_they_are_written(workers):
    def spoil(sample):
        first = sample[0, 0]
        sample[1:] = 99
        return first, sample[0], sample[-1, -1]

    def make(index):
        note_load(index)
        return np.full((3000 + index, 3000), index, np.uint8)

    source = Made(make, 12)
    held = list(DataLoader(CachedDataset(source, spoil, key="v1"), None, num_workers=workers))
    assert [(first, int(row.max()), last) for first, row, last in held] == [(index, index, 99) for index in range(12)]
    assert [(each.min(), each.max()) for each in CachedDataset(source, key="v1")] == [(n, n) for n in range(12)]
    assert loads() == [0, *range(12)]


def test_warming_uses_every_core_shows_progress_and_draws_nothing(capsys):
    dataset = CachedDataset(Arrays(write_arrays(24), delay_s=0.02), lambda sample: 1 / 0, "paths")
    state = torch.get_rng_state()
    dataset.warm()
    loaders = loads(column=1)
    assert len(loaders) == 24 and len(set(loaders)) >= planted.FEW and os.getpid() not in loaders
    assert "24/24" in capsys.readouterr().err and torch.equal(state, torch.get_rng_state())
    dataset.transform = None
    assert all_right(dataset.warm()) and len(loads()) == 1 and dataset.stats().misses == 0


def test_a_dataset_with_a_connection_is_warmed_in_this_process(said):
    connection = sqlite3.connect(":memory:")
    dataset = CachedDataset(Made(lambda index: (connection.execute("select 7").fetchone(), os.getpid()))).warm()
    assert dataset[1] == ((7,), os.getpid()) and dataset.stats().hits == 1 and said("this process alone")


@pytest.mark.parametrize(("when", "strategy"), [("early", "ddp"), ("in setup", "ddp"), ("early", "ddp_spawn")])
@pytest.mark.slow
def test_ranks_share_a_cache_that_ends_with_their_job(when, strategy):
    write_arrays(24, LARGE)
    support.run_script("cached_ranks.py", when, strategy)
    assert 24 < len(loads()) <= 24 + 2 and not list(Path("cache").iterdir())


@pytest.mark.slow
def test_what_a_killed_job_left_is_not_served_to_the_next_with_its_name():
    paths = write_arrays()
    os.environ.update(SLURM_JOB_ID="77", SLURM_NTASKS="2")
    code = f"from tests.cache.support import *\nlist(cached({paths}, files=None))\nos.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code], env=support.script_environment()).returncode == -signal.SIGKILL
    assert stored_files() and loads()
    assert all_right(cached(paths, files=None)) and len(loads()) == 6


def test_the_tuner_gives_it_workers_and_the_weights_are_those_with_no_cache(said):
    def fit(dataset, *callbacks):
        support.seed()
        model = support.Net()
        support.trainer(*callbacks, max_epochs=3).fit(model, DataLoader(dataset, 4, shuffle=True))
        return support.weights(model)

    source, tuner = support.Features(), WorkerTuner(min_workers=2)
    dataset = CachedDataset(source)
    assert fit(dataset, tuner) == fit(source)
    assert tuner.decisions[0].workers > 0 and dataset.stats().misses == 48 and dataset.stats().hits >= 96


def stored_samples():
    """The cache in tests/stored holds these. A list is their dataset, so its fingerprint has no bytecode in it.

    Since 0.5.0 they are in a second variant. The first has another sample 1, and records that it differs.
    """
    nested = {"tensor": torch.arange(6).view(2, 3).T, "array": np.float32([0.5]), 3: (b"x", None, "é", np.int8(1))}
    return [nested, np.zeros((LARGE, LARGE), np.uint8), Path("a")]


@pytest.mark.parametrize("archive", sorted((support.ROOT / "tests/stored").glob("cache-*")), ids=lambda path: path.name)
@pytest.mark.skipif(
    np.__version__ < "2", reason="These were stored under NumPy 2, where such a dataset has another key."
)
def test_a_cache_from_each_release_is_served(archive):
    shutil.unpack_archive(archive, "cache")
    dataset = CachedDataset(stored_samples(), key="v1", cache_dir="cache")
    assert repr(list(dataset)) == repr(stored_samples()) and dataset.stats().misses == 0
