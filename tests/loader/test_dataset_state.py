"""Changes show when they would with the stock loader, and what workers would corrupt stays out of them."""

import argparse
import array
import contextvars
import functools
import itertools
import multiprocessing
import os
import socket
import sqlite3
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_dataperf import TunedLoader
from lightning_dataperf.introspect import watch
from tests.support import Located, Numbers, children, column, from_workers, retune

OFFSET = 0
config = types.SimpleNamespace(offset=0)


class Shift:
    def __init__(self):
        self.by = 0


class Editable(Numbers):
    shared = 0

    def __init__(self):
        super().__init__(24)
        self.offset, self.transform, self.function = 0, Shift(), lambda: 0
        self.labels, self.table = [0] * 5000, {"rows": [{"value": 0}]}
        self.array, self.tensor = np.zeros(50_000), torch.zeros(50_000)
        self.objects, self.packed = np.array([0, None]), array.array("i", [0])

    def sample(self, index):
        parts = [self.offset, self.transform.by, self.function(), self.labels[4000], self.table["rows"][0]["value"]]
        parts += [self.array[40_000], self.tensor[40_000], self.shared, OFFSET, config.offset]
        parts += [self.objects[0], self.packed[0]]
        return int(sum(parts)) + int(os.environ.get("TEST_OFFSET", 0)), os.getpid()


