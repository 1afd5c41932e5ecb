"""Datasets that look alike and give different samples. Here what differs is a file that nothing names."""

import functools
import multiprocessing
import os
import random
import shutil
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader

from lightning_dataperf import CachedDataset
from lightning_dataperf.cache.samples import compare, job
from lightning_dataperf.cache.samples.variants import MAX_VARIANTS
from lightning_dataperf.cli.main import main
from tests.cache.support import Made, loads, note_load, stored_files

LENGTH = 6


def read_name(index):
    note_load(index)
    return Path("names.txt").read_text().split()[index]


class Experiment:
    """Has a `names.txt` of its own, which is in place whenever it reads."""

    def __init__(self, names, **options):
        self.names = names.split() if " " in names else [names] * LENGTH
        self.dataset = CachedDataset(Made(read_name, LENGTH), **{"key": "v1", "cache_dir": "cache", **options})

    def is_right(self, indices=range(LENGTH), workers=0):
        Path("names.txt").write_text(" ".join(self.names))
        loader = DataLoader(self.dataset, None, sampler=indices, num_workers=workers)
        return list(loader) == [self.names[index] for index in indices]


@pytest.mark.parametrize("options", [{}, {"key": None}, {"files": __file__}], ids=["key", "job", "files"])
@pytest.mark.parametrize("workers", [0, 2])
def test_each_gets_its_own_samples_and_keeps_them_for_later_runs(options, workers, said):
    for name in ("cat", "dog"):
        experiment = Experiment(name, **options)
        assert experiment.is_right(workers=workers) and experiment.is_right(workers=workers)
        assert (experiment.dataset.stats().hits, experiment.dataset.stats().misses) == (LENGTH, LENGTH)
    assert workers or len(said("is not the cached one")) == 1
    for name in ("dog", "cat"):
        loads()
        later = Experiment(name, **options)
        assert later.is_right(workers=workers) and later.dataset.stats().misses == 0 and len(loads()) <= 2
    assert main(["cache", "clear", "--cache-dir", "cache"]) == 0
    assert all(path.suffix == ".lock" for path in stored_files())


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, LENGTH - 1)), max_size=30))
def test_experiments_that_run_at_once_never_get_each_others_samples(reads):
    shutil.rmtree("cache", ignore_errors=True)
    experiments = [Experiment(name) for name in ("cat", "dog", "owl")]
    assert all(experiments[number].is_right([index]) for number, index in reads)


def test_experiments_that_start_at_the_same_moment():
    def run(name, order):
        os.mkdir(name)
        os.chdir(name)
        experiment = Experiment(name, cache_dir="../cache")
        start.wait()
        assert all(experiment.is_right(order) for _ in range(2))

    context = multiprocessing.get_context("fork")
    start, orders = context.Barrier(3), {"cat": range(6), "dog": range(5, -1, -1), "owl": [3, 4, 5, 0, 1, 2]}
    runs = [context.Process(target=run, args=each) for each in orders.items()]
    for action in ("start", "join"):
        for each in runs:
            getattr(each, action)()
    assert [each.exitcode for each in runs] == [0] * 3


def test_a_difference_that_one_rank_finds_reaches_the_others_and_later_runs():
    old, names = Experiment("cat"), "cat cat cat dog dog dog"
    assert old.is_right()
    lucky, unlucky = Experiment(names), Experiment(names)
    assert unlucky.is_right([0]) and lucky.is_right([3, 4]) and unlucky.is_right([5, 4, 3])
    assert unlucky.dataset.stats().misses == 1, "they share the new cache"
    assert Experiment(names).is_right() and old.is_right() and old.dataset.stats().misses == LENGTH


def test_warming_fills_the_cache_that_will_be_read():
    experiment = Experiment("dog")
    assert Experiment("cat").is_right() and experiment.is_right([])
    experiment.dataset.warm(2, progress=False)
    assert experiment.is_right() and experiment.dataset.stats().misses == 0


def test_a_dataset_that_differs_in_every_run_does_not_fill_the_disk(said):
    assert all(Experiment(f"run{number}").is_right([0, 1, 0]) for number in range(MAX_VARIANTS + 2))
    assert len(list(Path("cache").iterdir())) == MAX_VARIANTS and len(said("Put what differs in `key`")) == 2


def test_a_sample_that_differs_at_every_load_is_not_frozen(said):
    dataset = CachedDataset(Made(lambda index: time.perf_counter_ns()))
    assert len({sample for _ in range(3) for sample in dataset}) == 6 and len(said("two different results")) == 1


