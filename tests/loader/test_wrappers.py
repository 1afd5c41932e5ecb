"""Wrappers and subclasses, in the shapes that libraries give them. `tests/libraries` has the libraries themselves."""

import copy
import gc
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

from lightning_dataperf import DataTimeMonitor, TunedLoader, WorkerTuner
from tests.support import Draws, Located, Numbers, Recorder, children, column, seed, trainer


class Tagging:
    def __init__(self, loader):
        self.parts, self.ended = {"loaders": [loader]}, 0

    def __len__(self):
        return len(self.parts["loaders"][0])

    def __iter__(self):
        for batch in self.parts["loaders"][0]:
            yield [*batch, "tagged"]
        self.ended += 1


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class OneIterator(DataLoader):
    """Takes all its epochs from one iterator, as timm and Ultralytics do."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
        self.iterator = None

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        if self.iterator is None:
            self.iterator = self._get_iterator()
        for _ in range(len(self)):
            yield next(self.iterator)


def in_workers(batches):
    return os.getpid() not in column(batches, 1)[8:]


def placements(loader):
    return [(each.loader, each.placement) for each in loader.report().placements]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_wrapper_runs_whole_around_our_workers(said, options):
    def epochs(loader):
        seed()
        return [batch for _ in range(3) for batch in loader], torch.rand(()).item()

    stock, after = epochs(Tagging(DataLoader(Located(), 4, shuffle=True, **options)))
    wrapper = Tagging(inner := DataLoader(Located(), 4, shuffle=True, **options))
    with TunedLoader(wrapper, min_workers=2) as loader:
        batches, ours = epochs(loader)
        assert (column(batches, 0), ours, wrapper.ended) == (column(stock, 0), after, 3)
        assert placements(loader) == [("loader", "elastic")]
        deadline = time.monotonic() + 60
        while len(set(column(batches, 1)[8:])) < 2 and time.monotonic() < deadline:  # A worker may still be starting.
            batches += loader
    assert in_workers(batches) and len(set(column(batches, 1)[8:])) >= 2
    assert {batch[2] for batch in batches} == {"tagged"}
    assert "_get_iterator" not in vars(inner) and inner._iterator is None
    assert len(said("elastic placement, because")) == 1


def test_dropping_the_tuned_loader_stops_its_workers_and_leaves_the_wrapper_as_it_was():
    inner, enabled = DataLoader(Located(), 4), gc.isenabled()
    gc.disable()
    try:
        assert in_workers(list(TunedLoader(Tagging(inner), min_workers=1)))
        assert not children() and "_get_iterator" not in vars(inner)
    finally:
        gc.enable() if enabled else None


def test_one_iterator_for_all_epochs_keeps_the_order_and_the_workers():
    def epochs(loader):
        seed()
        return [(batch, torch.rand(()))[0] for _ in range(6) for batch in loader]

    stock = epochs(OneIterator(Located(12), 4, shuffle=True))
    with TunedLoader(OneIterator(Located(12), 4, shuffle=True), min_workers=2) as loader:
        batches = epochs(loader)
    assert column(batches, 0) == column(stock, 0) and in_workers(batches)


class FromAFile(Numbers):
    def sample(self, index):
        with open("value.txt") as file:
            return int(file.read())


def test_one_iterator_loads_no_batch_before_its_epoch(tmp_path):
    with TunedLoader(OneIterator(FromAFile(12), 4), min_workers=2) as loader:
        for epoch in range(3):
            (tmp_path / "value.txt").write_text(str(epoch))
            assert column(loader) == [epoch] * 12


class Cycling:
    def __init__(self, *loaders):
        self.loaders = loaders

    def __iter__(self):
        for loader in self.loaders * 2:
            yield from loader


def test_each_inner_loader_and_each_of_its_passes_draws_afresh():
    with TunedLoader(Cycling(DataLoader(Draws(4), 2), DataLoader(Draws(4), 2)), max_workers=0, seed=1) as loader:
        draws = [tuple(row) for _ in range(2) for row in column(loader)]
        assert placements(loader) == [("loader", "elastic"), ("loader[inner 1]", "elastic")]
    assert len(set(draws)) == len(draws) == 32


class ReadByAThread(DataLoader):
    def __iter__(self):
        batches = super().__iter__()
        with ThreadPoolExecutor(1) as pool:
            while (batch := pool.submit(next, batches, None).result()) is not None:
                yield batch


@pytest.mark.parametrize(("workers", "placement"), [(0, "main process"), (1, "fixed")])
def test_a_loader_that_a_thread_reads_keeps_the_stock_bytes(said, workers, placement):
    def epochs(loader):
        seed()
        return column(loader) + column(loader)

    stock = ReadByAThread(Draws(12), 4, shuffle=True, num_workers=workers)
    expected = epochs(stock)
    with TunedLoader(stock, min_workers=2) as loader:
        assert epochs(loader) == expected
        assert placements(loader) == [("loader", placement)]
    assert len(said("a background thread reads it")) == 1


def test_a_subclass_that_never_reaches_us_is_named(said):
    class Own(DataLoader):
        def __iter__(self):
            return _SingleProcessDataLoaderIter(self)

    assert column(TunedLoader(Own(Numbers(8), 4), min_workers=1)) == list(range(8))
    assert len(said("Own makes an iterator of its own")) == 1


def test_the_callback_finds_it_and_the_report_has_each_placement():
    monitor, model = DataTimeMonitor("."), Recorder()
    trainer(monitor, WorkerTuner(min_workers=1)).fit(model, Tagging(DataLoader(Located(), 4)), [1, 2])
    assert in_workers(model.batches)
    saved = {each["loader"]: each for each in monitor.report().to_dict()["placements"]}
    assert (saved["train"]["placement"], saved["val"]["placement"]) == ("elastic", "main process")
    assert "map-style" in saved["train"]["reason"] and "not a torch DataLoader" in saved["val"]["reason"]


@pytest.mark.parametrize("kind", [DataLoader, OneIterator])
def test_the_trainers_loader_has_the_users_class(kind, recwarn):
    def look():
        loader = model.trainer.train_dataloader
        found.append(isinstance(loader, kind))
        if kind is DataLoader:
            found.extend(type(each) is kind for each in (copy.copy(loader), pickle.loads(pickle.dumps(loader))))

    found, model = [], Recorder(look)
    trainer(WorkerTuner()).fit(model, kind(Numbers(4), 4))
    assert found and all(found)
    assert not [each for each in recwarn if "many workers" in str(each.message)]