EDITS = {
    "attribute": lambda data, patch: setattr(data, "offset", 1),
    "transform": lambda data, patch: setattr(data.transform, "by", 1),
    "function": lambda data, patch: setattr(data, "function", lambda: 1),
    "list": lambda data, patch: data.labels.__setitem__(4000, 1),
    "nested": lambda data, patch: data.table["rows"][0].update(value=1),
    "array": lambda data, patch: data.array.__setitem__(40_000, 1),
    "array of objects": lambda data, patch: data.objects.fill(1),
    "array.array": lambda data, patch: data.packed.__setitem__(0, 1),
    "tensor": lambda data, patch: data.tensor.add_(1),
    "tensor behind its back": lambda data, patch: data.tensor.numpy().fill(1),
    "class attribute": lambda data, patch: patch.setattr(Editable, "shared", 1),
    "global": lambda data, patch: patch.setitem(globals(), "OFFSET", 1),
    "global object": lambda data, patch: patch.setattr(config, "offset", 1),
    "environment": lambda data, patch: patch.setenv("TEST_OFFSET", "1"),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.forks
def test_with_no_workers_a_change_shows_at_the_next_batch(monkeypatch, said, edit):
    dataset, batches = Editable(), []
    with TunedLoader(DataLoader(dataset, 2), 2, 2) as loader:
        for batch in loader:
            batches.append(batch)
            if len(batches) == 5:
                EDITS[edit](dataset, monkeypatch)
        assert column(batches, 0) == [0] * 10 + [1] * 14 and from_workers(batches[:5])
        assert from_workers(loader), "the next pass has workers again"
    assert len(said("the rest of this pass")) == 1


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.forks
def test_a_change_between_epochs_restarts_persistent_workers(monkeypatch, edit):
    dataset = Editable()
    with TunedLoader(DataLoader(dataset, 4, num_workers=2, persistent_workers=True), 2, 2) as loader:
        first, second = list(loader), list(loader)
        EDITS[edit](dataset, monkeypatch)
        third = list(loader)
    assert set(column(first + second, 0)) == {0}
    assert set(column(third, 0)) == {1}
    assert os.getpid() not in column(first + second + third, 1)
    assert len(set(column(first + second, 1))) <= 2, "unchanged, so the workers were kept"


@pytest.mark.parametrize("how", ["imported inside", "by a computed name", "held"])
def test_a_change_to_the_users_own_module_reaches_the_workers(tmp_path, monkeypatch, how):
    class Inside(Numbers):
        def sample(self, index):
            import my_settings

            return my_settings.SIZE

    class Computed(Numbers):
        def sample(self, index):
            return getattr(module, "size".upper())

    class Held(Numbers):
        def sample(self, index):
            return self.settings.SIZE

    module = types.ModuleType("my_settings")
    monkeypatch.setitem(sys.modules, "my_settings", module)
    dataset, module.SIZE = {"imported inside": Inside, "by a computed name": Computed, "held": Held}[how](), 0
    if how == "held":
        dataset.settings = module
    with TunedLoader(DataLoader(dataset, 4), 2, 2) as loader:
        for module.SIZE in range(3):
            assert set(column(loader)) == {module.SIZE}


@pytest.mark.parametrize("opened_by", ["first use", "worker_init_fn"])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.forks
def test_a_file_that_workers_opened_is_opened_again_as_it_would_have_been(tmp_path, workers, opened_by):
    class Lazy(Numbers):
        def sample(self, index):
            if self.labels is None:
                self.labels = np.load(tmp_path / "labels.npy", mmap_mode="r")
            return int(self.labels[index])

    def epochs(wrap):
        dataset, seen = Lazy(), []
        init = None if opened_by == "first use" else lambda worker_id: dataset.sample(0)
        loader = wrap(DataLoader(dataset, 4, num_workers=workers, worker_init_fn=init))
        for epoch in range(3):
            np.save(tmp_path / "new.npy", np.full(48, epoch))
            os.replace(tmp_path / "new.npy", tmp_path / "labels.npy")
            dataset.labels = None
            seen.append(set(column(loader)))
        return seen

    assert epochs(lambda loader: TunedLoader(loader, 2, 2)) == epochs(lambda loader: loader) == [{0}, {1}, {2}]


@pytest.mark.parametrize("kind", ["tensor", "value"])
def test_shared_memory_that_the_loop_writes_is_never_read_early(kind):
    class Following(Numbers):
        def sample(self, index):
            return int(self.step) if kind == "tensor" else self.step.value

    dataset, seen = Following(), []
    dataset.step = torch.zeros(()).share_memory_() if kind == "tensor" else multiprocessing.Value("i")
    with TunedLoader(DataLoader(dataset), 2, 2) as loader:
        for batch in loader:
            seen.append(batch.item())
            dataset.step.add_(1) if kind == "tensor" else setattr(dataset.step, "value", len(seen))
    assert seen == list(range(48))


@pytest.mark.forks
def test_a_shared_counter_that_loading_writes_is_no_obstacle():
    class Counting(Located):
        def sample(self, index):
            with self.loads.get_lock():
                self.loads.value += 1
            return super().sample(index)

    dataset = Counting()
    dataset.loads = multiprocessing.Value("i")
    with TunedLoader(DataLoader(dataset, 2, num_workers=1), 2, 2) as loader:
        assert len(set(column(loader, 1))) == 2
    assert dataset.loads.value == 48


def test_a_cache_inside_very_many_records_is_kept(monkeypatch):
    class Caching(Numbers):
        def sample(self, index):
            return self.records[index].setdefault("decoded", [index])[0]

    dataset = Caching(400)
    dataset.records = [{"path": str(number)} for number in range(30_000)]
    retune(monkeypatch, schedule=[(2, 2)])
    with TunedLoader(DataLoader(dataset, 4)) as loader:
        assert column(loader) == list(range(400))
    assert sum("decoded" in record for record in dataset.records) == 400


def test_a_file_rewritten_between_epochs_is_read_again(tmp_path):
    class FromFile(Numbers):
        def sample(self, index):
            return int((tmp_path / "value").read_text())

    with TunedLoader(DataLoader(FromFile(), 4), 2, 2) as loader:
        for value in range(3):
            (tmp_path / "value").write_text(str(value))
            assert set(column(loader)) == {value}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.forks
def test_a_change_within_an_epoch_shows_when_it_would_with_the_users_loader(workers):
    def values(wrap):
        dataset, seen = Editable(), []
        dataset.length = 120
        loader = wrap(DataLoader(dataset, 4, num_workers=workers))
        for _ in range(2):
            for position, batch in enumerate(loader):
                seen += batch[0].tolist()
                dataset.offset += position == 9
        return seen

    assert values(lambda loader: TunedLoader(loader, 2, 2)) == values(lambda loader: loader)


CALLS = []


class Mutating(Numbers):
    def __init__(self, how):
        super().__init__(80)
        self.how, self.count, self.log, self.cache = how, 0, [], {}
        self.visits, self.tensor, self.nested = np.zeros(80), torch.zeros(80), Shift()
        CALLS.clear()

    def sample(self, index):
        getattr(self, f"by_{self.how}")(index)
        return index + 1000 * self.state()

    def state(self):
        total = self.count + len(self.log) + len(self.cache) + self.nested.by + len(CALLS)
        return int(total + self.visits.sum() + self.tensor.sum())

    def by_counter(self, index):
        self.count += 1

    def by_log(self, index):
        self.log.append(index)

    def by_rare_log(self, index):
        if index == 57:
            self.log.append(index)

    def by_cache(self, index):
        self.cache[index] = torch.zeros(1)

    def by_array(self, index):
        self.visits[index] += 1

    def by_tensor(self, index):
        self.tensor[index] += 1

    def by_nested(self, index):
        self.nested.by += 1

    def by_global(self, index):
        CALLS.append(index)


@pytest.mark.parametrize("min_workers", [0, 2])
@pytest.mark.parametrize("how", ["counter", "log", "rare_log", "cache", "array", "tensor", "nested", "global"])
def test_state_that_loading_changes_is_neither_lost_nor_repeated(monkeypatch, said, how, min_workers):
    retune(monkeypatch, schedule=[(2, 2)], every=1)
    stock = Mutating(how)
    expected = [column(DataLoader(stock, 4)) for _ in range(2)], stock.state()
    dataset = Mutating(how)
    with TunedLoader(DataLoader(dataset, 4), min_workers) as loader:
        assert ([column(loader) for _ in range(2)], dataset.state()) == expected
    assert len(said("loading changes")) == 1


@pytest.mark.parametrize("persistent", [False, True])
def test_state_in_the_users_own_workers_keeps_their_count(said, persistent):
    def epochs(wrap):
        torch.manual_seed(0)
        loader = wrap(DataLoader(Mutating("counter"), 4, True, num_workers=3, persistent_workers=persistent))
        return [column(loader) for _ in range(3)]

    assert epochs(TunedLoader) == epochs(lambda loader: loader)
    assert len(said("loading changes `Mutating.count`")) == 1


def test_a_memoised_dataset_keeps_its_cache():
    @functools.cache
    def decode(index):
        return index

    class Memoised(Numbers):
        def sample(self, index):
            return decode(index)

    with TunedLoader(DataLoader(Memoised(), 4), min_workers=2) as loader:
        assert column(loader) == list(range(48))
    assert decode.cache_info().currsize == 48


@pytest.mark.forks
def test_files_that_are_already_open_are_read_without_mixing_positions(tmp_path):
    (tmp_path / "rows").write_bytes(b"".join(index.to_bytes(4, "little") * 1024 for index in range(600)))
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        for index in range(600):
            archive.writestr(str(index), str(index))

    class Seeking(Numbers):
        def sample(self, index):
            self.file.seek(4096 * index)
            os.sched_yield()
            return int.from_bytes(self.file.read(4), "little"), int(self.archive.read(str(index))), os.getpid()

    dataset = Seeking(600)
    with (
        open(tmp_path / "rows", "rb", 0) as dataset.file,
        zipfile.ZipFile(tmp_path / "rows.zip") as dataset.archive,
        TunedLoader(DataLoader(dataset, 20), 4, 4) as loader,
    ):
        batches = list(loader)
    assert column(batches, 0) == column(batches, 1) == list(range(600))
    assert from_workers(batches, 2)


def test_a_file_that_is_read_in_sequence_stays_in_the_main_process(tmp_path):
    (tmp_path / "lines").write_text("".join(f"{index}\n" for index in range(48)))

    class Sequential(Numbers):
        def sample(self, index):
            return int(self.file.readline())

    dataset = Sequential()
    with open(tmp_path / "lines") as dataset.file, TunedLoader(DataLoader(dataset, 4), 2) as loader:
        assert column(loader) == list(range(48))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: sqlite3.connect(":memory:"), "database connection"),
        (socket.socket, "network connection"),
        (lambda: open("log.txt", "w"), "open for writing"),  # noqa: SIM115
        (lambda: torch.zeros(1, device="meta"), "tensor on meta"),
        (itertools.count, "iterator"),
    ],
)
def test_what_workers_cannot_share_is_left_alone_and_named_once(said, make, reason):
    dataset = Located()
    dataset.resource = make()
    with TunedLoader(DataLoader(dataset, 4), min_workers=2) as loader:
        assert set(column([*loader, *loader], 1)) == {os.getpid()}
    assert len(said()) == 1
    assert reason in said("`Located.resource`")[0]
    getattr(dataset.resource, "close", int)()