def test_the_check_draws_no_number_and_alters_no_sample():
    def load(index):
        random.seed(index)
        buffer()[:] = index
        return buffer()

    buffer = functools.cache(lambda: np.zeros(4))
    CachedDataset(Made(load), key="v1")[0]
    assert CachedDataset(Made(load), key="v1")[1].tolist() == [1] * 4
    random.seed(7)
    state = random.getstate()
    assert CachedDataset(Made(load), key="v1")[1].tolist() == [1] * 4 and random.getstate() == state


@functools.lru_cache
def get_settings(name="default"):
    return types.SimpleNamespace(data={"scale": 1}, loads=0)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "where", ["a cached function", "the environment", "a computed name", "a manager", "a manager's dict"]
)
@pytest.mark.forks
def test_a_hidden_setting_that_changes_between_epochs_takes_effect(where, workers, request):
    name = "SCALE"
    if "manager" in where:
        request.addfinalizer((manager := multiprocessing.Manager()).shutdown)
        shared, table = manager.Value("i", 1), manager.dict()
    load, change = {
        "a cached function": (
            lambda index: index * get_settings().data["scale"],
            lambda scale: get_settings().data.update(scale=scale),
        ),
        "the environment": (
            lambda index: index * int(os.environ["SCALE"]),
            lambda scale: os.environ.update(SCALE=str(scale)),
        ),
        "a manager": (lambda index: index * shared.value, lambda scale: shared.set(scale)),
        "a computed name": (
            lambda index: index * int(os.environ[name]),
            lambda scale: os.environ.update({name: str(scale)}),
        ),
        "a manager's dict": (lambda index: index * table["a"], lambda scale: table.update(a=scale, b=3 - scale)),
    }[where]
    change(1)
    loader = DataLoader(CachedDataset(Made(load, 3)), None, num_workers=workers)
    for scale in (1, 1, 2, 2, 1):
        change(scale)
        assert list(loader) == [0, scale, 2 * scale]
    assert loader.dataset.stats().misses <= 7


def test_what_loading_keeps_behind_a_cached_function_costs_no_check_in_later_epochs():
    def load(index):
        get_settings("counts").loads += 1
        return note_load(index)

    dataset = CachedDataset(Made(load, 20))
    assert list(dataset) == list(dataset) and loads()
    assert list(dataset) == list(dataset) and not loads()


class Traced(torch.Tensor):
    pass


def traced(value, address):
    tensor = torch.full((2,), value).as_subclass(Traced)
    tensor.address = address
    return tensor


@pytest.mark.parametrize(
    ("sample", "alike", "other"),
    [
        (torch.tensor([1e-9, 1, 2]), torch.tensor([2e-9, 1.0000001, 2]), torch.tensor([1e-9, 1.001, 2])),
        (np.float32([-3e38, 1, 1]), np.float32([-3e38, 1, 1]), np.float32([-3e38, 1, 2])),
        (np.int64([10**9]), np.int64([10**9]), np.int64([10**9 + 1])),
        (np.zeros((2, 3)), np.zeros((3, 2)).T, np.zeros((3, 2))),
        ({"a": float("nan"), "b": 1}, {"b": 1, "a": float("nan")}, {"a": float("nan"), "b": True}),
        (Image.new("L", (2, 2), 1), Image.new("L", (2, 2), 1), Image.new("L", (2, 2), 2)),
        (traced(1, 100), traced(1, 200), traced(2, 100)),
    ],
    ids=["rounding", "beside a huge value", "integers", "shape", "dict", "picture", "subclass"],
)
def test_what_counts_as_the_same_sample(sample, alike, other):
    assert compare.same([sample], [alike]) and not compare.same([sample], [other])


@pytest.mark.parametrize(
    ("one", "other", "shared"),
    [
        ({"SLURM_JOB_ID": "1"}, {}, False),
        ({"PBS_JOBID": "1", "MASTER_PORT": "29500", "WORLD_SIZE": "1"}, {}, False),
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_ID": "0"}, {"SLURM_PROCID": "1"}, True),
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_ID": "0"}, {"SLURM_STEP_ID": "1"}, False),
        ({"SLURM_JOB_ID": "1", "WORLD_SIZE": "2", "MASTER_PORT": "1"}, {"RANK": "1"}, True),
        ({"SLURM_JOB_ID": "1", "WORLD_SIZE": "2", "MASTER_PORT": "1"}, {"MASTER_PORT": "2"}, False),
    ],
)
def test_only_the_ranks_of_one_launch_are_one_job(one, other, shared, monkeypatch):
    def name(variables):
        with monkeypatch.context() as process:
            process.setattr(os, "environ", dict(variables))
            return job.name()

    assert (name(one) == name(one | other)) == shared
