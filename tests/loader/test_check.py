"""Datasets whose safety only running can show."""

import ctypes
import ctypes.util
import functools
import importlib
import multiprocessing
import os
import subprocess
import sys
import threading
from multiprocessing import Pool
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from lightning_dataperf import CachedDataset, TunedLoader, WorkerTuner
from lightning_dataperf.loader.safety.check import Check
from lightning_dataperf.process import child
from tests.support import Located, Numbers, Recorder, column, from_workers, retune, seed, trainer

LIBRARY = """
import numpy as np

GENERATOR = np.random.default_rng(0)

def noise():
    return GENERATOR.random()

class Scratch:
    def __call__(self, index):
        self.last = [index]
        return float(index)

class Previous:
    last = -1

    def __call__(self, index):
        before, self.last = self.last, index
        return float(before)

class KeepsItsFirstDraw:
    def __init__(self):
        self.memo = {}

    def __call__(self, index):
        return self.memo.setdefault(index, np.random.rand())

class SeededOnFirstUse:
    generator = None

    def __call__(self, index):
        self.generator = self.generator or np.random.default_rng(7)
        return self.generator.random()

class RarelyShowsItsGenerator:
    generator = None

    def __init__(self, first_use=0):
        self.first_use = first_use

    def __call__(self, index):
        if index < self.first_use:
            return 0.0
        self.generator = self.generator or np.random.default_rng(0)
        return float(self.generator.random() < 0.01)

def needs_a_worker(index):
    import torch

    return index + 0 * torch.utils.data.get_worker_info().id

class CountsBehindEntropy:
    calls = 0

    def __call__(self, index):
        self.calls += 1
        return self.calls + np.random.default_rng().random()
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """An installed package, whose modules the scan does not enter."""
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/installed.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    yield importlib.import_module("installed")
    del sys.modules["installed"]


class Calling(Numbers):
    def __init__(self, function, length=48):
        super().__init__(length)
        self.function = function

    def sample(self, index):
        return self.function(index)


def module_generator(library):
    library.GENERATOR = np.random.default_rng(0)
    return lambda index: library.noise()


def spawned_generator(library):
    generator = np.random.default_rng(0)
    if not hasattr(generator, "spawn"):
        pytest.skip("needs NumPy 1.25")
    return lambda index: generator.spawn(1)[0].random()


def sobol(library):
    engine = torch.quasirandom.SobolEngine(1, scramble=True, seed=0)
    return lambda index: engine.draw(1).item()


def c_generator(library):
    libc = ctypes.CDLL(None)
    libc.srand(1)
    return lambda index: ctypes.CDLL(None).rand()


HIDDEN = {
    "a generator in a library's module": module_generator,
    "a generator that spawns others": spawned_generator,
    "a Sobol sequence": sobol,
    "state in C": c_generator,
    "the sample before": lambda library: library.Previous(),
    "a generator made on first use": lambda library: library.SeededOnFirstUse(),
    "one that rarely changes a sample": lambda library: library.RarelyShowsItsGenerator(),
}


def epochs(loader, count=3):
    torch.manual_seed(0)
    return [column(loader) for _ in range(count)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", HIDDEN)
@pytest.mark.forks
def test_hidden_state_gives_the_stock_loaders_values(library, said, kind, workers):
    def stock():
        return DataLoader(Calling(HIDDEN[kind](library)), 4, shuffle=True, num_workers=workers)

    expected = epochs(stock())
    with TunedLoader(stock(), min_workers=3) as loader:
        assert epochs(loader) == expected
    [line] = said("not tuned")
    assert ("may repeat" in line) == bool(workers)


@pytest.mark.forks
def test_hidden_state_with_persistent_workers_and_random_draws_gives_the_stock_values(library):
    def stock():
        function = module_generator(library)
        dataset = Calling(lambda index: function(index) + torch.rand(()).item() + np.random.rand())
        return DataLoader(dataset, 4, shuffle=True, num_workers=2, persistent_workers=True)

    expected = epochs(stock())
    with TunedLoader(stock()) as loader:
        assert epochs(loader) == expected


def test_a_draw_that_a_library_keeps_for_its_sample_is_hidden_state(library, said):
    with TunedLoader(DataLoader(Calling(library.KeepsItsFirstDraw()), 4), min_workers=2) as loader:
        first, second = epochs(loader, 2)
    assert first == second
    assert said("differs when the same samples are loaded again")


def test_a_generator_that_a_library_makes_late_is_noticed_in_the_worker(library, said):
    with TunedLoader(DataLoader(Calling(library.RarelyShowsItsGenerator(40)), 4, num_workers=1), 2) as loader:
        assert len(column(loader)) == 48
    assert len(said("made on first use")) == 1


def test_a_library_that_needs_a_worker_is_tuned_and_keeps_one(library, monkeypatch, said):
    retune(monkeypatch)
    with TunedLoader(DataLoader(Calling(library.needs_a_worker), 4, num_workers=1)) as loader:
        assert column(loader) == column(loader) == list(range(48))
    assert min(decision.workers for decision in loader.decisions) == 1 and not said("not tuned")


def with_pid(function):
    return Calling(lambda index: (function(index), os.getpid()))


@pytest.mark.forks
def test_a_librarys_scratch_state_is_tuned(library, said):
    with TunedLoader(DataLoader(with_pid(library.Scratch()), 4), min_workers=2) as loader:
        batches = list(loader)
    assert column(batches, 0) == list(range(48))
    assert from_workers(batches) and not said("not tuned")


@pytest.mark.forks
def test_fresh_entropy_is_tuned_only_if_no_other_state_moves(library, said):
    with TunedLoader(DataLoader(with_pid(lambda index: np.random.default_rng().random()), 4), 2) as loader:
        assert from_workers(loader)
    assert not said("not tuned")
    with TunedLoader(DataLoader(Calling(library.CountsBehindEntropy()), 4), 2) as loader:
        assert [int(value) for value in column(loader)] == list(range(1, 49))
    assert said("not tuned")


def test_the_check_counts_in_no_cache_statistics(tmp_path):
    dataset = CachedDataset(Numbers(), cache_dir=tmp_path / "cache")
    with TunedLoader(DataLoader(dataset, 4), 2, 2) as loader:
        assert column(loader) == column(loader) == list(range(48))
    assert (dataset.stats().misses, dataset.stats().hits) == (48, 48)


@pytest.mark.forks
def test_a_dataset_with_shared_state_is_never_loaded_twice(library, said):
    class Counting(Numbers):
        def sample(self, index):
            with self.loads.get_lock():
                self.loads.value += 1
            return self.function(index)

    for function, tuned in ((float, True), (library.Scratch(), False)):
        dataset = Counting(480)
        dataset.loads, dataset.function = multiprocessing.Value("i"), function
        with TunedLoader(DataLoader(dataset, 4, num_workers=2), 2) as loader:
            assert column(loader) == list(range(480))
        assert dataset.loads.value == 480
        assert bool(said("not tuned")) != tuned


def shifted(samples):
    tokens = torch.stack(samples)
    return tokens[:, :-1], tokens[:, 1:]


@pytest.mark.parametrize("length", [20, 100_000])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.forks
def test_views_in_a_batch_still_share_memory(workers, length):
    stock = DataLoader(
        Calling(lambda index: torch.full((length,), index), 16), 4, collate_fn=shifted, num_workers=workers
    )
    with TunedLoader(stock, 2) as loader:
        for inputs, labels in loader:
            inputs[:, 1] = -1
            assert labels[0, 0] == -1


def test_samples_that_need_gradients_stay_in_the_main_process(said):
    latents = [torch.ones(3, requires_grad=True) for _ in range(48)]
    with TunedLoader(DataLoader(Calling(latents.__getitem__), 4, collate_fn=list), 2) as loader:
        for batch in loader:
            torch.stack(batch).sum().backward()
    assert all(latent.grad is not None for latent in latents)
    assert said("needs gradients")


def test_a_model_in_the_dataset_gives_the_same_bits():
    seed()
    layers = torch.nn.Conv2d(3, 16, 3), torch.nn.Flatten(), torch.nn.Linear(16 * 62 * 62, 8)
    model = torch.nn.Sequential(*layers).requires_grad_(False)
    dataset = Calling(lambda index: model(torch.sin(torch.arange(3 * 64 * 64.0) * (index + 1)).view(1, 3, 64, 64)), 16)
    with TunedLoader(DataLoader(dataset, 4), 2) as loader:
        assert column(loader) == column(DataLoader(dataset, 4))


def test_code_that_a_notebook_reloads_reaches_the_workers():
    class Edited(Numbers):
        def sample(self, index):
            return 1

    with TunedLoader(DataLoader(Edited(), 4), 2) as loader:
        assert set(column(loader)) == {1}
        Edited.sample.__code__ = (lambda self, index: 2).__code__
        assert set(column(loader)) == {2}


class HangsAfterAFork(Located):
    def __init__(self):
        super().__init__()
        self.main = os.getpid()

    def sample(self, index):
        if os.getpid() != self.main:
            threading.Event().wait()
        return super().sample(index)


@pytest.mark.skipif(sys.platform != "linux", reason="a hang is seen in /proc")
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.forks
def test_the_users_own_workers_that_hang_get_one_line_and_loading_goes_on(monkeypatch, said, shared):
    monkeypatch.setattr(child, "HANG_S", 0.3)
    dataset = HangsAfterAFork()
    dataset.unchecked = multiprocessing.Value("i") if shared else None
    with TunedLoader(DataLoader(dataset, 4, num_workers=2)) as loader:
        for _ in range(2):
            assert column(loader, 0) == list(range(48))
    [line] = said("hung")
    assert "main process instead" in line and "spawn" in line


@pytest.mark.forks
def test_samples_that_depend_on_the_workers_id_keep_the_users_count(said):
    stock = DataLoader(Calling(lambda index: get_worker_info().id), 4, num_workers=2)
    with TunedLoader(stock, min_workers=3) as loader:
        assert column(loader) == column(stock)
    assert said("keeps your 2 workers")


@pytest.mark.forks
def test_generators_that_worker_init_fn_replaces_draw_as_the_main_processs_do(said):
    def replace(worker_id):
        get_worker_info().dataset.function.__self__.generator = np.random.default_rng(worker_id)

    class Noise:
        def __init__(self):
            self.generator = np.random.default_rng(5)

        def draw(self, index):
            return self.generator.random()

    def run(workers):
        with TunedLoader(DataLoader(Calling(Noise().draw), 4, worker_init_fn=replace), workers, workers) as loader:
            return epochs(loader)

    assert run(2) == run(0)
    assert not said("not tuned")


def test_a_sampler_that_is_its_own_iterator_is_forecast(said):
    class Restarting:
        def __iter__(self):
            self.rest = iter(range(48))
            return self

        def __next__(self):
            return next(self.rest)

    with TunedLoader(DataLoader(Located(delay_s=0.01), None, sampler=Restarting()), 2, 2) as loader:
        assert [index for index, _ in loader] == list(range(48))
    assert not said("not tuned")


class Printing(Numbers):
    """The standard streams are the one place where a repeated load may write."""

    def sample(self, index):
        print(f"{index}\n", end="", flush=True)  # In one write, or two workers' lines can run together.
        return index, os.getpid()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.forks
def test_a_dataset_that_prints_is_tuned_and_prints_each_line_once(capfd, said, workers):
    with TunedLoader(DataLoader(Printing(), 4, num_workers=workers), 3, 3) as loader:
        assert from_workers(loader)
    assert sorted(map(int, capfd.readouterr().out.split())) == list(range(48)) and not said("not tuned")


def test_a_loader_that_is_built_anew_each_epoch_is_checked_once(monkeypatch):
    class Rebuilding(Recorder):
        def train_dataloader(self):
            return DataLoader(Numbers(16), 4, num_workers=1)

    runs, run = [], Check.run
    monkeypatch.setattr(Check, "run", lambda *arguments: runs.append(run(*arguments)))
    trainer(WorkerTuner(1, 1), max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(Rebuilding())
    assert len(runs) == 1


class Writing(Numbers):
    def __init__(self, how, first=0):
        super().__init__()
        self.how, self.first = how, first

    def sample(self, index):
        if index >= self.first and self.how == "appends":
            with open("log", "a") as file:
                file.write(f"{index} ")
        elif index >= self.first and self.how == "deletes":
            os.remove(f"{index}.txt")
        elif index >= self.first:
            torch.save(torch.tensor(index), f"{index}.pt")
        return index


@pytest.mark.parametrize(("workers", "first"), [(0, 0), (0, 30), (1, 0)])
@pytest.mark.parametrize("how", ["appends", "deletes", "saves in C++"])
def test_a_dataset_that_writes_files_keeps_its_worker_count(said, how, workers, first):
    for index in range(48):
        Path(f"{index}.txt").touch()
    with TunedLoader(DataLoader(Writing(how, first), 4, num_workers=workers), min_workers=2) as loader:
        assert column(loader) == list(range(48))
        assert loader.decisions[-1].workers == workers
    assert len(said("not tuned, because loading ")) == 1
    if how == "appends":
        assert Path("log").read_text().split() == list(map(str, range(first, 48)))


class FindsItsBackends(Numbers):
    """As the first `librosa.load` does, through audioread."""

    @staticmethod
    @functools.cache
    def backends():
        return ctypes.util.find_library("absent"), subprocess.run(["true"]).returncode

    def sample(self, index):
        self.backends()
        return index


@pytest.mark.parametrize("workers", [0, 1])
def test_the_temporary_files_of_a_search_for_a_native_library_are_no_obstacle(said, workers):
    FindsItsBackends.backends.cache_clear()
    with TunedLoader(DataLoader(FindsItsBackends(), 4, num_workers=workers), min_workers=2) as loader:
        assert column(loader) == list(range(48))
        assert loader.decisions[-1].workers >= 2
    assert not said("not tuned")


@pytest.mark.forks
def test_a_sample_that_tries_cuda_and_hides_the_failure_stays_in_the_main_process(monkeypatch, said):
    def initialise():
        if os.getpid() != main:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    def load(index):
        try:
            return index if index < 30 else torch.cuda.init() or index
        except RuntimeError:
            return -1

    main = os.getpid()
    monkeypatch.setattr(torch.cuda, "_lazy_init", initialise)
    with TunedLoader(DataLoader(Calling(load), 4), min_workers=2) as loader:
        assert column(loader) == list(range(48))
    assert len(said("uses CUDA")) == 1


@pytest.mark.forks
def test_samples_that_are_the_datasets_own_objects_stay_in_the_main_process(said):
    rows = torch.zeros(48, 3)
    with TunedLoader(DataLoader(Calling(rows.__getitem__), 4, collate_fn=list), min_workers=2) as loader:
        for row in (row for batch in loader for row in batch):
            row += 1
    assert rows.eq(1).all() and len(said("the dataset's own object")) == 1


@pytest.mark.forks
def test_opencvs_generator_is_the_main_processs_own_unless_each_sample_seeds_it(said):
    import cv2

    def noise(index):
        return cv2.randu(np.zeros(1), 0, 1).item()

    def run(wrap, function):
        cv2.setRNGSeed(1)
        return list(wrap(DataLoader(with_pid(function), 4)))

    def tuned(loader):
        return TunedLoader(loader, min_workers=2)

    assert from_workers(run(tuned, lambda index: cv2.setRNGSeed(index) or noise(index)))
    assert column(run(tuned, noise), 0) == column(run(iter, noise), 0)
    assert len(said("OpenCV's generator")) == 1


@pytest.mark.forks
def test_workers_that_wait_for_each_other_keep_their_count(said):
    dataset = Calling(lambda index: dataset.barrier.wait(20) * 0 + index, 6)
    dataset.barrier = multiprocessing.Barrier(3)
    with TunedLoader(DataLoader(dataset, num_workers=3), max_workers=1) as loader:
        assert column(loader) == list(range(6))
    assert said("is a barrier")


@pytest.mark.forks
def test_waiting_for_another_processs_lock_is_no_hang(monkeypatch, said):
    def load(index):
        with lock:
            return index, os.getpid()

    lock = multiprocessing.Lock()
    lock.acquire()
    threading.Timer(1.0, lock.release).start()
    monkeypatch.setattr(child, "HANG_S", 0.2)
    with TunedLoader(DataLoader(Calling(load), 4, num_workers=2)) as loader:
        assert from_workers(loader) and not said("hung")


@pytest.mark.forks
def test_a_dataset_that_was_built_with_a_pool_is_tuned(said):
    class Built(Located):
        def build(self):
            with Pool(1) as self.pool:
                self.pool.map(abs, [1])

    (dataset := Built()).build()
    with TunedLoader(DataLoader(dataset, 4), min_workers=2) as loader:
        assert from_workers(loader) and not said("not tuned")