def test_a_connection_that_a_library_object_opens_on_first_use_is_noticed(monkeypatch, said):
    class Connecting(Located):
        def sample(self, index):
            if not hasattr(self.client, "socket"):
                self.client.socket = socket.socket()
            return super().sample(index)

    dataset = Connecting()
    dataset.client = argparse.Namespace()
    retune(monkeypatch)
    with TunedLoader(DataLoader(dataset, 2)) as loader:
        assert set(column(loader, 1)) == {os.getpid()}
    assert len(said("`Connecting.client.socket` is an open network connection")) == 1
    dataset.client.socket.close()


def test_an_iterable_dataset_keeps_its_worker_count_and_is_measured(said):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(20))

    with TunedLoader(DataLoader(Stream(), 4), min_workers=2) as loader:
        assert column(loader) == column(loader) == list(range(20))
        assert loader.report().loops["train"].steps == 10
        assert not loader.decisions
    assert len(said("get_worker_info()")) == 1


def test_a_loader_with_its_own_iter_keeps_it_and_gets_workers():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    with TunedLoader(Doubling(Numbers(), 4), min_workers=2) as loader:
        assert column(loader) == list(range(0, 96, 2))
        assert loader.decisions[-1].workers == 2


def set_up_worker(worker_id):
    get_worker_info().dataset.ready = True


class NeedsSetUp(Numbers):
    def sample(self, index):
        assert self.ready
        return index


def test_a_dataset_that_counts_on_its_worker_init_fn_always_has_a_worker(monkeypatch):
    retune(monkeypatch)
    with TunedLoader(DataLoader(NeedsSetUp(), 2, num_workers=2, worker_init_fn=set_up_worker)) as loader:
        assert column(loader) == column(loader) == list(range(48))
        assert {decision.workers for decision in loader.decisions} == {1, 2, 3}


@pytest.mark.forks
def test_a_table_with_a_row_for_each_of_the_users_workers_caps_the_count(said):
    class PerWorker(Numbers):
        def sample(self, index):
            return index + [0, 0][get_worker_info().id]

    with TunedLoader(DataLoader(PerWorker(96, 0.005), 2, num_workers=2), min_workers=4) as loader:
        assert column(loader) == list(range(96))
    assert said("staying at 2 workers")


class Buffer(Located):
    def __init__(self):
        super().__init__()
        self.rows = np.ones((48, 200_000), np.float32)

    def sample(self, index):
        return int(self.rows[20, 5]), os.getpid()


@pytest.mark.parametrize("forks_again", [False, True])
@pytest.mark.forks
def test_one_number_in_a_large_array_shows_at_the_next_batch(forks_again):
    dataset, batches = Buffer(), []
    with TunedLoader(DataLoader(dataset, 4), 2, 2) as loader:
        for batch in loader:
            batches.append(batch)
            if len(batches) == 4:
                dataset.rows[20, 5] = 2
                _other = forks_again and iter(DataLoader(range(3), num_workers=1))  # It shares that page again.
    assert column(batches, 0) == [1] * 16 + [2] * 32 and from_workers(batches[:4])


@pytest.mark.forks
def test_a_change_that_is_found_late_gets_a_warning(monkeypatch, said):
    monkeypatch.setattr(watch, "_QUICK_COST", 0)
    monkeypatch.setattr(watch, "_SLOW_CHECK_SHARE", 1e-12)
    monkeypatch.setattr(watch.Watch, "earn", lambda self, seconds: None)
    monkeypatch.setattr("lightning_dataperf.loader.safety.reader._SAVED_UP_S", 0)
    with TunedLoader(DataLoader(dataset := Buffer(), 4), 2, 2) as loader:
        for position, _ in enumerate(loader):
            if position == 4:
                dataset.rows[20, 5] = 2
    assert len(said("`Buffer.rows` changed during the epoch, and is too large")) == 1


@pytest.mark.forks
def test_a_file_that_is_replaced_within_the_epoch_shows_at_the_next_batch():
    class FromFile(Numbers):
        def sample(self, index):
            return int(Path("label").read_text())

    Path("label").write_text("0")
    Path("new").write_text("1")
    with TunedLoader(DataLoader(FromFile(), 4), 2, 2) as loader:
        batches = iter(loader)
        before = column(next(batches) for _ in range(4))
        os.replace("new", "label")
        assert before + column(batches) == [0] * 16 + [1] * 32


@pytest.mark.forks
def test_a_worker_that_starts_late_sees_the_dataset_as_it_was_at_iter(monkeypatch):
    retune(monkeypatch, schedule=[(3, 2)], every=2)
    dataset, forks = Editable(), []
    dataset.length = 96
    with TunedLoader(DataLoader(dataset, 2, num_workers=1)) as loader:
        batches = iter(loader)
        dataset.offset, fork = 1, os.fork
        monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
        seen = list(batches)
        assert not forks and not children()
        assert set(column(seen, 0)) == {0} and len(set(column(seen, 1))) == 3
        assert set(column(loader, 0)) == {1}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.forks
def test_workers_hold_no_pipe_that_the_stock_ones_would_not(workers):
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    with TunedLoader(DataLoader(Located(), 4, num_workers=workers), 2, 2) as loader:
        batches = iter(loader)
        assert from_workers(list(batches) if workers else [next(batches) for _ in range(4)])
        os.close(writing)
        assert os.read(reading, 1) == b""
    os.close(reading)


LEVEL, SKIP = contextvars.ContextVar("level"), object()


class Calls(Numbers):
    def __init__(self, function):
        super().__init__()
        self.sample = function


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda index: os.path.exists("new"), lambda: Path("new").touch()),
        (lambda index: len(os.listdir()), lambda: Path("new").touch()),
        (lambda index: LEVEL.get(0), lambda: LEVEL.set(1)),
        (lambda index: torch.ones(()).itemsize == 8, lambda: torch.set_default_dtype(torch.float64)),
    ],
    ids=["exists", "listdir", "ContextVar", "default dtype"],
)
@pytest.mark.forks
def test_a_change_around_the_dataset_shows_at_the_next_batch(read, change):
    def run():
        with TunedLoader(DataLoader(Calls(read), 4), 2, 2) as loader:
            batches = iter(loader)
            before = column(next(batches) for _ in range(4))
            assert children()
            change()
            return before + column(batches)

    try:
        assert contextvars.copy_context().run(run) == [0] * 16 + [1] * 32
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.forks
def test_a_rare_sentinel_is_still_that_object():
    with TunedLoader(DataLoader(Calls(lambda index: SKIP if index == 41 else index), 4, collate_fn=list), 2) as loader:
        assert sum(sample is SKIP for batch in loader for sample in batch) == 1


@pytest.mark.forks
def test_what_loading_writes_to_a_pandas_table_is_not_lost():
    import pandas as pd

    def mark(index):
        table.loc[index, "seen"] = 1
        return index

    table = pd.DataFrame({"seen": [0] * 48})
    with TunedLoader(DataLoader(Calls(mark), 4), 2) as loader:
        assert column(loader) == list(range(48))
    assert table["seen"].sum() == 48
